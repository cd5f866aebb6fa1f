from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from ramet.chat.last_reply import LastAssistant
from ramet.data.files import files_at
from ramet.records import PythonObject
from ramet.runtime.objects import is_object
from ramet.settings import (
    AnyPath,
    CodeReference,
    Conflicts,
    FilePath,
    Keywords,
    Settings,
    folder_or_hub_name,
)

DEFAULT_SET = "validation"

_ORIGINS = {"path", "dataset", "generator", "gym", "vf"}
_ONLY_IN_ROWS = {"prompt", "messages", "responses_create_params", "instruction", "conversation", "conversations"}


def is_rows(value: object, key: object) -> bool:
    """Whether the value under this key is a `Dataset` or a list of rows, and not a list of sources."""
    if not isinstance(value, list | tuple):
        return hasattr(value, "column_names") and hasattr(value, "__len__") and not isinstance(value, Mapping)
    if key in ("path", "dataset"):
        return True
    first = value[0] if value else None
    return isinstance(first, Mapping) and bool(first.keys() & _ONLY_IN_ROWS or not first.keys() & _ORIGINS)


def _dataset(value: object) -> str:
    if not isinstance(value, PythonObject):
        return folder_or_hub_name(value)
    if not is_rows(value.value, "dataset"):
        raise ValueError(f"should be a path, a list of rows or a datasets.Dataset, not {value!r}")
    return value.description


def _with_files(path: Path) -> Path:
    files_at(path)
    return path


class SourceSettings(Settings):
    path: Annotated[AnyPath, AfterValidator(_with_files)] | None = None
    """A `.jsonl`, `.json`, `.csv` or `.tsv` file, each also as `.gz`, or a `.parquet` file. Or a folder of such
    shards, or a pattern such as `data/train-*.parquet`."""
    dataset: Annotated[str, BeforeValidator(_dataset)] | None = None
    """A Hugging Face dataset, by name or folder, in place of `path`. In Python, also a `Dataset` or a list of rows."""
    generator: CodeReference | None = None
    """In place of `path`, a function that returns or yields the rows, as `file.py:name`. A run resumes only if it gives
    the same rows again."""
    gym: str | None = None
    """In place of `path`, the datasets that `env.nemo_gym` declares with this type, such as `train`, or this name."""
    vf: str | None = None
    """In place of `path`, the rows of this environment of `env.vf`, or of a member of its group as `group/member`."""
    subset: str | None = None
    """The dataset's configuration."""
    split: str | None = None
    """The dataset's split. Null takes `train`. With `vf` it is `train` or `eval`, and null takes `eval` for
    validation."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Fields to add to each row, as `field: column`; for example `{prompt: question}`. Dots reach into a column,
    as in `final_answer.0` or `messages.-1.content`."""
    prompt_file: FilePath | None = None
    """A file with a template for each prompt. `{}` stands for the row's `prompt`, and `{name}` for any field. Double
    every other brace."""
    system_prompt: str | None = None
    """A system message for the rows that have none."""
    last_assistant_message: LastAssistant | None = None
    """What an assistant message at the end of a row's conversation means: a `reference` that the model does not see, a
    `prefill` that it continues, or `history` that a new turn follows. Null means `reference` in `messages`, `prefill`
    in `prompt`, and `history` in a Gym row."""
    allow_media: bool = False
    """Accept rows that have a column of images, sounds or videos. The environment gets them, and the model does not."""
    min_reward: float | None = None
    """Keep only the rows whose `reward` is at least this, as in [saved rollouts](data.md#saved-rollouts)."""
    allow_truncated: bool = False
    """Keep the saved rollouts that were cut off. SFT then teaches the model to end its turn there."""
    env: str | None = None
    """Send all these rows to this environment, even those that name another."""
    weight: PositiveFloat | None = None
    """This source's share of the training prompts. If no source has a weight, each has its number of rows; otherwise
    a missing weight is 1."""
    split_validation_size: NonNegativeFloat = 0
    """How many training rows to hold out as the validation set `validation`: a fraction if below 1, and otherwise a
    count. With `gym`, it applies to each dataset."""

    @property
    def name(self) -> str:
        if self.vf:
            return f"{self.vf}[{self.split}]"
        if self.generator:
            return Path(self.generator).name
        if is_object(self.dataset):
            return str(self.dataset)
        return self.path.name if self.path else f"{self.dataset}[{self.split or 'train'}]"

    @property
    def files(self) -> list[Path]:
        data = files_at(self.path) if self.path else []
        return [*data, self.prompt_file] if self.prompt_file else data

    def conflicts(self) -> Conflicts:
        if self.split_validation_size > 1 and self.split_validation_size % 1:
            yield "split_validation_size", "should be a share below 1, or a whole number of rows"
        if self.prompt_file:
            yield from self.without_effect("with prompt_file", "last_assistant_message")
        if len(self.changed(*_ORIGINS)) != 1:
            yield "", "needs exactly one of path, dataset, generator, gym and vf"
        elif self.generator:
            yield from self.without_effect("on a generator", "subset", "split")
        elif self.vf:
            yield from self.without_effect("with vf", "subset")
            if self.split not in (None, "train", "eval"):
                yield "split", "should be train or eval"
        elif is_object(self.dataset):
            yield from self.without_effect("on rows that are given as an object", "subset", "split")
        elif not self.dataset:
            yield from self.without_effect("on a file", "subset", "split")


def _source(value: Any) -> Any:
    if isinstance(value, str | Path | PythonObject):
        value = {"path": value}
    if isinstance(value, dict) and isinstance(value.get("path"), PythonObject) and not value.get("dataset"):
        return value | {"path": None, "dataset": value["path"]}
    return value


def _sources(value: Any) -> Any:
    if isinstance(value, dict) and isinstance(value.get("train"), PythonObject):
        raise ValueError("is a whole DatasetDict; choose one of its splits, such as dataset['train']")
    return value if isinstance(value, list) else [value]


def _named_sets(value: Any) -> Any:
    if value is None:
        return {}
    is_named = isinstance(value, dict) and not value.keys() & _ORIGINS
    return value if is_named else {DEFAULT_SET: value}


Sources: TypeAlias = Annotated[
    list[Annotated[SourceSettings, BeforeValidator(_source)]], Field(min_length=1), BeforeValidator(_sources)
]


class DataSettings(Settings):
    train: Sources | None = None
    """The training rows: a source or a list of sources. A source is a path, or has the keys below."""
    validation: Annotated[dict[str, Sources], BeforeValidator(_named_sets)] = Field(default_factory=dict)
    """The validation rows, given like `train`; or several sets of them, as `name: sources`."""
    shuffle: bool = True
    """Draw each epoch's training rows in a new order, decided by `seed`."""
    sampler: CodeReference | None = None
    """[A class](hooks.md#the-prompt-sampler) that chooses the next training rows, as `file.py:Class`."""
    args: Keywords = Field(default_factory=dict)
    """Keyword arguments for that class."""

    @property
    def holds_out(self) -> bool:
        return any(source.split_validation_size for source in self.train or ())

    @property
    def validates(self) -> bool:
        return bool(self.validation) or self.holds_out

    def conflicts(self) -> Conflicts:
        if not self.sampler:
            yield from self.without_effect("without a sampler", "args")
        for name, sources in self.validation.items():
            if any(source.split_validation_size for source in sources):
                yield "validation", f"split_validation_size has no effect in the set {name!r}; it is for data.train"
            if any(source.weight is not None for source in sources):
                yield "validation", f"weights have no effect in the set {name!r}, whose rows are each taken once"
