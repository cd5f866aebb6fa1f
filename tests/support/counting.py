"""A tiny real model that has learned to call a tool, and rows for it."""

import torch

from support.models import END, END_OF_TURN, TOOL_TEMPLATE, tiny_module, tiny_tokenizer
from support.rollouts import tool_call

PARAMETERS = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}
TOOL = {"type": "function", "name": "increment_counter", "description": "", "parameters": PARAMETERS, "strict": True}
ROWS = [
    {
        "responses_create_params": {"input": [{"role": "user", "content": f"Add {count}"}], "tools": [TOOL]},
        "initial_count": 4,
        "expected_count": 4 + count,
    }
    for count in (1, 2) * 3
]


def teach_counting(folder):
    """Asked to add, it adds 1 or 2 at random and then says that it is done."""
    texts = [
        f"<s>[inc]<turn>u:Add {asked}<end><turn>a:{tool_call('increment_counter', count=count)}<end>"
        '<turn>t:{"success":true}<end><turn>a:Done<end>'
        for asked in (1, 2)
        for count in (1, 2)
    ]
    return teach(folder, texts, steps=150)


def teach(folder, texts, steps):
    """A tiny model that knows the texts by heart."""
    tokenizer, module = tiny_tokenizer(TOOL_TEMPLATE), tiny_module(scale=0.05, hidden_size=64, head_dim=16)
    ids = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt")["input_ids"]
    optimizer = torch.optim.Adam(module.parameters(), lr=0.01)
    for _ in range(steps):
        module(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    module.generation_config.eos_token_id = [END, END_OF_TURN]
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
