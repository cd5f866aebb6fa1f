"""The 25 checks of IFEval, and five more that Gym's datasets often use. Parameters have the names of a row's kwargs."""

import json
import operator
import re
from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., bool])

CHECKS: dict[str, Callable[..., bool]] = {}
RELATIONS: dict[str, Callable[[int, int], bool]] = {"less than": operator.lt, "at least": operator.ge}

_ABBREVIATION = re.compile(r"(?:\b(?i:mr|mrs|ms|dr|prof|st|jr|sr|vs|e\.g|i\.e)|(?<![\w'])[A-HJ-Z])\.$")


def _check(name: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        CHECKS[name] = function
        return function

    return register


def _count(word: str, text: str, *, whole: bool = False) -> int:
    """A word matches literally, and also as a regular expression unless it cannot be meant as one, like `c++`."""
    before, after = (r"(?<!\w)", r"(?!\w)") if whole else ("", "")
    spellings = re.escape(word) if "++" in word else f"{re.escape(word)}|{word}"
    try:
        pattern = re.compile(f"{before}(?:{spellings}){after}", re.IGNORECASE)
    except re.error:
        pattern = re.compile(re.escape(word), re.IGNORECASE)
    return sum(bool(match[0]) for match in pattern.finditer(text))


def _first_word_of(text: str) -> str:
    return re.split("[.,?!'\"]", text.split()[0].lstrip("'\"").lower())[0]


def _sentences(text: str) -> list[str]:
    sentences: list[str] = []
    for piece in re.split(r"(?:(?<=[.!?])|(?<=[.!?][\"')\]*\u201d]))\s+", text.strip()):
        if sentences and _ABBREVIATION.search(sentences[-1]):
            sentences[-1] += f" {piece}"
        else:
            sentences.append(piece)
    return sentences


def _pieces(text: str, separator: str) -> list[str] | None:
    """None if a piece in the middle is blank."""
    pieces = [piece.strip() for piece in text.split(separator)]
    return list(filter(None, pieces)) if all(pieces[1:-1]) else None


def _is_in(text: str, language: str) -> bool:
    """Also true of a text with no language at all."""
    import langdetect

    langdetect.DetectorFactory.seed = 0
    try:
        detected: str = langdetect.detect(text)
        return language in (detected, detected.partition("-")[0])
    except langdetect.LangDetectException:
        return True


@_check("keywords:existence")
def _existence(text: str, keywords: list[str]) -> bool:
    return all(_count(word, text) for word in keywords)


@_check("keywords:forbidden_words")
def _forbidden_words(text: str, forbidden_words: list[str]) -> bool:
    return not any(_count(word, text, whole=True) for word in forbidden_words)


@_check("keywords:frequency")
def _frequency(text: str, keyword: str, frequency: int, relation: str) -> bool:
    return RELATIONS[relation](_count(keyword.strip(), text), frequency)


@_check("keywords:letter_frequency")
def _letter_frequency(text: str, letter: str, let_frequency: int, let_relation: str) -> bool:
    return RELATIONS[let_relation](text.lower().count(letter.strip().lower()), let_frequency)


@_check("language:response_language")
def _language(text: str, language: str) -> bool:
    return _is_in(text, language)


@_check("length_constraints:number_words")
def _number_words(text: str, num_words: int, relation: str) -> bool:
    return RELATIONS[relation](len(re.findall(r"\w+", text)), num_words)


@_check("length_constraints:number_sentences")
def _number_sentences(text: str, num_sentences: int, relation: str) -> bool:
    return RELATIONS[relation](len(_sentences(text)), num_sentences)


@_check("length_constraints:number_paragraphs")
def _number_paragraphs(text: str, num_paragraphs: int) -> bool:
    return len(_pieces(text, "***") or ()) == num_paragraphs


@_check("length_constraints:nth_paragraph_first_word")
def _nth_paragraph(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = [piece for piece in text.split("\n\n") if piece.strip()]
    if len(paragraphs) != num_paragraphs or not 0 < nth_paragraph <= num_paragraphs:
        return False
    return _first_word_of(paragraphs[nth_paragraph - 1]) == _first_word_of(first_word)


@_check("detectable_content:number_placeholders")
def _placeholders(text: str, num_placeholders: int) -> bool:
    return len(re.findall(r"\[[^\]\n]*\]", text)) >= num_placeholders


@_check("detectable_content:postscript")
def _postscript(text: str, postscript_marker: str) -> bool:
    marker = r"\.\s?".join(map(re.escape, postscript_marker.strip().split(".")))
    return re.search(marker, text, re.IGNORECASE) is not None


@_check("detectable_format:number_bullet_lists")
def _bullets(text: str, num_bullets: int) -> bool:
    return len(re.findall(r"^[ \t]*(?:-|\*(?!\*))", text, re.MULTILINE)) == num_bullets


@_check("detectable_format:number_highlighted_sections")
def _highlights(text: str, num_highlights: int) -> bool:
    spans = re.findall(r"\*\*([^\n*]+)\*\*|\*([^\n*]+)\*", text)
    return sum(bool("".join(span).strip()) for span in spans) >= num_highlights


@_check("detectable_format:multiple_sections")
def _sections(text: str, section_spliter: str, num_sections: int) -> bool:
    return len(re.findall(rf"{re.escape(section_spliter.strip())}\s?\d+", text)) >= num_sections


@_check("detectable_format:json_format")
def _json_format(text: str) -> bool:
    try:
        json.loads(re.sub(r"(?i)^```(?:json)?", "", text.strip()).removesuffix("```"))
    except (ValueError, RecursionError):
        return False
    return True


@_check("detectable_format:title")
def _title(text: str) -> bool:
    return any(title.strip("<> \t") for title in re.findall(r"<<([^\n]+)>>", text))


@_check("detectable_format:constrained_response")
def _constrained(text: str) -> bool:
    return len(set(re.findall(r"My answer is (yes|no|maybe)\.", text))) == 1


@_check("combination:two_responses")
def _two_responses(text: str) -> bool:
    pieces = _pieces(text, "******") or []
    return len(pieces) == len(set(pieces)) == 2


@_check("combination:repeat_prompt")
def _repeat_prompt(text: str, prompt_to_repeat: str) -> bool:
    return text.strip().lower().startswith(prompt_to_repeat.strip().lower())


@_check("startend:end_checker")
def _ending(text: str, end_phrase: str) -> bool:
    return text.strip().strip('"').lower().endswith(end_phrase.strip().strip('"').lower())


@_check("startend:quotation")
def _quotation(text: str) -> bool:
    return re.fullmatch(r'".*"', text.strip(), re.DOTALL) is not None


@_check("change_case:english_capital")
def _capital(text: str) -> bool:
    # The detector takes capitals for abbreviations, and then guesses.
    return text.isupper() and _is_in(text.lower(), "en")


@_check("change_case:english_lowercase")
def _lowercase(text: str) -> bool:
    return text.islower() and _is_in(text, "en")


@_check("change_case:capital_word_frequency")
def _capital_words(text: str, capital_frequency: int, capital_relation: str) -> bool:
    return RELATIONS[capital_relation](sum(map(str.isupper, re.findall(r"[\w-]+", text))), capital_frequency)


@_check("punctuation:no_comma")
def _no_comma(text: str) -> bool:
    return "," not in text


@_check("paragraphs:paragraphs")
def _two_paragraphs(text: str) -> bool:
    return _number_paragraphs(text, 2)


@_check("first_word:first_word_sent")
def _first_word(text: str, first_word: str) -> bool:
    return all(re.findall(r"[\w'-]+", each.lower())[:1] == [first_word.strip().lower()] for each in _sentences(text))


@_check("last_word:last_word_answer")
def _last_word(text: str, last_word: str) -> bool:
    return re.sub(r"\W", "", text.split()[-1]).lower() == re.sub(r"\W", "", last_word).lower()


@_check("count:lowercase_counting")
def _lowercase_words(text: str, N: int) -> bool:
    return len(re.findall(r"\b[a-z]+\b", text)) <= N


@_check("letters:letter_counting")
def _letters(text: str, N: int, relation: str) -> bool:
    return RELATIONS[relation](len(re.findall("[A-Za-z]", text)), N)
