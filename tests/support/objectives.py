"""Conversations to imitate, and a teacher, for a `Project`."""

from support.models import END, END_OF_TURN, tiny_module, tiny_tokenizer


def conversation(*texts, system=None):
    roles = ["user", "assistant"] * len(texts)
    opening = [{"role": "system", "content": system}] if system else []
    return {"messages": opening + [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}


def set_up_sft(project, system=None):
    rows = [conversation(f"Row {n}", "Yes" + "!" * (n % 3), "Sure?", "Yes", system=system) for n in range(16)]
    project.write_rows("train.jsonl", rows[:12])
    project.write_rows("held-out.jsonl", rows[12:])
    project.configure(env={"demos": {"type": "sft"}}, grpo={"num_prompts_per_step": 4, "max_num_steps": 2})
    return project


def save_teacher(folder, tokenizer=None, **changes):
    """Of another architecture than the student, and far surer of itself."""
    module = tiny_module("qwen3", scale=0.4, **changes)
    module.generation_config.eos_token_id = [END, END_OF_TURN]
    module.save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return module


def turns_of(line):
    """A saved rollout's prompt and reply ids, for each turn."""
    before = []
    for turn in line["turns"]:
        prompt = before[: turn["kept"]] + turn["prompt_ids"]
        yield prompt, turn["token_ids"]
        before = prompt + turn["token_ids"]
