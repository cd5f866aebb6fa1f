"""The page as one HTML file, whose policy lets nothing run or load but its own script and style."""

import base64
import gzip
import hashlib
from importlib.resources import files
from string import Template

_STATIC = files(__package__) / "static"
_STYLES = ("base", "curves", "tables", "group")
_SCRIPTS = (
    *("dom", "format", "route", "sections", "place", "phrase", "source", "store", "pools"),
    *("controls", "plot", "chart", "list"),
    *("summary", "curves", "groups", "conversation", "tokens", "credit", "group", "reasons", "ledger", "config"),
    "main",
)
"""They are joined in this order, and share one scope."""


def page(snapshot: bytes | None = None) -> bytes:
    """With a snapshot the page asks no server. That is held as base64, in which no text can close its element."""
    style = "\n".join(_read(f"{name}.css") for name in _STYLES)
    script = "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    policy = [
        "default-src 'none'",
        f"script-src {_digest(script)}",
        f"style-src {_digest(style)}",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "require-trusted-types-for 'script'",
        *(["connect-src 'self'"] if snapshot is None else []),
    ]
    packed = "" if snapshot is None else base64.b64encode(gzip.compress(snapshot, 6, mtime=0)).decode()
    parts = {"policy": "; ".join(policy), "style": style, "script": script, "snapshot": packed}
    return Template(_read("page.html")).substitute(parts).encode()


def _read(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
