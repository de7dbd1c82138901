"""Expected answers, from task rows, against the real math-verify in a real sandbox."""

import asyncio
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltap.core.errors import RolltapError
from rolltap.harness.offline.task_check import check_task
from rolltap.harness.scoring import each
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.harness.tasks.sources import read_tasks
from rolltap.traces.rewards import reward_of
from rolltap.verifiers.answers import math_pool
from rolltap.verifiers.answers.extract import formulas
from rolltap.verifiers.answers.notation import as_latex
from rolltap.verifiers.answers.verifier import ExpectedAnswer
from rolltap.verifiers.base import Attempt, Submission, VerifierContext
from rolltap.verifiers.reasoning import without_reasoning

RIGHT = ["72", "72.0", "**72**", "So 48 + 24 = 72 clips in all.", "She sold 72 clips.", "Half is 24.\n#### 72", "$72"]
RIGHT += ["The answer is $72.", "#### Step 2\nAnswer: 72 clips", "It is\n\\[\n\\frac{144}{2}\n\\]", "48 + 24 = 72"]
RIGHT += ["\\boxed{24}\nAdd them up.\n\\boxed{72}\nThe answer is in the box.", "\\boxed{72 \\text{ clips}}", "x = 72"]
WRONG = ["", "720", "-72", "7.2", "71\n72", "71 72", "70 2", "71, 72", "It is 71 or 72.", "72 is wrong.\nSo 73."]
WRONG += ["\ud800", "\\boxed{71}\n\n\\boxed{72}", "\\boxed{72 \\pm 1}", "\\boxed{x}", "\\boxed{[0, 100]}"]
WRONG += ["Answer: 71\nAnswer: 72", "$71$ or $72$", "\\boxed{71 \\text{ or } 72}", "\\boxed{" * 50_000, "9" * 10**6]
RIGHT_AND_WRONG = {
    72: (RIGHT, WRONG),
    "1,200": (["1200", "It costs $1,200.", "\\boxed{1{,}200}", "\\boxed{1.2 \\times 10^3}"], ["1.2", "200"]),
    1e-7: (["0.0000001"], ["0"]),
    "\\frac{1}{2}": (["0.5", "1/2", "The chance is 1/2.", "So \\(\\dfrac{2}{4}\\).", "\\boxed{50\\%}"], ["2", ""]),
    "So $\\boxed{2\\sqrt{3}}$.": (["\\sqrt{12}", "The answer is $2\\sqrt3$."], ["3\\sqrt{2}", "2"]),
    "\\boxed{1, 2}": (["\\boxed{2} and \\boxed{1}", "\\boxed{\\{1,2\\}}"], ["1", "\\boxed{1, 2, 3}"]),
    "New York": ([" New  York\n", "Hm.\nThe answer is **New York**."], ["new york", "York New", "Rome or New York"]),
    "007": (["007"], ["7"]),
}


@pytest.fixture
def tasks(tmp_path):
    def tasks(*rows, **settings):
        (path := tmp_path / "tasks.jsonl").write_text(
            "".join(json.dumps({"instruction": "?"} | r) + "\n" for r in rows)
        )
        return read_tasks(TaskSettings(source=str(path), **settings))

    return tasks


async def value(scorer, task, answer):
    result = await scorer.score_submission(task, Submission(answer=answer))
    assert not result.findings
    assert len(result.scores[0].evidence.encode()) < 2000
    return reward_of(result.scores)


async def test_honest_forms_pass_and_wrong_answers_and_lists_fail(tasks, scorer):
    loaded = tasks(*({"expected_answer": expected} for expected in RIGHT_AND_WRONG))
    mistaken = []
    for task, (right, wrong) in zip(loaded, RIGHT_AND_WRONG.values(), strict=True):
        for answer in *right, *wrong:
            if await value(scorer, task, answer) != (answer in right):
                mistaken.append((task.verifiers[0].expected, answer[:60]))
    assert not mistaken
    assert len(math_pool._idle) == 1  # one import of sympy served them all


async def test_each_has_a_reference_and_no_cheat_passes(tasks, scorer):
    rows = [{"expected_answer": expected} for expected in (72, "\\boxed{1, 2}", "New York")]
    for task in tasks(*rows, {"expected_answer": "$1/3$", "match": "math"}):
        report = await check_task(scorer, task, [cheat for cheat in task.verifiers[0].cheats() if not cheat.slow], 1)
        assert (report.faults, report.unproven, report.cheats >= 9) == ([], None, True)


async def test_gsm8k_rows_load_by_a_column_mapping_and_need_no_worker(tasks, scorer):
    row = {"question": "How many?", "answer": "Twice 600 is <<2*600=1200>>1200.\n#### 1,200"}
    [task] = tasks(row, columns={"instruction": "question", "expected_answer": "answer"})
    assert [await value(scorer, task, answer) for answer in (row["answer"], "It is 1200.", "600", "")] == [1, 1, 0, 0]
    assert not math_pool._idle


async def test_an_answer_that_runs_away_fails_and_an_unreadable_task_is_unscored(tasks, scorer, tmp_path):
    task, broken = tasks(
        {"expected_answer": "\\sqrt{2}"}, {"expected_answer": "\\frac{1}{", "match": "math"}, seconds=0.5
    )
    code = f"\\boxed{{__import__('pathlib').Path('{tmp_path}/ran').touch()}}"
    for answer in "9^{9^{9^{9}}}", "(" * 400 + "1" + ")" * 400, code:
        assert await value(scorer, task, answer) == 0
    assert not (tmp_path / "ran").exists()
    assert await each(lambda t: value(scorer, t, "2^{1/2}"), [task, broken]) == [1, None]
    assert await value(scorer, broken, "") is None


async def test_an_idle_worker_ends(tasks, scorer, monkeypatch):
    monkeypatch.setattr(math_pool, "IDLE_SECONDS", 0.2)
    before = asyncio.all_tasks()
    assert await value(scorer, tasks({"expected_answer": 2})[0], "\\sqrt{4}") == 1
    await asyncio.wait_for(asyncio.wait(asyncio.all_tasks() - before), 30)
    assert not math_pool._idle


@pytest.mark.parametrize("bad", [" ", {"a": 1}, [1], float("nan"), "\\boxed{}", "\ud800"])
def test_a_bad_expected_answer_is_named_with_its_line(tasks, bad):
    with pytest.raises(RolltapError, match=re.escape("tasks.jsonl:2: expected_answer: ")):
        tasks({"expected_answer": 1}, {"expected_answer": bad})


PIECES = [*"019.,-$=\\{}()^e\n *%/½²°\u0667", "\\boxed{", "####", "answer is", "\\[", "\\]", "000", "\\text{", "\\frac"]
PIECES += [" million", " one ", " third", " m\u0131ll\u0131on", " or ", "not ", " cm", "<think>", "</think>"]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_reply_can_be_read(reply):
    for formula in formulas(without_reasoning(reply)):
        as_latex(formula.text)


@pytest.mark.parametrize(
    ("reply", "value"),
    [("\\boxed{\\text{Paris}}", 1), ('Answer: "Paris".', 1), ('Answer: "Paris" or "Rome"', 0)],
)
async def test_quotes_and_text_commands_are_no_part_of_an_exact_answer(reply, value, sandbox, tmp_path):
    verdict = await ExpectedAnswer("Paris", "exact").verify(
        Attempt("t", "", {}, reply, tmp_path), VerifierContext(sandbox)
    )
    assert verdict.score.value == value
