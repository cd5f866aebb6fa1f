"""Finds the images, sounds and videos of a row, which the model would never see."""

import re
from functools import lru_cache
from typing import Any

from ramet.errors import BadInput
from ramet.records import Row

_KIND = r"(image|img|pic|picture|photo|figure|diagram|screenshot|audio|video)s?"
_COLUMN = re.compile(rf"{_KIND}(_?(url|path|file|name)s?)?(_?\d+)?", re.IGNORECASE)
# Such as `question_image`. `file_name` is the column of an image folder's metadata.
_OTHER_COLUMN = re.compile(rf"(?<![a-z]){_KIND}(?![a-z])|^file_name$", re.IGNORECASE)
# The column's name alone does not tell, since an `image` may be a container's. A cell may hold a list as text.
_FILE = r"data:(image|audio|video)/|/9j/|iVBORw0KGgo|.*\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|mp4|webm)$"
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"fLaC", b"OggS")


def check_for_media(row: Row) -> None:
    for column, value in row.items():
        first = value[0] if type(value) is list and value else value
        pattern = _files_in(column)
        if _is_embedded(first) or (pattern and _is_file(first, pattern)):
            raise BadInput(
                f"the column {column!r} holds an image, a sound or a video, and the model is given only text. "
                "If the prompts make sense without it, set the source's `allow_media: true`"
            )


@lru_cache(maxsize=4096)
def _files_in(column: str) -> re.Pattern[str] | None:
    """Matches the values that name a media file in this column. Any URL does, in a column such as `image_url`."""
    if _COLUMN.fullmatch(column):
        return re.compile(f"https?://|{_FILE}", re.IGNORECASE)
    return re.compile(_FILE, re.IGNORECASE) if _OTHER_COLUMN.search(column) else None


def _is_embedded(value: Any) -> bool:
    """As a file's bytes, as `datasets` stores an image or a sound, or as it has decoded one."""
    if type(value) in (str, int, float):
        return False
    if isinstance(value, bytes):
        return value.startswith(_SIGNATURES)
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"} or value.keys() >= {"array", "sampling_rate"}
    return type(value).__module__.startswith(("PIL.", "torchcodec.", "datasets.features."))


def _is_file(value: Any, pattern: re.Pattern[str]) -> bool:
    if isinstance(value, dict):
        return any(_is_file(each, pattern) for each in value.values())
    if isinstance(value, str):
        return pattern.match(value[:2000].strip("[]'\" ")) is not None
    return isinstance(value, bytes)
