"""The values of a config that came from environment variables."""

import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ramet.redaction import is_secret, looks_generated, secrets_in

_VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)\s*(,[^${}]*)?\}")
_OTHER_INTERPOLATION = re.compile(r"\$\{(?!oc\.(env|decode):)")
_NAMES_A_SECRET = re.compile(r"(^|_)(KEY|PASS|PAT|PW)$|_PWD$")
_NAMES_A_THING = re.compile(
    r"(model|baseline|name|path|dir|file|folder|output|train|validation|reward|type|revision|project|entity|host"
    r"|address|base_url|user)$",
    re.I,
)


@dataclass(frozen=True, slots=True)
class Reference:
    name: object
    """The nearest key above it."""
    text: str
    value: Any

    @property
    def without_default(self) -> str:
        """For a secret, whose default may be one too."""
        return _VARIABLE.sub(r"${oc.env:\1}", self.text)

    @property
    def may_be_private(self) -> bool:
        is_text = isinstance(self.value, str) and len(self.value) > 6
        return is_text and not _NAMES_A_THING.search(str(self.name)) and not os.path.lexists(self.value)

    @property
    def description(self) -> str:
        """Its checksum shows a change, and is too short to give the value away."""
        return f"{self.without_default} (checksum {zlib.crc32(self.value.encode(errors='replace')) & 0xFFFF:04x})"

    def gave(self, name: object, value: Any) -> bool:
        """By value, as shorthands and other interpolations move it about. A short value counts only under its key."""
        is_distinct = isinstance(value, str) and len(value) > 6
        return value == self.value and (name == self.name or is_distinct) and not _OTHER_INTERPOLATION.search(self.text)

    def secrets(self) -> set[str]:
        """A key with any name may hold one, unless the name says otherwise."""
        if not isinstance(self.value, str):
            return set()
        found = []
        for variable, default in _VARIABLE.findall(self.text):
            value = os.environ.get(variable, default.strip(", '\""))
            is_named = _NAMES_A_THING.search(variable) or _NAMES_A_THING.search(str(self.name))
            if is_secret(variable) or _NAMES_A_SECRET.search(variable) or (looks_generated(value) and not is_named):
                found.append(value)
        return secrets_in({"secret": found})


def references_in(written: Any, resolved: Any, name: object = None) -> Iterator[Reference]:
    """`resolved` lacks what could not be resolved."""
    if isinstance(written, str) and "${oc.env:" in written and r"\${oc.env:" not in written:
        yield Reference(name, str(written), resolved)
    elif isinstance(written, dict):
        for key in written.keys() & resolved.keys():
            yield from references_in(written[key], resolved[key], key)
    elif isinstance(written, list) and len(written) == len(resolved):
        for pair in zip(written, resolved, strict=True):
            yield from references_in(*pair, name)
