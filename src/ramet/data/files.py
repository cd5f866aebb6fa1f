"""Which files a source's `path` stands for, and the format of each."""

import re
from pathlib import Path

from ramet.errors import BadInput

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_ARCHIVES = (".zip", ".tar", ".tgz", ".zst", ".zstd", ".bz2", ".xz", ".7z", ".lz4")
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")


def format_of(path: Path) -> str:
    suffix = suffix_of(path)
    if suffix in FORMATS:
        return suffix
    if suffix in _SPREADSHEETS:
        raise BadInput("it is a spreadsheet, which Ramet does not read. Export the sheet as CSV in UTF-8")
    if suffix in _ARCHIVES:
        raise BadInput(f"it is packed as {suffix}, and Ramet unpacks only .gz. Unpack it first")
    if suffix == ".arrow":
        raise BadInput("it is part of a saved Hugging Face dataset. Give its folder as `dataset`, in place of `path`")
    raise BadInput(f"its name shows no format that Ramet reads. Those are {', '.join(FORMATS)}")


def files_at(path: Path) -> list[Path]:
    """The file itself, a folder's shards or a pattern's matches, in the order of their names."""
    if path.is_file():
        return [path]
    if path.is_dir():
        return _shards(path)
    folder = next(parent for parent in path.parents if parent.exists())
    pattern = str(path.relative_to(folder))
    if not re.search(r"[*?\[]", pattern):
        raise ValueError(f"there is no file {path}")
    matches = _matches(folder, pattern)
    if not matches:
        raise ValueError(f"no file matches {path}")
    return matches


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _matches(folder: Path, pattern: str) -> list[Path]:
    def is_shown(path: Path) -> bool:
        return not any(part.startswith(".") for part in path.relative_to(folder).parts)

    return sorted((path for path in folder.glob(pattern) if path.is_file() and is_shown(path)), key=_in_number_order)


def _in_number_order(path: Path) -> str:
    """So that part-2 comes before part-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path)) + f"\0{path}"


def _shards(folder: Path) -> list[Path]:
    """A folder must hold a single table, or test rows and metadata would be trained on."""
    if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
        raise ValueError(f"{folder} is a saved Hugging Face dataset. Give it as `dataset`, in place of `path`")
    if (folder / "metrics.jsonl").exists() and (folder / "rollouts").is_dir():
        raise ValueError(f"{folder} is a run's folder. Its rollouts are rollouts/train_* and rollouts/validation_*")
    shards = [path for path in _matches(folder, "**/*") if any(each.lower() in FORMATS for each in path.suffixes)]
    if not shards:
        raise ValueError(f"the folder {folder} has no file of a format that Ramet reads: {', '.join(FORMATS)}")
    formats = sorted(set(map(suffix_of, shards)))
    if len(formats) > 1:
        raise ValueError(
            f"the folder {folder} mixes {' and '.join(formats)} files. Choose by a pattern, such as *{formats[-1]}"
        )
    splits = {tuple(_SPLIT.findall(str(path.relative_to(folder)).lower())): path for path in shards}
    if len(splits) > 1:
        first, second, *_ = (path.relative_to(folder) for path in splits.values())
        raise ValueError(
            f"the folder {folder} seems to hold several splits, as in {first} and {second}. "
            "Choose by a pattern, such as train*"
        )
    return shards
