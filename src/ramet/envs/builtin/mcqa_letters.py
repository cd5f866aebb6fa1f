"""Finds the option that a reply chooses. A letter counts as a label, and not inside an option's text."""

import re
import unicodedata
from collections.abc import Iterator

from ramet.envs.builtin.markup import STYLE, SWITCH, first_line, folded, last_box

Options = dict[str, str]
"""From each capital letter to its text."""

# The first four letters as Arabic and Bengali exams write them.
_FOREIGN_LETTERS = str.maketrans(
    dict(zip("\u0623\u0628\u062c\u062f\u0985\u09ac\u09a1\u09a2", [" A", " B", " C", " D"] * 2, strict=True))
)
_MARKUP = re.compile(rf"{STYLE}|{SWITCH}|\\(?:boxed|fbox|mathcal|mathbb|left|right)\b|\\[()\[\]!]|[{{}}$`]|\*\*")
_GAP = re.compile(r"\\[,;: ]|\\q?quad|~")
_INTRODUCTION = re.compile(r"(?:(?:option|choice|(?:the )?answer(?: is)?)\b|答案是?|选项?)[\s:]*", re.IGNORECASE)
_LABELLED = re.compile(r"[(\[\"']?([A-Z])(?: ?([:).\]\"']+|- |[\u2013\u2014])|[ -]|$) ?(.*)")
_CAPITAL = re.compile(r"(?<![\w\\°])[A-Z](?![\w'])")
_LISTED = re.compile(r"(?<!\w)([a-z])(?:[\s)(*_.$]*(?:[/|&,;]|\bor\b|\band\b)[\s(*_$]*|\s+)(?=([a-z])(?!\w))", re.I)
_ALTERNATIVE = re.compile(r"\b(?i:or)\b[\s(*_$]*([A-Z])(?![\w'])")
_LEADING = re.compile(r"[(\[]?(?![AaIi] (?!is|because|since|as)[a-z]{2})([A-Za-z])(?![^\W_]|['-]\w| ?=)")
# Beside an option's text, as in "not Venus", or in 1/2 where an option is 2.
_CHANGES_MEANING = re.compile(r"[\d^<>√]|\\(?:sqrt|[dt]?frac|pi|neq?)|\b(?:not|no|neither|except)\b")
_INTRODUCED = re.compile(r"(?:\b(?i:option|choice|letter|is|be|choose|select|pick|think|so),? |\()([A-Z])(?![\w'-])")


def by_pattern(text: str, patterns: list[str], options: Options) -> str | None:
    for pattern in patterns:
        try:
            matches = list(re.finditer(pattern, text, re.IGNORECASE))
        except re.error:
            continue
        if not matches:
            continue
        match = matches[-1]
        group = next((number for number, part in enumerate(match.groups(), 1) if part), 0)
        found = "" if match.groups() and not group else _in_latin(match[group]).strip()
        begins_word = len(found) == 1 and re.match("[a-z]", text[match.end(group) :])
        letter = None if begins_word else _letter_or_text(found, options)
        if letter:
            return letter
    return None


def _in_latin(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFKC", text.translate(_FOREIGN_LETTERS))


def _plain(text: str) -> str:
    text = re.sub(r"\^\{?\\circ\}? ?", "°", _GAP.sub(" ", unicodedata.normalize("NFKC", text)))
    return " ".join(_MARKUP.sub("", text).split()).strip("*_ ")


def _key(text: str) -> str:
    return _plain(text).replace(" ", "").rstrip(".,;:").lstrip(",;:")


def _option_with_text(text: str, options: Options) -> str | None:
    """Case counts only where it tells options apart, as it does AA from Aa."""
    key = _key(text)
    keys = {letter: _key(option) for letter, option in options.items()} if key else {}
    exact = [letter for letter, each in keys.items() if each == key]
    if exact:
        return exact[0]
    alike = [letter for letter, each in keys.items() if each.lower() == key.lower()]
    return alike[0] if len({keys[letter] for letter in alike}) == 1 else None


def _is_own_text(text: str, letter: str, options: Options) -> bool:
    return letter in options and _key(text).lower() == _key(options[letter]).lower()


def _label(text: str, options: Options) -> str | None:
    """The letter of "B", "(B)" or "B: Venus". None for "25 °C", a hedge, or an option such as "E. coli"."""
    introduction = _INTRODUCTION.match(text)
    match = _LABELLED.fullmatch(text, introduction.end() if introduction else 0)
    if not match:
        return None
    letter, mark, rest = match.groups()
    if not rest or _is_own_text(rest, letter, options):
        return letter
    if not mark or _hedges(rest, letter, options) or _option_with_text(rest, options):
        return None
    return letter if _option_with_text(text, options) in (None, letter) else None


def _hedges(text: str, letter: str, options: Options) -> bool:
    """Whether the text names another letter, and not as the option's own text does, such as "Both A and B"."""
    own = set(re.findall(r"\b[A-Z]\b", options.get(letter, "").upper()))
    if set(_CAPITAL.findall(text)) & options.keys() - own - {letter}:
        return True
    if _is_own_text(text, letter, options):
        return False
    _, *alternatives = re.split(r"(?i)\bor\b", text, maxsplit=len(options))
    named = {_option_with_text(each, options) or each.strip(" ().").upper() for each in alternatives}
    return bool(named & options.keys() - own - {letter})


def _letter_or_text(text: str, options: Options) -> str | None:
    if len(text) == 1 and text.isalpha() and (text.upper() in options or not options):
        return text.upper()
    letter = _label(_plain(text), options)
    return letter if letter in options else _option_with_text(text, options)


def _strict(text: str, options: Options) -> Iterator[str | None]:
    box = last_box(text) or ""
    yield box if box in options else _label(_plain(box), options)


def _lenient_boxed(text: str, options: Options) -> Iterator[str | None]:
    yield from _strict(text, options)
    box = _plain(last_box(text) or "")
    texts = {letter: _plain(option).lower() for letter, option in options.items()}
    whole = {letter: rf"(?<![\w.-]){re.escape(option)}(?!\w|\.\d)" for letter, option in texts.items() if option}
    named = [letter for letter, pattern in whole.items() if re.search(pattern, folded(box))]
    if len(named) == 1:
        around = re.sub(whole[named[0]], " ", folded(box))
        if not _hedges(box, named[0], options) and not _CHANGES_MEANING.search(around):
            yield named[0]
    elif len({texts[letter] for letter in named}) < 2:
        yield _option_with_text(box, options)


def _after_colon(text: str, options: Options) -> Iterator[str | None]:
    match = re.search(r"answer\s*[:\uff1a]", text, re.IGNORECASE)
    line = first_line(text[match.end() :]) if match else ""
    # Gym's rule for this mode gives nothing for a letter with a full stop.
    if not re.fullmatch(r"[A-Za-z]\.", line):
        yield _letter_or_text(_plain(line), options)


def _after_markdown_colon(text: str, options: Options) -> Iterator[str | None]:
    _, *rests = re.split(r"(?i)answer[*_]{0,2}\s*[:\uff1a][*_]{0,2}", text)
    for rest in reversed(rests):
        line = _plain(_in_latin(first_line(rest))).lstrip(" *_,;:").rstrip(" *_.,;:")
        letter = _letter_or_text(line, options)
        if letter is None and _offers_several(line, options):
            return  # A final hedge is not made good by an earlier guess.
        yield letter or _in_sentence(line, options)


def _offers_several(line: str, options: Options) -> bool:
    pairs = ({first.upper(), second.upper()} for first, second in _LISTED.findall(line))
    if any(len(pair) == 2 and pair <= options.keys() for pair in pairs):
        return True
    return bool(_ALTERNATIVE.search(line)) and len(set(_CAPITAL.findall(line)) & options.keys()) > 1


def _in_sentence(line: str, options: Options) -> str | None:
    leading = _LEADING.match(line)
    if leading:
        contradicted = _option_with_text(line[leading.end() :].lstrip(").:] "), options)
        return leading[1].upper() if contradicted in (None, leading[1].upper()) else None
    letters = set(_INTRODUCED.findall(line)) & options.keys()
    return letters.pop() if len(letters) == 1 else None


MODES = {
    "strict_single_letter_boxed": _strict,
    "lenient_boxed": _lenient_boxed,
    "lenient_answer_colon": _after_colon,
    "lenient_answer_colon_md": _after_markdown_colon,
}
