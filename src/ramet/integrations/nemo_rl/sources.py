"""The recipe's datasets, in any of the layouts that NeMo RL has had."""

from pathlib import Path
from typing import Any

from ramet.data.prompt_files import read_template
from ramet.errors import BadInput
from ramet.integrations.nemo_rl.draft import Draft, Fate, Key, as_key
from ramet.integrations.nemo_rl.recipe import MISSING, as_text, is_open
from ramet.integrations.nemo_rl.table import Kind, rule_at

_OPEN_MATH = "OpenMathInstruct-2"
# NeMo RL's names for datasets that need no more than a choice of columns: (dataset, split, prompt, answer).
_NAMED = {
    _OPEN_MATH: ("nvidia/OpenMathInstruct-2", "train_1M", "problem", "expected_answer"),
    "DeepScaler": ("agentica-org/DeepScaleR-Preview-Dataset", "train", "problem", "answer"),
    "AIME2024": ("HuggingFaceH4/aime_2024", "train", "problem", "answer"),
}
_FROM_A_PATH = (None, "ResponseDataset", "NemoGymDataset")
_NEVER_SPLIT = ("DeepScaler", "AIME2024")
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

    def for_gym(self) -> dict[str, Any]:
        """Gym's rows hold their whole prompt and name their agent."""
        return {"path": self._draft.path(self.take("data_path", MISSING))}

    def for_own_environment(self) -> dict[str, Any]:
        env = {"env": str(self.take("env_name", "math"))}
        return self._rows() | self._prompt_file() | self._system_prompt() | self._held_out() | env

    def _rows(self) -> dict[str, Any]:
        name = self.get("dataset_name")
        if name in _FROM_A_PATH:
            self.take("dataset_name")
            columns = {"prompt": self.take("input_key", "input"), "expected_answer": self.take("output_key", "output")}
            return self._location() | {"columns": columns}
        if str(name) not in _NAMED:
            self.lose("dataset_name", "NeMo RL prepares these rows in code; save them as a file, and give its path")
            return {"path": MISSING}
        dataset, split, prompt, answer = _NAMED[self.take("dataset_name")]
        if name == "AIME2024" and self.get("repeat") is None:
            self._draft.differences.append("Each AIME2024 problem is there once, where NeMo RL repeats it 16 times.")
        if name == _OPEN_MATH:
            answer = self.take("output_key", answer)
        columns = {"prompt": prompt, "expected_answer": answer}
        return {"dataset": dataset, "split": self.take("split", split), "columns": columns}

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
        name = self.get("dataset_name")
        if self._split != "train" or name in _NEVER_SPLIT:
            return {}
        by_default = name == _OPEN_MATH and self.key("split_validation_size") not in self._draft.given
        size = self.take("split_validation_size", 0.05 if by_default else 0)
        self._draft.holds_out |= bool(size)
        return {"split_validation_size": size} if size else {}

    def _system_prompt(self) -> dict[str, Any]:
        if self.get("system_prompt_file") is None:
            return {}
        try:
            text = (self._draft.found(self.get("system_prompt_file")) or Path()).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError):
            self.lose("system_prompt_file", "the file cannot be read; give its text as the source's system_prompt")
            return {}
        self.take("system_prompt_file")
        return {"system_prompt": as_text(text)}


def translate(draft: Draft, *, for_gym: bool) -> list[str]:
    """Returns the names of NeMo RL's own environments that the rows go to."""
    sets = {
        split: [each.for_gym() if for_gym else each.for_own_environment() for each in _sources(draft, split)]
        for split in _FLAT_NAMES
    }
    names = list(dict.fromkeys(source["env"] for sources in sets.values() for source in sources if "env" in source))
    for split, sources in sets.items():
        short = [_shortest(source, is_routed=len(names) > 1) for source in sources]
        if short:
            draft.derive(f"data.{split}", short if len(short) > 1 else short[0])
    if names and not draft.validates and str(draft.get("data.dataset_name")) in _NAMED:
        draft.to_do.append("data.validation: NeMo RL's dataset brought its own validation rows; name some here")
    for key in draft.pending("data"):
        rule = rule_at(key)
        if rule and (rule.kind is Kind.DERIVED or (for_gym and key[-1] == "processor")):
            draft.needless("no source needs it", key)
    return names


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
