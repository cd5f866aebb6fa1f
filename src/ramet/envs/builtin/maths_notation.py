"""Rewrites the ways in which people write a quantity into LaTeX that the parser reads as they mean it."""

import re
import string
import unicodedata

from ramet.envs.builtin.markup import STYLE, SWITCH, unwrapped

_GAP = r"(?:\\[,;:! ]|[~\s])"
# A number that is no exponent, index or argument of a command.
_WHOLE = r"(?<![\w.^])(?<!\\frac )(?<!\\[dt]frac )(?<!\\sqrt )(\d+)"
_SPELLINGS = (
    (r"(?<!\\)\\[()\[\]]|\\?\$|[£€¥₹₩₽]|^Rs\.? ?(?=\d)|^\*\*|\*\*$", ""),
    (r"(?<=[\w)])\*\*(\d+|[a-z])", r"^{\1}"),
    (r"(?<![\\A-Za-z{])pi(?![A-Za-z])", r"\\pi "),
    (r"\^-(\d+)", r"^{-\1}"),
    (r"^= ?(?=.)|(?<=\d),$", ""),
    # The label of a contest's option.
    (rf"^{STYLE} ?\([A-E]\){_GAP}?\}}{_GAP}{{0,4}}(?=[-\d]|\\[dt]?frac|\\sqrt)", ""),
    ("∞", r"\\infty "),
    (r"\\(?:nice|s)frac", r"\\frac"),
    ("\u2212", "-"),
    ("\u00d7", r"\\times "),
    ("π", r"\\pi "),
    (r"(?<![A-Za-z])\\mathrm\{([ei])\}", r"\1"),
    (r"\\mathrm\{([ei])\}", r" \1"),
    (r"(°|\\circ\}?) ?([CF])$", r"\1\\text{\2}"),
    (r"(?<=\d)(?:st|nd|rd|th|\^\{\\text\{(?:st|nd|rd|th)\}\})$", ""),
    ("°", r"^\\circ "),
    (r"√(\d+|\w)", r"\\sqrt{\1}"),
    (r"√\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"(?<=\d)(?:\{,\}|,\\! ?|,(?=\d{3} \d+/))(?=\d{3}(?!\d))", ""),
    (rf"(?<=\d){_GAP}(?=\d{{3}}(?![\d/]))", ""),
    (rf"{_WHOLE}(?:{_GAP}{{1,4}}| and | ?\\text\{{ ?(?:and )?\}} ?)(\d+) ?/ ?(\d+)(?![\d.])", r"(\1+\\frac{\2}{\3})"),
    (rf"{_WHOLE}{_GAP}{{0,4}}\\[dt]?frac(?:\{{(\d+)\}}|(\d))(?:\{{(\d+)\}}|(\d))", r"(\1+\\frac{\2\3}{\4\5})"),
    # The parser takes any whole number before a rational one for a mixed number, and reads 2(3) as 5.
    (rf"({_WHOLE}|\d(?:\\right)?\)) ?(?=(?:\\left)?\((?:[\d/{{}} ]|\\[dt]?frac)+(?:\\right)?\))", r"\1 \\cdot "),
    (rf"{_WHOLE} ?(?=\\[dt]?binom)", r"\1 \\cdot "),
)
_REPEATING = re.compile(r"(?<!\d)(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}")
_FULL_WIDTH = re.compile("[\uff01-\uff5e]")
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_ADJACENT_NUMBERS = re.compile(rf"{_WHOLE}(?:\.\d+)?{_GAP}+\d")

_STYLED_UNIT = re.compile(
    rf"(?:(?!\\mathbf|\\bm|\\bold){STYLE}[^{{}}]*\}}(?:\^\{{?-?\d\}}?)?(?:{_GAP}|/|\\cdot){{0,4}}){{1,4}}$"
)
_PLAIN_UNIT = re.compile(rf"(?<=[\d}})%])({_GAP}{{0,4}})(([A-Za-z]{{2,}}|m/s)[A-Za-z /.'-]*(?:\^\{{?[23]\}}?)?)$")
_UNITS = {"millimeter": "mm", "centimeter": "cm", "meter": "m", "kilometer": "km"}
_UNITS |= {"inch": "in", "inches": "in", "foot": "ft", "feet": "ft", "yard": "yd", "mile": "mi"}
_UNITS |= {"milligram": "mg", "gram": "g", "kilogram": "kg", "pound": "lb", "ounce": "oz"}
_UNITS |= {"milliliter": "ml", "liter": "l", "hour": "h", "hr": "h", "minute": "min", "second": "sec"}
_ABBREVIATIONS = {*_UNITS.values(), "lbs", "hr", "hrs", "mph", "sq", "m/s"}
# Units also with no gap before them, where others may be variables, as in the weight 2mg.
_NEVER_PRODUCTS = {"cm", "kg", "ft", "lbs", "mph", "km/h", "m/s"}
_MORE_THAN_A_UNIT = re.compile(
    r"(?<![\^-])\d|illion|\b(?:or|and|not|maybe|least|most|than|plus|minus|over|root|sqrt|pi|sin|cos|tan|log|factorial"
    r"|exp|alpha|beta|gamma|delta|theta|lambda|sigma|omega|phi"
    r"|(?:thousand|hundred|dozen|lakh|crore|third|quarter|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)th)s?"
    r"|half|halves|grand|mod)\b|^(?:squared|cubed)$|[百千万亿]"
)


def value_and_unit(latex: str) -> tuple[str, str]:
    """The unit is in lower case, and empty if there is none."""
    latex = _respelled(latex)
    styled = _STYLED_UNIT.search(latex)
    plain = _PLAIN_UNIT.search(latex)
    if styled:
        value = re.sub(rf"{_GAP}{{1,8}}$", "", latex[: styled.start()])
        if re.search(r"(?:[\d})%]|\\pi|\\circ)$", value):
            return unwrapped(value), _unit(styled[0])
    if plain:
        gap, unit, first_word = plain.groups()
        if (gap and _is_word(first_word)) or unit in _NEVER_PRODUCTS:
            return unwrapped(latex[: plain.start()]), _unit(unit)
    return latex, ""


def units_differ(ours: str, theirs: str) -> bool:
    """One side may leave the unit out, unless it changes the value, as "million" does."""
    if ours and theirs:
        return _abbreviated(ours) != _abbreviated(theirs)
    return _MORE_THAN_A_UNIT.search(ours + theirs) is not None


def has_adjacent_numbers(latex: str) -> bool:
    """The parser would add them up."""
    return _ADJACENT_NUMBERS.search(latex) is not None


def bare(latex: str) -> str:
    """For comparing as text. A gap between two digits stays."""
    latex = re.sub(rf"{STYLE}|\\(?:left|right)\b|[{{}}]", " ", latex)
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(f"{_GAP}+", " ", latex)).lower()


def _abbreviated(unit: str) -> str:
    words = re.split(r"([^a-z])", unit.replace("metre", "meter").replace("litre", "liter"))
    short = (_UNITS.get(word) or _UNITS.get(word.removesuffix("s"), word) for word in words)
    return bare("".join(short)).removesuffix("s")


def _respelled(latex: str) -> str:
    latex = _FULL_WIDTH.sub(lambda match: unicodedata.normalize("NFKC", match[0]), latex)
    latex = _SUPERSCRIPT.sub(lambda match: f"^{{{unicodedata.normalize('NFKC', match[0])}}}", latex)
    latex = re.sub(SWITCH, "", latex).strip()
    latex = re.sub(r"^\{([^{},]*)\}$", r"\1", latex)
    latex = re.sub("[¼-¾⅐-⅞]", lambda match: " " + unicodedata.normalize("NFKC", match[0]), latex)
    latex = unwrapped(latex.replace("\u2044", "/").strip().removesuffix("."))
    for pattern, replacement in _SPELLINGS:
        latex = re.sub(pattern, replacement, latex)
    return unwrapped(_REPEATING.sub(_as_fraction, latex).strip().removesuffix("."))


def _as_fraction(repeating: re.Match[str]) -> str:
    whole, fixed, period = repeating.groups()
    numerator = int(whole + fixed + period) - int(whole + fixed or 0)
    return f"\\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _is_word(letters: str) -> bool:
    """Whether these are a word rather than a product of variables, such as ab or xyz."""
    if letters.lower() in _ABBREVIATIONS or re.fullmatch("[A-Z]{2,}s", letters):  # Such as TVs.
        return True
    letters = letters.lower()
    has_vowel = re.search("[aeiou]", letters) is not None
    return len(letters) > 2 and has_vowel and letters not in string.ascii_lowercase


def _unit(latex: str) -> str:
    return " ".join(re.sub(rf"{STYLE}|{_GAP}|[}}.]", " ", latex.replace("^{", "^")).lower().split())
