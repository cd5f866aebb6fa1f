"""The recipe's datasets, in any of the layouts that NeMo RL has had."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ramet.data.prompt_files import read_template
from ramet.data.readers import read
from ramet.data.settings import SourceSettings
from ramet.errors import BadInput
from ramet.integrations.nemo_rl.draft import Draft, Fate, Key, as_key
from ramet.integrations.nemo_rl.named_sets import NAMED_SETS, NamedSet
from ramet.integrations.nemo_rl.recipe import MISSING, as_text, is_open
from ramet.integrations.nemo_rl.table import Kind, rule_at

_FROM_A_PATH = (None, "ResponseDataset", "NemoGymDataset", "openai_format")
_FILE_ENDINGS = (".jsonl", ".json", ".parquet", ".csv", ".tsv", ".gz")
_FLAT_NAMES = {
    "train": {"data_path": ("train_jsonl_fpath", "train_data_path"), "split": ("train_split",)},
    "validation": {"data_path": ("validation_jsonl_fpath", "val_data_path"), "split": ("val_split",)},
}


class _Source:
    """A key is looked for in the source's own section, then under `data.default`, and last directly under `data`."""

    def __init__(self, draft: Draft, split: str, section: Key) -> None:
        self._draft = draft
        self._split = split
        self._section = section

    def key(self, name: str) -> Key:
        flat = [("data", each) for each in _FLAT_NAMES[self._split].get(name, (name,))]
        places = [(*self._section, name), ("data", "default", name), *flat]
        return next((key for key in places if key in self._draft.given), places[0])

    def get(self, name: str) -> Any:
        return self._draft.get(self.key(name))

    def take(self, name: str, default: Any = None) -> Any:
        if self.get(name) is None:
            return default
        self._draft.settle(self.key(name), Fate(Kind.DERIVED, ("data", self._split)))
        return self.get(name)

    def lose(self, name: str, reason: str) -> None:
        self._draft.lose(self.key(name), reason)

    def for_gym(self) -> list[dict[str, Any]]:
        """Gym's rows hold their whole prompt and name their agent."""
        return [{"path": self._draft.path(self.take("data_path", MISSING))}]

    def for_own_environment(self) -> list[dict[str, Any]]:
        default = "reward_model" if self._draft.get("env.reward_model.enabled") else "math"
        env = {"env": "sft" if self._draft.loop == "sft" else str(self.take("env_name", default))}
        return [rows | self._prompt_file() | self._system_prompt() | self._held_out() | env for rows in self._rows()]

    def _rows(self) -> list[dict[str, Any]]:
        name = self.take("dataset_name")
        if name in _FROM_A_PATH:
            location = self._location()
            if name == "openai_format" or _has_messages(location.get("path")):
                return [location | self._conversations()]
            return [location | self._columns(self.take("input_key", "input"), self.take("output_key", "output"))]
        named = NAMED_SETS.get(str(name))
        if named is None or (named.answer is None and self._draft.loop == "sft"):
            self._draft.to_do.append(f"data.{self._split}: NeMo RL prepares {name} in code; save its rows as a file")
            return [{"path": MISSING}]
        if name == "AIME2024" and self.get("repeat") is None:
            self._draft.differences.append("Each AIME2024 problem is there once, where NeMo RL may repeat it 16 times.")
        if named.dataset == "openai/gsm8k" and self._draft.loop == "sft" and self.take("extract_answer", True):
            self._draft.differences.append("GSM8K's whole solutions are trained on, and not only their last number.")
        rest = {"split": self.take("split", named.split)} | self._named_columns(named)
        subsets = [self.take("subset")] if self.get("subset") else named.subsets
        return [{"dataset": named.dataset} | ({"subset": subset} if subset else {}) | rest for subset in subsets]

    def _named_columns(self, named: NamedSet) -> dict[str, Any]:
        if named.prompt is None:
            return self._conversations()
        is_chosen = named.dataset == "nvidia/OpenMathInstruct-2"
        return self._columns(
            named.prompt, self.take("output_key", named.answer) if is_chosen else named.answer, named.system
        )

    def _columns(self, prompt: str, answer: str | None, system: str | None = None) -> dict[str, Any]:
        # A `system` column goes before an `instruction`, but not before a `prompt`.
        columns = {"instruction": prompt, "system": system} if system else {"prompt": prompt}
        if answer:
            columns["completion" if self._draft.loop == "sft" else "expected_answer"] = answer
        return {"columns": columns}

    def _conversations(self) -> dict[str, Any]:
        keys = {"messages": "chat_key", "system": "system_key", "tools": "tool_key"}
        columns = {field: self.get(key) for field, key in keys.items() if self.take(key, field) != field}
        if self._draft.loop != "sft":
            columns["expected_answer"] = f"{columns.get('messages', 'messages')}.-1.content"
        return {"columns": columns} if columns else {}

    def _location(self) -> dict[str, Any]:
        name = self.take("data_path", MISSING)
        if not isinstance(name, str) or is_open(name) or name.endswith(_FILE_ENDINGS):
            return {"path": self._draft.path(name)}
        chosen = {key: self.take(key) for key in ("subset", "split") if self.get(key) is not None}
        return {"dataset": self._draft.found(name) or name, **chosen}

    def _prompt_file(self) -> dict[str, Any]:
        name = self.take("prompt_file")
        if not name:
            return {}
        path = self._draft.found(name)
        try:
            if path:
                read_template(path)
        except BadInput as problem:
            self._draft.to_do.append(f"data.{self._split}: {problem}")
        return {"prompt_file": self._draft.path(name)}

    def _held_out(self) -> dict[str, Any]:
        named = NAMED_SETS.get(str(self.get("dataset_name")))
        if self._split != "train" or (named and named.held_out is None):
            return {}
        is_given = self.key("split_validation_size") in self._draft.given
        size = self.take("split_validation_size", 0 if is_given or not named else named.held_out)
        self._draft.holds_out |= bool(size)
        return {"split_validation_size": size} if size else {}

    def _system_prompt(self) -> dict[str, Any]:
        if self.get("system_prompt_file") is None:
            return {"system_prompt": self.take("system_prompt")} if self.get("system_prompt") else {}
        try:
            text = (self._draft.found(self.get("system_prompt_file")) or Path()).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError):
            self.lose("system_prompt_file", "the file cannot be read; give its text as the source's system_prompt")
            return {}
        self.take("system_prompt_file")
        return {"system_prompt": as_text(text)}


def translate(draft: Draft, *, for_gym: bool) -> list[str]:
    """Returns the names of NeMo RL's own environments that the rows go to."""
    translated = _Source.for_gym if for_gym else _Source.for_own_environment
    sets = {split: [new for old in _sources(draft, split) for new in translated(old)] for split in _FLAT_NAMES}
    names = list(dict.fromkeys(source["env"] for sources in sets.values() for source in sources if "env" in source))
    for split, sources in sets.items():
        short = [_shortest(source, is_routed=len(names) > 1) for source in sources]
        if short:
            draft.derive(f"data.{split}", short if len(short) > 1 else short[0])
    _repeats(draft)
    if names and not draft.validates and str(draft.get("data.dataset_name")) in NAMED_SETS:
        draft.to_do.append("data.validation: NeMo RL's dataset brought its own validation rows; name some here")
    for key in draft.pending("data"):
        rule = rule_at(key)
        if rule and (rule.kind is Kind.DERIVED or (for_gym and key[-1] == "processor")):
            draft.needless("no source needs it", key)
    return names


def _repeats(draft: Draft) -> None:
    """A validation set that is there n times is one with n rollouts of each row."""
    target, repeat = "grpo.val_num_generations_per_prompt", "data.validation.repeat"
    if draft.get(repeat, 1) != 1 and draft.validation_repeats == 1:
        draft.derive(target, draft.get(repeat), repeat, target, "grpo.num_val_generations_per_prompt")


def _has_messages(path: Any) -> bool:
    """NeMo RL takes a file's `messages` as they are, whatever its input_key and output_key say."""
    if not isinstance(path, Path) or not path.is_file():
        return False
    with suppress(BadInput):
        for _, _, rows in read(SourceSettings(path=path)):
            for _, row in rows:
                return isinstance(row, dict) and "messages" in row
    return False


def _sources(draft: Draft, split: str) -> list[_Source]:
    section = as_key(f"data.{split}")
    given = draft.get(section)
    if isinstance(given, list):
        return [_Source(draft, split, (*section, index)) for index in range(len(given))]
    source = _Source(draft, split, section)
    flat = any(draft.get(("data", name)) for name in _FLAT_NAMES[split]["data_path"])
    return [source] if given or flat or split == "train" else []


def _shortest(source: dict[str, Any], *, is_routed: bool) -> Any:
    source = {key: value for key, value in source.items() if key != "env" or is_routed}
    return source["path"] if list(source) == ["path"] else source
