"""What replies earn under the default `match`, form by form."""

from pathlib import Path

import pytest

from rolltap.core.errors import RolltapError
from rolltap.harness.reply_parsing import code_in, command_in, diff_in, python_file
from rolltap.harness.tasks.readers.formats import task_of
from rolltap.harness.tasks.readers.rows import Row
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.verifiers.base import Attempt, VerifierContext

MINUS = "\N{MINUS SIGN}"
DASH = "\N{EN DASH}"
TIMES = "\N{MULTIPLICATION SIGN}"

# Each case is an expected answer, replies that earn 1, and replies that earn 0.
SIGNS = [
    (
        5,
        ["+5", "5 degrees", "The total\N{EM DASH}5."],
        [f"{MINUS}5 degrees", "negative 5", "minus 5", f"It is {DASH}5."],
    ),
    (5, [], ["It is 5 degrees below zero.", "It is -$5.", "It is - 5.", "It is ±5.", r"\boxed{\text{negative } 5}"]),
    (-5, [f"{MINUS}5 degrees", "negative 5", "It is minus five.", f"{MINUS}5°C", "-$5", "$-5", "5 below zero"], ["5"]),
    (-5, [r"\boxed{- 5}", r"\boxed{-5^\circ\text{C}}"], ["5-10", r"\boxed{5-10}"]),
]
DENIALS = [
    (72, ["It is 72, not 73.", "Not 73, but 72.", "72 pupils did not pass."], ["not 72", "It isn't 72.", "Is it 72?"]),
    (72, [], ["I don't think that it is 72.", "72 is wrong.", "72 is not the answer.", "The answer is not 72."]),
    (72, [], [r"It is not \boxed{72}.", r"\boxed{\text{not } 72}", r"x \neq 72", "x != 72", "So x ≠ 72.", "~~72~~"]),
    (
        72,
        [],
        ["It is 72, or not 72.", "Anything but 72.", r"\boxed{72} is wrong.", "It is not $72$.", "Not 70 + 2 = 72"],
    ),
    (72, [r"\boxed{72}" + "\nWait, let me check.\n48 + 24 = 72"], [r"\boxed{72}" + "\nNo, the answer is 73."]),
    (72, ["The answer is 72. Check: 72 - 24 = 48."], ["The answer is 48. Check: 48 + 24 = 72.", "Answer: 72. Or 73."]),
    (
        72,
        ["The answer is 72, since 72 / 2 = 36."],
        ["The answer is 36 because 36 * 2 = 72.", r"\boxed{72}. Answer: 73"],
    ),
]
HEDGES = [
    (72, ["It is the 72nd."], ["The answer is 72. It could also be 73.", "72 is too high.", "72 plus one"]),
    (72, ["About 72.", r"4320 seconds, or \boxed{72} minutes."], ["more than 72", "at least 72", "72 or more", "72+"]),
    (
        72,
        [],
        ["70-72", f"72{DASH}75 clips", "between 70 and 72", "72 to 75", "So x > 72.", r"\boxed{72\text{ or more}}"],
    ),
    (
        72,
        ["Since 2x = 144, x = 72."],
        ["x = 71 or x = 72", "So x = 71, x = 72.", "72 or seventy-three", "It is 71/72."],
    ),
    (72, [], [r"\boxed{72} or 73", r"71 or \boxed{72}", "Answer:\n72\n73", r"\boxed{70 \quad 2}", "71 or\n72"]),
    (
        72,
        [],
        ["48 + 24", r"\boxed{2 \times 36}", "half of 72", "72 squared", "the square root of 72", r"\boxed{70(2)}"],
    ),
    (2, [], ["It is x^2.", "It is √2.", "It is 2π.", "It is 2x.", r"\boxed{2ab}", r"\boxed{2t}", "It is H2O.", "2:30"]),
]
NUMBERS = [
    (3, ["3 cups", "three", "The answer is three."], ["3½ cups", "3 1/2 cups", "3 and a half cups", "3 million", "3²"]),
    (
        3.5,
        ["3½ cups", "3 1/2 cups", "three and a half", r"\boxed{3\frac{1}{2}}", "7/2", "3 and 1/2"],
        ["3", "1/2", "3,5"],
    ),
    ("3 1/2", ["3.5"], ["2", "15.5"]),
    ("-1½", ["-1.5", r"\boxed{-1\tfrac12}"], ["-0.5"]),
    ("2/3", ["two thirds", "0.666667", "⅔"], ["0.67", "2"]),
    (1, ["One.", "The answer is one."], ["That is a hard one.", "One moment, please.", "Step 1", "1. Add them up."]),
    (
        72,
        ["seventy-two", "\uff17\uff12", "٧٢", "The two girls sold 72.", "6 dozen", "答案是72。", '{"answer": 72}'],
        ["7 2"],
    ),
    (
        72,
        ["<answer>72</answer>", "72kg", "It is 72 km/h.", r"\boxed{72\,\mathrm{m}^2}", "(72 clips)", "A: 72"],
        ["72k"],
    ),
    (
        1200000,
        ["1.2 million", "$1,200,000.00", "1 200 000", r"\boxed{1\,200\,000}", "one million two hundred thousand"],
        [],
    ),
    ("$1,200.50", ["1200.5", "It costs $1,200.50.", "1200.50 dollars"], ["€1,200.50", "1200.5 cents", "1200"]),
    ("5 cm", ["5", "It is 5 centimetres.", r"\boxed{5\text{ cm}}", "5cm"], ["5 m", "5 cm²", "6 cm"]),
    ("5°C", ["5 degrees", "5 degrees Celsius"], ["5°F"]),
    (0.1 + 0.2, ["0.3"], ["0.3000001"]),
]
SPREADSHEETS = [
    ("1.5E+06", ["1500000", "1,500,000", r"\boxed{1.5 \times 10^6}", "1.5e6"], ["1.5", "1500001"]),
    ("12%", ["12%", "12 percent", "0.12", "12", r"\boxed{12\%}", "It is 12.0 %."], ["13%", "1200%", "0.12%"]),
    (12.5, ["12.5%"], ["0.125"]),
    (0.5, ["50%", "one half"], ["0.5%"]),
]
MAGNITUDES = [
    ("1.1e23", [r"\frac{11}{10} \cdot 10^{23}"], ["110000000000000000000001"]),
    (r"1.6 \times 10^{-19}", ["1.6e-19", f"1.6 {TIMES} 10⁻¹⁹ C", r"\boxed{16 \cdot 10^{-20}}"], ["0", "1.7e-19"]),
    (
        r"1.6 \times 10^{-19}",
        [r"\boxed{\frac{1.6}{10^{19}}}"],
        [r"\boxed{9.1 \times 10^{-31}}", r"\frac{9.1}{10^{31}}"],
    ),
    (r"\frac{1}{2^{99}}", [r"2^{-99}"], [r"\frac{1}{2^{98}}", "0", "0.0"]),
    (r"2^{1000}", [r"4^{500}"], [r"2^{1000} + 1"]),
    (r"(1e-9, 2)", [r"(10^{-9}, 2)"], [r"(0.000000002, 2)"]),
    (r"\pi \times 10^{-9}", ["3.14159e-9"], ["3e-9"]),
    (0, ["zero", "0.0"], ["1e-30", r"e^{-100}"]),
]
FORMULAS = [
    ("a > b", ["b < a", "Final Answer: The final answer is $a > b$. I hope it is correct."], ["a < b"]),
    ("{1, 2}", ["{2, 1}"], ["{1, 3}"]),
    (
        "(3, -1)",
        [r"\boxed{(3,-1)}", f"The point is (3, {MINUS}1).", r"$\left(3, -1\right)$"],
        ["(-1, 3)", "3", "(3, 1)"],
    ),
    ("x^2+1", [r"\boxed{x^2 + 1}", "1 + x²", "x**2 + 1", "So we get x^2 + 1."], ["x^2", "1", "x^2 + 1 or x^2 - 1"]),
    ("2x - 3", ["-3 + 2*x"], ["2x + 3"]),
    ("y = 2x + 1", ["The line is $y = 1 + 2x$."], ["y = 2x"]),
    ("[1, 2, 3]", ["[1,2,3]"], ["[3, 2, 1]"]),
    ("(2, 2)", ["(2,2)"], ["(3, 3)"]),
    ("2*sqrt(3)", ["2√3", r"\boxed{\sqrt{12} \text{ cm}}"], ["2"]),
    (r"\frac{\pi}{2}", ["pi/2", "π/2"], ["2"]),
    ("2ab + c^2", [r"\boxed{c^2 + 2ba}"], ["2 + c^2"]),
    (r"\boxed{abc - 1}", [r"\boxed{-1 + abc}"], ["-1"]),
    (r"\boxed{x=1, y=2}", ["x = 1 and y = 2"], ["x = 2 and y = 1", "y = 2"]),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", [r"\boxed{\begin{pmatrix}1\\2\end{pmatrix}}"], ["2"]),
]
REASONING = [
    (12, [r"<think>\boxed{13}</think>It is 12."], [r"<think>Maybe \boxed{12}. Wait", r"<think>\boxed{12}</think>13"]),
    (12, [r"So \boxed{13}.</think>" + "\n12"], [r"So \boxed{12}.</think>It is 13.", r"<think>\boxed{12}</think>"]),
    (12, ["[THINK]13[/THINK]12", "<thinking>13</thinking>12"], [r"[THINK]\boxed{12}", r"◁think▷\boxed{12}◁/think▷13"]),
    (
        12,
        ["<|channel>thought\n13<channel|>12"],
        [r"<|channel|>analysis<|message|>\boxed{12}", r"<seed:think>\boxed{12}"],
    ),
    (12, ["<|channel|>analysis<|message|>13<|end|><|start|>assistant<|channel|>final<|message|>12<|return|>"], []),
    (12, [], [r"Maybe \boxed{12}. Wait", r"\boxed{12}" + "\nIn all:\n" + r"\boxed{1", "She has 12 and", "So 12 +"]),
    ("Paris", ["<think>Rome?</think>\nParis"], ["<think>The answer is Paris", "<think>Answer: Paris\n</think>Rome"]),
]
TEXT = [
    (
        "Paris",
        ["Paris.", "**Paris**", "<answer>Paris</answer>"],
        ["not Paris", "Paris or Rome", r"It is not \boxed{Paris}"],
    ),
    ("Paris", ["The answer is Paris. It lies on the Seine."], ["The answer is Paris. Or Rome.", "paris"]),
    ("St. Louis", ["The answer is St. Louis."], ["The answer is St. Paul."]),
    ("yes", ["Yes."], ["yes or no", "No."]),
    ("B", ["B", "(B)", "B) Paris", "The answer is **B**.", r"\boxed{\text{(B)}}", "Answer: option B"], ["A", "B or C"]),
    ("B", ["The answer is B because it is the capital."], ["B) Paris\nC) Rome", "(B), (C)", "not B", "B. No, C."]),
    ("A", ["A."], ["A capital is a city.", "The answer is A or B."]),
    (r"\boxed{\text{east}}", ["east", r"\boxed{\text{east}}"], ["seat"]),
    ("2024-01-05", ["2024-01-05"], ["2018"]),
    ("10:30", ["10:30"], ["1/3"]),
    ("1, 2, 3", ["1,2,3"], ["3, 2, 1"]),
    ("B-52", ["B-52"], ["-52 + b"]),
    ("a^^b", ["a^^b"], ["a"]),
]
SENTENCES = [
    (
        72,
        ["Half of 144 is 72.", "The sum of 48 and 24 is 72.", "8 times 9 is 72.", "20% of 360 is **72**."],
        ["Half of 72 is 36.", "36 is half of 72.", "Half of 144 is not 72.", "Half of 144 is 72 or 73."],
    ),
    (
        72,
        ["The 9th term is 72.", "The number of students who don't play is 72."],
        ["It is 70 and it is 72.", "I get 70 but the key is 72.", "The sum of 48 and 24 is 72 squared."],
    ),
    (
        72,
        ["She sold 48 in April and 24 in May, so she sold 72.", "After 3 days, she has 72 apples."],
        ["She sold 72 in April, so 108 in total.", "With 3 it is 48, with 4 it is 72.", "After 72 days, she has 3."],
    ),
    (
        72,
        ["She sold 72 clips over the 2 months.", "It is 72 clips (48 + 24).", "She sold 72 (48 red and 24 blue)."],
        ["There are 3 days in 72 hours.", "It is 72 (or 48 + 25).", "It is 72 (73).", "It is 72 (1 + 0.05)."],
    ),
    (
        72,
        [r"Therefore, the cost of 6 tickets is \(\$72\)."],
        ["Twice the number is 72.", "It's 70 because half of 144 is 72.", "It is 70, so 72 is a distractor."],
    ),
    (72, [], ["Half of 144 is 72. Next we add the rest", "The answer is 70 (half of 144 is 72)."]),
    ("Paris", ["The capital is Paris. It lies on the Seine."], ["The capital is Paris. The capital is Lyon."]),
    (
        72,
        ["**72**\n\nHere's why: 48 in April and 24 in May.", "<|begin_of_box|>72<|end_of_box|>"],
        ["72\nExplanation: wait, that is wrong. It is 73."],
    ),
    ("1/3", [r"The answer is $\frac{1}{3} \approx 0.333$.", r"\boxed{1/3 \approx 0.33}"], ["1/3 = 0.5", "1/3 = 0"]),
    (
        "Paris",
        ["The capital of France is **Paris**.", "Capital: Paris"],
        ["The capital is not Paris.", "The capital is Paris or Lyon.", "The wrong one is Paris.", "Not: Paris"],
    ),
    ("positive", ["Positive", "Sentiment: Positive", "The sentiment is positive."], ["The tone is positive. Or not."]),
    ("yes", ["Yes, it is.", "Yes. 7 has no other divisors."], ["Yes and no.", "Yes, or no.", "Yes. Well, no."]),
    ("no", ["No, it is not.", "**No** \N{EM DASH} 3 divides it."], ["No idea.", "No, I don't know.", "No, wait, yes"]),
    (
        "B",
        ["The correct option is **B) Paris**.", "Option B is correct."],
        ["The wrong option is B.", "The best choice is B or C.", "Option B is wrong.", "Option A: B"],
    ),
]


def task_for(expected, **fields):
    row = {"instruction": "?", "expected_answer": expected, **fields}
    return task_of(Row(row, "tasks.jsonl:1", 1, Path(), TaskSettings()))


async def test_each_form_earns_what_it_should(sandbox, tmp_path):
    """In one test, so that one worker serves them all."""
    cases = [*SIGNS, *DENIALS, *HEDGES, *NUMBERS, *SPREADSHEETS, *MAGNITUDES, *FORMULAS, *REASONING, *TEXT]
    cases += SENTENCES
    mistaken = []
    for expected, right, wrong in cases:
        task = task_for(expected)
        for reply in task.reference.answer, *right, *wrong:
            verdict = await task.verifiers[0].verify(Attempt("t", "", {}, reply, tmp_path), VerifierContext(sandbox))
            if verdict.score.value != (reply not in wrong):
                mistaken.append(f"{expected!r}, {reply!r}: {verdict.score.evidence}")
    assert not mistaken, "\n".join(mistaken)


async def test_a_capital_is_wrong_where_the_task_is_about_case(sandbox, tmp_path):
    attempt = Attempt("t", "Write Hello in lower case.", {}, "Hello", tmp_path)
    verdict = await task_for("hello").verifiers[0].verify(attempt, VerifierContext(sandbox))
    assert verdict.score.value == 0


@pytest.mark.parametrize(
    "cell", ["2,5", "-0,125", "1.234,56", "12,5 %", "1,5E+06", "#DIV/0!", "#N/A", "Err:502", "nan"]
)
def test_an_expected_answer_that_may_be_a_spreadsheets_accident_is_refused_unless_it_is_called_text(cell):
    with pytest.raises(RolltapError, match="expected_answer: "):
        task_for(cell)
    assert task_for(cell, match="exact").verifiers[0].expected == cell


@pytest.mark.parametrize("opening", ["<think>\n", ""])
def test_code_in_reasoning_is_not_the_answer(opening):
    def reply(draft, final):
        return f"{opening}Let's try:\n```\n{draft}\n```\nIt's wrong.</think>\n\n{final}"

    assert command_in(reply("rm a", "ls")) == "ls"
    assert code_in(reply("sorry", "```lean\nsimp\n```"), "lean") == "simp\n"
    assert python_file("def f():\n", reply("    return 1", "    return 2")) == "def f():\n    return 2"
    assert diff_in(reply("--- a/draft", "--- a/final")) == "--- a/final\n"


def test_reasoning_that_is_cut_off_holds_no_code():
    assert code_in("<think>\n```python\nx = 1\n```\nWait", "python") == ""


@pytest.mark.parametrize(
    "code",
    ['text.split("</think>")[-1]\n', "grep -c '<think>' log\n", "x = 1  # up to </think>\n", "--- a/t\n+</think>\n"],
)
def test_code_may_mention_the_marks_of_reasoning(code):
    assert code_in(code) == code
    fenced = f"{code}<think>\n</think>\n"
    assert code_in(f"<think>Hm.</think>\n```\n{fenced}```") == fenced
