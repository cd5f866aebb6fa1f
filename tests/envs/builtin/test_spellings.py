"""Right answers as models spell them, and wrong ones that look alike."""

import json
import shutil

import pytest

from support.grading import assert_rewards, grade

needs_bubblewrap = pytest.mark.skipif(shutil.which("bwrap") is None, reason="needs bubblewrap")

WORKED = "She has 12 * 2 = <<12*2=24>>24 eggs.\n#### 24"


def test_maths():
    same = {
        WORKED: ["24", r"\$24", r"\textbf{24}", r"\mathbf{24}", r"\text{24 eggs}", "24.00"],
        "So 2 * 500 = 1000.\n#### 1,000\nThe answer is: 1,000": ["1000", "1{,}000", r"1,\!000"],
        r"Halving gives $\boxed{\frac{1}{2}}$, as we wanted to show here.": ["0.5", "½"],
        "We add the two numbers, and then take one away. The answer is 7.": ["7"],
        "5.5": ["5 1/2", r"5\ 1/2", r"5\frac{1}{2}", r"5\tfrac12", "5½", "5 and 1/2", "5 1/2 hours"],
        "-5.5": ["-5 1/2", r"-5\frac{1}{2}", "\u22125.5"],
        "5 1/2": [r"\frac{11}{2}"],
        "18": ["18 dollars", "18 km/h", r"18\text{ oranges}", r"18\,\mathrm{m}/\mathrm{s}^2", "18 square feet", "18°"],
        "18 dollars": ["18", r"18 \text{ dollar}"],
        r"\frac{1}{3}": [r"0.\overline{3}"],
        r"$3 \sqrt{6}$.": ["3√6", r"\sqrt{54}"],
        r"\log_2 8": ["3"],
        "6,6,7": ["6, 7, 6"],
        "2i": [r"2\mathrm{i}"],
        "25": ["25°C", "25th"],
        "6": ["2(3)", r"2\binom{3}{1}", r"2 \cdot 3"],
        "17": ["17kg", "17 m/s", "17 TVs", "₹17", "\uff11\uff17", r"\color{red}{17}", r"\Large 17", r"\textbf{(B) }17"],
        r"5\text{ cm}": [r"5\text{ centimetres}"],
        "5 inches": ["5 inch", r"5\text{ in}"],
        "x**2 + 1": ["x^2+1", "x²+1"],
        "pi/2": [r"\frac{\pi}{2}"],
        "10^-3": ["0.001"],
        r"\infty": ["∞"],
        "Twice two is four.#### 4": ["4"],
        "Twice two is four.\nAnswer: 4": ["4"],
        0.10000000149011612: ["0.1"],
        0.0009765625: ["1/1024"],
        "3 xyz": ["3 zyx", "3zxy"],
        r"0,3,6, \ldots, 60": [r"0, 3, 6, \ldots, 60"],
    }
    other = {
        WORKED: ["12", "25"],
        "3": ["5 1/2", "1 2", r"1\ 2", "3 xyz", "3 ab", "3 pi", "3 million", "3 or more", "3 squared", "3 quarters"],
        "5": ["2(3)", "2 3", r"(2)(3)", r"2\left(3\right)"],
        "2": [r"2\mathrm{e}", r"2\mathbf{x}", "2 theta"],
        "17": ["17 lakh", "17 eighths", r"17\text{万}", "17mg"],
        "5 feet": ["5 inches"],
        "6,6,7": ["6,7,7", "6,7"],
        "2.5": [r"5\frac{1}{2}"],
        "18 dollars": ["18 cents"],
        r"\frac{1}{3}": [r"0.3\overline{4}"],
    }
    cases = [
        ({"expected_answer": gold}, f"So \\boxed{{{text}}}.", reward)
        for golds, reward in ((same, 1), (other, 0))
        for gold, texts in golds.items()
        for text in texts
    ]
    boxes = [r"\fbox{17}", r"\boxed {17}", r"$\boxed 17$", r"\boxed{3}, no, \framebox{17}", r"\boxed{17} in \boxed{}"]
    cases += [({"expected_answer": 17}, text, 1) for text in boxes]
    assert_rewards({"type": "math"}, [*cases, ({"expected_answer": 17}, r"\boxed{17}, no, \fbox{3}", 0)])


def test_mcqa_reads_labels_and_not_the_letters_in_a_text():
    options = {"A": "E. coli", "B": "Vitamin C", "C": "A red giant", "D": "25 °C", "E": "Calcium"}
    strict = {
        "B": [r"\textbf{B}", r"\mathbf{(B)}", r"\text{B}. \text{Vitamin C}", "(B) Vitamin C", "Option B", "**B**"],
        "D": [r"D: 25^\circ C", "D 25 °C"],
        None: ["25 °C", "2C", "C^2", "C-14", "E. coli", "Vitamin C", "(B) Calcium", r"\textbf{A} or \textbf{B}"],
    }
    lines = {
        "B": ["(B) Vitamin C", "B) Vitamin C", "**B**", "Vitamin C", r"\boxed{B}"],
        "C": ["C) A red giant", "A red giant"],
        "D": ["25 °C"],
        None: ["30 °C", "Hepatitis B", "(B) Vitamin C or (D)", "(B) Calcium"],
    }
    modes = [
        ("strict_single_letter_boxed", r"\boxed{@}", strict),
        ("lenient_boxed", r"\fbox{@}", {"A": ["E. coli"], "B": ["(B) Vitamin C"], "D": [r"25^{\circ}\text{C}"]}),
        ("lenient_answer_colon", "Answer: @", lines),
        ("lenient_answer_colon_md", "**Answer:** @", lines),
        ("lenient_answer_colon_md", "Answer: @", {"B": ["I think it is B", "(B), as C is a star", "B because"]}),
    ]
    cases = [
        ({"options": options, "expected_answer": "B", "grading_mode": mode}, form.replace("@", text), letter)
        for mode, form, readings in modes
        for letter, texts in readings.items()
        for text in texts
    ]
    pattern = {"options": options, "expected_answer": "C", "template_metadata": {"output_regex": "Answer: ([A-E])"}}
    cases += [(pattern, "Answer: Carbon", None), (pattern, "Answer: C.", "C")]
    found = grade({"type": "mcqa"}, [case[:2] for case in cases])
    read = [(text, line["extracted_answer"]) for (_, text, _), line in zip(cases, found, strict=True)]
    assert read == [case[1:] for case in cases]


def test_mcqa_pays_for_an_options_text_only_where_that_is_the_answer():
    planets, numbers, genes = {"A": "Mars", "B": "Venus"}, {"A": "5", "B": "2"}, {"A": "AA", "B": "Aa", "C": "aa"}
    boxes = [
        (numbers, ["x = 2", "2 cm"], ["1/2", r"2\sqrt{3}", "2^{10}", "2,000"]),
        ({"A": "0.5", "B": "5"}, ["5."], [".5"]),
        (planets, [r"\color{red}B", r"\Large B", "The answer is B"], ["not Venus", "B) Venus or Mars", "B) or a)"]),
        (genes, ["Aa"], ["AA", "aa"]),
        ({"A": "Aa", "B": "aa"}, ["aa"], ["Aa", "AA"]),
    ]
    cases = [
        ({"options": options, "expected_answer": "B", "grading_mode": "lenient_boxed"}, f"\\boxed{{{text}}}", reward)
        for options, right, wrong in boxes
        for texts, reward in ((right, 1), (wrong, 0))
        for text in texts
    ]
    for mode in ("lenient_answer_colon", "lenient_answer_colon_md"):
        row = {"options": genes, "expected_answer": "B", "grading_mode": mode}
        cases += [(row, text, 1) for text in ("Answer: Aa", "Answer\uff1aB", "Answer:\n$$\n\\boxed{B}\n$$")]
    assert_rewards({"type": "mcqa"}, cases)


def test_string_match():
    texts = ["**Final answer: Paris**", "Answer: **Paris**.", "Answer: `Paris`", r"\fbox{Paris}"]
    texts += ["**Final Answer:**\n\\[\n\\boxed{Paris}\n\\]", "Answer: «Paris»", "Answer: Paris。"]
    cases = [({"expected_answer": "Paris"}, text, 1) for text in texts]
    cases += [({"expected_answer": "1/2"}, r"Answer: $\frac{1}{2}$", 1)]
    cases += [({"expected_answer": "11/2"}, r"Answer: $1\frac{1}{2}$", 0)]
    cases += [({"expected_answer": WORKED}, "Answer: 24", 1), ({"expected_answer": "23"}, "Answer: 2**3", 0)]
    cases += [({"expected_answer": "Acme Inc.", "case_sensitive": True}, "Answer: Acme Inc.", 1)]
    assert_rewards({"type": "string_match"}, cases)


def test_an_instruction_is_met_by_its_own_words():
    checks = [
        ("keywords:existence", {"keywords": ["$5"]}, "It costs $5.", 1),
        ("keywords:forbidden_words", {"forbidden_words": ["C#"]}, "Use C# here.", 0),
        ("last_word:last_word_answer", {"last_word": "can't"}, "I can't", 1),
        ("startend:end_checker", {"end_phrase": 'Say "bye"'}, 'Say "bye"', 1),
    ]
    cases = [({"instruction_id_list": [name], "kwargs": [given]}, *rest) for name, given, *rest in checks]
    assert_rewards({"type": "instruction_following"}, cases)


def test_a_schema_is_read_by_its_own_draft_and_true_is_not_one():
    def row(schema, **fields):
        return {"schema_str": json.dumps(schema), **fields}

    above = {"minimum": 5, "exclusiveMinimum": True}
    four = row({"$schema": "http://json-schema.org/draft-04/schema#", **above})
    seven = {"$schema": "https://json-schema.org/draft-07/schema"}
    pair, needs = row(seven | {"items": [{"type": "string"}]}), row(seven | {"dependencies": {"a": ["b"]}})
    anything = {"type": ["object", "array", "string", "number", "boolean"]}
    optional = {"type": "array", "items": {"properties": {"n": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}}}
    assert_rewards(
        {"type": "structured_outputs"},
        [
            *[(four, "5", 0), (four, "6", 1), (row(above), "5", 0), (row(above), "6", 1)],
            *[(pair, '["a", 1]', 1), (pair, "[1]", 0), (needs, '{"a": 1}', 0), (needs, '{"a": 1, "b": 1}', 1)],
            *[(row({"multipleOf": 0.01}), "19.99", 1), (row({"multipleOf": 0.01}), "19.995", 0)],
            (row({"dependencies": {"a": ["b"]}}), '{"a": 1}', 0),
            (row(anything, expected_value=1), "true", 0),
            (row(anything, expected_value=1), "1.0", 1),
            (row(anything, expected_value='{"a": [false]}'), '{"a": [0]}', 0),
            (row(anything, expected_value='{"a": [false]}'), '{"a": [false]}', 1),
            (row(anything, expected_value="yes"), "1", 0),
            (row({"properties": {"a": {}}}, expected_value={}), "{}", 1),
            (row({"properties": {"a": {}}, "required": ["b"]}), '{"b": 1}', 1),
            (row({"properties": {"a": {}}, "additionalProperties": "false"}), '{"a": 1}', 1),
            (row({"properties": {"a": {}}, "additionalProperties": "false"}), '{"b": 1}', 0),
            (row(optional["items"], schema_type="csv"), "n\n3", 1),
            (row(optional, schema_type="csv"), "n\n3", 1),
        ],
    )


@pytest.mark.parametrize("sandbox", [pytest.param("bubblewrap", marks=needs_bubblewrap), "none"])
def test_the_program_is_found_among_other_blocks_and_its_input_is_a_file(sandbox):
    def row(given, expected, **fields):
        return {"verifier_metadata": {"unit_tests": {"inputs": [given], "outputs": [expected], **fields}}}

    def fenced(code, language="python"):
        return f"```{language}\n{code}\n```\n"

    double, call = row("21\n", "42"), row("21", "42", fn_name="f")
    right, wrong = fenced("print(2 * int(input()))"), fenced("print(3 * int(input()))")
    extras = [fenced("42", ""), fenced("42", "text"), fenced("python a.py", "sh"), fenced("print(2 * 20)")]
    extras += [fenced("stdin: 21\nstdout: 42", ""), fenced("# input() is 21\n# print(42)")]
    extras += [fenced("sys.stdin = io.StringIO('21')\nprint(main())")]
    typed = "from __future__ import annotations\nimport dataclasses\n@dataclasses.dataclass\nclass A:\n n: int\n"
    readers = ["open('/dev/stdin').read()", "os.read(0, os.fstat(0).st_size)", "mmap.mmap(0, 0, prot=1).read()"]
    readers += ["(sys.stdin.read(), sys.stdin.seek(0), input())[2]"]
    assert_rewards(
        {"type": "code", "sandbox": sandbox},
        [
            *[(double, f"{right}It gives:\n{extra}", 1) for extra in extras],
            *[(double, fenced(f"import os, mmap\nprint(2 * int({reader}))"), 1) for reader in readers],
            (double, fenced("open('/dev/stdout', 'w').write('42')"), 1),
            (double, "1. Run:\n   ```py\n   n = int(input())\n   print(2 * n)\n   ```", 1),
            (double, "```" + " " * 1_000_000 + "`", 0),
            (double, right + wrong + fenced("42", ""), 0),
            (call, fenced("def f(n): return 2 * n") + fenced("print(f(1))"), 1),
            (call, fenced(typed + "def f(n): return 2 * A(n).n"), 1),
            (double, fenced(typed + "import pickle\npickle.dumps(A(__file__))\nprint(2 * int(input()))"), 1),
            (row("", "[1]", fn_name="f"), fenced("def f(): return [True]"), 0),
            (row("", "[0.3]", fn_name="f"), fenced("def f(): return [0.1 + 0.2]"), 1),
            (row("", "0011"), fenced("print(11)"), 0),
        ],
    )
