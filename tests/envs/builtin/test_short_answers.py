import time

import pytest

from support.grading import assert_rewards, grade
from support.vectors import cases

PLANETS = {"options": [{"A": "Mars"}, {"B": "Venus"}, {"C": "Both A and B"}, {"D": None}]}


@pytest.mark.vectors
@cases("mcqa.json")
def test_mcqa(given, expected):
    (line,) = grade({"type": "mcqa", **given["config"]}, [(given["row"], given["text"])])
    assert {name: line[name] for name in expected} == expected


@pytest.mark.vectors
@cases("mcqa.json", quirks=True)
def test_mcqa_is_not_fooled_where_gym_is(given, expected):
    (line,) = grade({"type": "mcqa", **given["config"]}, [(given["row"], given["text"])])
    assert line["reward"] == 1 - expected["reward"]


def test_mcqa_pays_for_one_final_choice():
    def row(letter, **fields):
        return PLANETS | {"expected_answer": letter, **fields}

    markdown = {"grading_mode": "lenient_answer_colon_md"}
    assert_rewards(
        {"type": "mcqa"},
        [
            (row("A"), "<think>\\boxed{A}</think>I cannot tell.", 0),  # Failure mode 15.
            (row("A"), "<think>\\boxed{B}</think>\\boxed{A}", 1),
            (row("A"), "\\boxed{A. or B}", 0),
            (row("A"), "\\boxed{A: Mars, B: Venus}", 0),
            (row("A"), "\\boxed{A-B-C}", 0),
            (row("A", grading_mode="lenient_boxed"), "\\boxed{A) Mars OR B}", 0),
            (row("A", grading_mode="lenient_boxed"), "\\boxed{Marshes}", 0),
            (row("A", **markdown), "Answer: A) Mars or B) Venus", 0),
            (row("C"), "\\boxed{C) Both A and B}", 1),
            (row("B", grading_mode="lenient_answer_colon"), "Answer: venus", 1),
            (row("B", **markdown), "Answer: \u0628", 1),
            (row("A", **markdown), "Answer: A\nAnswer: A/B", 0),
            (row("B", template_metadata={"output_regex": r"(?:\((\w)\)|=(\w))"}), "so =b", 1),
        ],
    )


def test_a_rows_pattern_that_runs_away_is_killed():
    row = PLANETS | {"expected_answer": "A", "template_metadata": {"output_regex": "(x+x+)+y"}}
    (line,) = grade({"type": "mcqa", "grader_timeout_s": 0.2}, [(row, "x" * 80)])
    assert (line["reward"], line["grader_timeouts"]) == (0, 1)


def test_string_match_forgives_spelling_and_nothing_else():
    same = [
        ("Paris", '"paris".'),
        ("1000", "1,000.0"),
        ("5", "$5"),
        ("50%", "50\\%"),
        ("5 km", "5"),
        ("90°", "90^\\circ"),
    ]
    same += [("red, blue", "\\textbf{Red} and blue"), ("Austin, TX", "Austin, Texas"), ("x+1", "$x+1$"), ("ﬁn", "fin")]
    other = [("2024", "2025"), ("5 km", "5 kg"), ("time", "tie"), ("1,2", "12"), ("A and B", "A or B"), ("$5", "€5")]
    other += [("9007199254740993", "9007199254740992"), ("23", "2³"), ("5", "5!"), ("sand", "s"), ("1.5", "1,5")]
    pairs = [(*pair, 1) for pair in same] + [(*pair, 0) for pair in other]
    assert_rewards(
        {"type": "string_match"},
        [({"expected_answer": gold}, f"Answer: no\nFinal answer: {text}", reward) for gold, text, reward in pairs]
        + [
            ({"expected_answer": "7"}, "\\boxed{7} or \\boxed{8", 1),
            ({"expected_answer": "7"}, "7", 0),
            ({"expected_answer": "7"}, "Answer: " + "7" * 200_000 + "." * 200_000 + "x", 0),
            ({"expected_answer": "b", "extraction_mode": "last_line"}, "a\nB\n\n", 1),
            ({"expected_answer": "b", "extraction_mode": "full_response", "case_sensitive": True}, "B", 0),
        ],
    )
    rows = [({"expected_answer": "100"}, f"Answer: {value}", reward) for value, reward in [(101, 1), (102, 0)]]
    assert_rewards({"type": "string_match", "relative_tolerance": 0.01}, rows)


def test_maths_matches_equal_values_and_no_others():
    same = [(r"\frac{1}{2}", "0.5"), (r"\(\sqrt{8}\)", r"2\sqrt2"), ("$x^2+2x+1$", "(x+1)^2"), (r"\{1,2\}", r"\{2,1\}")]
    same += [
        ("3", "x=3"),
        ("1000", "1,000"),
        (r"10\%", "10"),
        ("10^{-9}", "1e-9"),
        ("[0,1)", "[0, 1)"),
        ("0.3", "0.1+0.2"),
    ]
    same += [(r"\sqrt{3+2\sqrt2}", r"1+\sqrt2"), (r"\text{Monday}", r"\text{Monday}"), (r"(1,\infty)", r"(1, \infty )")]
    other = [
        (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}"),
        ("0", "10^{-40}"),
        ("0.0000001", "0.0000002"),
        ("1", "1+10^{-500}"),
    ]
    other += [(r"\frac13", "0.3333333333333333"), (r"\pi", "3.14159265358979323846"), ("1e-20", "2e-20"), ("1", "1, 2")]
    other += [("(0.00000001,1)", "(0.00000002,1)"), ("x=2^{-90}", "x=2^{-91}"), (r"\{e^{-90}\}", r"\{e^{-91}\}")]
    other += [("10^{20}+1", "100000000000000000000.0"), ("x", "x+10^{-30}"), ("(1,2)", "(2,1)"), ("1", r"\frac10")]
    same += [("3ab", "3ba"), (r"10\,080", "10080"), ("5", "5."), ("5", r"5\text{ cm}^2"), ("east", r"\text{East}")]
    same += [(r"5\text{ km}", "5"), ("90", r"90^\circ"), ("18", r"\$18")]
    other += [("3ab", "3"), (r"\pi r^2 h", r"\pi r^2"), (r"10\,080", "90"), ("5", r"5\text{ (or 6)}"), ("east", "seat")]
    other += [("5", r"5\text{ million}"), (r"5\text{ km}", r"5\text{ kg}"), ("101_2", "101_3"), ("4:30", "2:15")]
    pairs = [(*pair, 1) for pair in same] + [(*pair, 0) for pair in other]
    assert_rewards(
        {"type": "math"},
        [({"expected_answer": gold}, f"So \\boxed{{{text}}}.", reward) for gold, text, reward in pairs]
        + [
            ({"expected_answer": "4"}, text, reward)
            for text, reward in [("\\boxed{3} no, \\boxed{4}", 1), ("\\boxed{4} no, \\boxed{3}", 0), ("It is 4", 0)]
        ],
    )


@pytest.mark.slow
def test_a_tower_of_powers_is_killed_and_the_other_answers_are_scored():
    """Failure mode 14."""
    started, row = time.monotonic(), {"expected_answer": "4"}
    answers = [(row, "\\boxed{9^{9^{9^{9}}}}", 0), (row, "\\boxed{2+2}", 1), (row, "\\boxed{5}", 0)] * 2
    found = assert_rewards({"type": "math", "grader_timeout_s": 3}, answers)
    assert [line["grader_timeouts"] for line in found] == [1, 0, 0] * 2 and time.monotonic() - started < 60


@pytest.mark.slow
def test_reasoning_gym_reads_the_last_box_whole():
    row = {"question": "?", "answer": "\\frac{1}{2}", "metadata": {"source_dataset": "leg_counting"}}
    found = grade(
        {"type": "reasoning_gym"},
        [
            (row, "\\boxed{3} \\boxed{\\frac{1}{2}}"),
            (row, "<answer> 7 </answer>"),
            (row | {"metadata": {"source_dataset": "nothing"}}, "7"),
        ],
    )
    assert [(line["reward"], line.get("extracted_answer")) for line in found] == [
        (1, "\\frac{1}{2}"),
        (0, "7"),
        (None, None),
    ]


def test_translation_pays_by_overlap():
    row = {"translation": "Das Wetter ist schön."}
    texts = ["Das Wetter ist scho\u0308n.", "Das Wetter ist gut.", "<think>Das Wetter ist schön.", ""]
    exact, close, unfinished, empty = (
        line["reward"] for line in grade({"type": "translation"}, [(row, text) for text in texts])
    )
    assert (exact, unfinished, empty) == (1, 0, 0) and 0.5 < close < 0.9
