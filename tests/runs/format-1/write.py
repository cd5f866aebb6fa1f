"""Wrote `project` with commit 997eb37, whose `src` and `tests` were on the path. It is not to be written again.

The folder was at /project, which the tests replace with wherever they copy it.
"""

from pathlib import Path

import ramet
from support.models import END, END_OF_TURN, tiny_module, tiny_tokenizer
from support.project import Project

folder = Path("/project")
module = tiny_module(scale=0.1, hidden_size=8, intermediate_size=16, num_hidden_layers=1, tie_word_embeddings=True)
module.generation_config.eos_token_id = [END, END_OF_TURN]
module.save_pretrained(folder / "base")
tiny_tokenizer().save_pretrained(folder / "base")
project = Project(folder, folder / "base")
project.configure(
    data={"train": "train.jsonl", "validation": "held-out.jsonl"},
    grpo={"num_prompts_per_step": 2, "num_generations_per_prompt": 3, "max_num_steps": 2, "val_period": 1},
    checkpointing={"save_period": 1},
)
ramet.train(project.config, ["run_dir=/project/full"])
ramet.train(project.config, ["run_dir=/project/lora", "policy.lora={dim: 2}"])
