"""Stock architectures, tiny and with random weights, and a byte tokenizer for them."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ramet.model.network import Network
from ramet.model.policy import Policy

SPECIAL_TOKENS = ["<s>", "</s>", "<end>", "<turn>"]
START, END, END_OF_TURN, TURN = range(4)
VOCABULARY = len(SPECIAL_TOKENS) + 256
CONTEXT = 256

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role[0] }}:{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a:{% if enable_thinking is false %}[brief]{% endif %}{% endif %}"
)

# Like Qwen3's, it has a place for tools and their calls, and shows reasoning only after the last user message.
TOOL_TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}[{{ tool.function.name[:3] }}]{% endfor %}"
    "{% for message in messages %}<turn>{{ message.role[0] }}:"
    "{% if message.reasoning_content and not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
    "<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<end>{% endfor %}{% if add_generation_prompt %}<turn>a:{% endif %}"
)

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": CONTEXT,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rms_norm_eps": 1e-3,  # Random heads give outputs near 0, whose rounding errors a smaller one would blow up.
}
_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}

HYBRIDS = {
    "nemotron-h": (
        "nemotron_h",
        {name: size for name, size in SIZES.items() if name != "num_hidden_layers"}
        | {"layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"]}
        | {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 8}
        | {"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16},
    ),
    "qwen3.5": ("qwen3_5_text", SIZES | _DELTA_NET | {"rope_parameters": _ROTARY}),
    "qwen3-next": ("qwen3_next", SIZES | _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16}),
    "lfm2": ("lfm2", SIZES | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}),
}
SHARING = HYBRIDS | {
    "llama": ("llama", SIZES),
    "qwen3": ("qwen3", SIZES),
    "qwen3-moe": ("qwen3_moe", SIZES | _EXPERTS),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT}),
    "sliding": ("mistral", SIZES | {"sliding_window": 5}),
    "half-sliding": (
        "gemma3_text",
        SIZES
        | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 3.0},
    ),
    "gpt-oss": ("gpt_oss", SIZES | _LOCAL_EXPERTS | {"sliding_window": 12}),
    "gemma2": (
        "gemma2",
        SIZES
        | {"sliding_window": 12, "query_pre_attn_scalar": 8}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "llama4": (
        "llama4_text",
        SIZES
        | _LOCAL_EXPERTS
        | {"intermediate_size_mlp": 48, "no_rope_layer_interval": 2, "attention_chunk_size": 12}
        | {"floor_scale": 12, "attn_scale": 1.0},
    ),
}
UNSHARED = {
    "recurrent": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
}
ARCHITECTURES = SHARING | UNSHARED
OPEN_MODELS = [*HYBRIDS, "gpt-oss", "gemma2", "llama4"]
"""Each is sampled, trained in two ranks and exported. Windows and chunks are longer than a start-up trial."""


def tiny_module(architecture="llama", *, scale=0.2, **changes):
    """Always the same weights. `scale` is far above the usual 0.02, so that context visibly changes the output."""
    model_type, sizes = ARCHITECTURES[architecture]
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": START, "eos_token_id": END, "pad_token_id": END}
    config = AutoConfig.for_model(model_type, **{**sizes, **tokens, "initializer_range": scale, **changes})
    # SDPA would leave a cap out.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation=attention).eval()


def qwen3_config(size):
    """The shape of a real model."""
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings"
    shapes = {"0.6b": (1024, 3072, 28, 16, True), "4b": (2560, 9728, 36, 32, True), "8b": (4096, 12288, 36, 32, False)}
    common = {"vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40_960}
    return AutoConfig.for_model("qwen3", **common, **dict(zip(names, shapes[size], strict=True)))


def shaken(module):
    """Norms start as ones and biases as zeros, which would hide their being left out."""
    torch.manual_seed(1)
    for weight in module.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    return module


def tiny_policy(architecture="llama", *, device="cpu", dtype=torch.float32, share=True, **changes):
    return Policy(Network(tiny_module(architecture, **changes).to(device), share=share), dtype)


def tiny_tokenizer(template=TEMPLATE, merges=()):
    """One token for each byte. Like Llama's, it adds a start token itself, and its template writes one too."""
    pieces = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    backend.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def plain_logprobs(module, prompt_ids, token_ids, temperature=1.0):
    """The reference for everything: one stock forward pass over one sequence."""
    ids = torch.tensor([[*prompt_ids, *token_ids]], device=module.device)
    logits = module(ids).logits[0, len(prompt_ids) - 1 : -1] / temperature
    return logits.log_softmax(-1).gather(-1, ids[0, len(prompt_ids) :, None])[:, 0]


def flat(tensors):
    return torch.cat([tensor.detach().flatten().cpu() for tensor in tensors])


def gradient(weights):
    return flat(torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights)


def relative_error(found, expected):
    assert expected.norm() > 0
    return float((found - expected).norm() / expected.norm())
