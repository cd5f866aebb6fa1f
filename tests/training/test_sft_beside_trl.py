"""On the same conversations, TRL's `SFTTrainer` with `assistant_only_loss` reaches the same weights."""

import pytest

from support.models import relative_error, tiny_tokenizer
from support.objectives import set_up_sft
from support.project import weights_in
from support.trl import needs_trl, run_with_trl

MARKED = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role[0] }}:{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}<end>{% endgeneration %}{% else %}{{ message.content }}<end>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<turn>a:{% endif %}"
)
SCRIPT = """
    import sys

    from datasets import load_dataset
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    config = SFTConfig(
        output_dir="trl",
        assistant_only_loss=True,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        max_steps=3,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        weight_decay=0.0,
        report_to="none",
    )
    rows = load_dataset("json", data_files="train.jsonl", split="train", cache_dir="cache")
    tokenizer = AutoTokenizer.from_pretrained("marked")
    trainer = SFTTrainer(model=sys.argv[1], args=config, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model("trl/model")
"""


@pytest.mark.slow
@needs_trl
def test_trl_reaches_the_same_weights(project):
    set_up_sft(project, system="Agree.")
    tiny_tokenizer(MARKED).save_pretrained(project.path / "marked")
    same = ["policy.tokenizer.name=marked", "policy.optimizer.weight_decay=0", "data.shuffle=false"]
    run = project.train(*same, "grpo.max_num_steps=3")
    run_with_trl(project.write("sft.py", SCRIPT), project.model_dir)
    start = weights_in(project.model_dir)
    assert relative_error(run.weights(3) - start, weights_in(project.path / "trl/model") - start) < 1e-4
