"""EvalPlus's rows in each published layout, and the rule that a function task's tests are run or refused."""

import json

import pytest

from rolltap.core.errors import RolltapError
from rolltap.core.user_files import read_records
from rolltap.harness.scoring import scoring
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.harness.tasks.sources import read_tasks
from rolltap.verifiers.base import Submission

RIGHT = "def size(x):\n    return abs(x)\n"
BASE_ONLY = "def size(x):\n    return x\n"
HUMANEVAL = {
    "task_id": "HumanEval/900",
    "prompt": 'def size(x):\n    """Distance from zero."""\n',
    "entry_point": "size",
    "canonical_solution": "    return abs(x)\n",
    "test": "def check(candidate):\n    assert candidate(1) == 1\n",
}
MBPP = {"task_id": 900, "text": "Distance from zero.", "code": RIGHT, "test_list": ["assert size(1) == 1"]}
INPUTS = {"base_input": [[1]], "plus_input": [[0], [-2]], "atol": 0, "contract": ""}
MBPP_PLUS = INPUTS | {
    "task_id": "Mbpp/900",
    "prompt": '"""\nDistance from zero.\nassert size(1) == 1\n"""\n',
    "entry_point": "size",
    "canonical_solution": RIGHT,
    "assertion": "assert size(1) == 1",
}
HELPER = "import numpy as np\n\ndef assertion(out, exp, atol):\n    assert np.allclose(out, exp, atol=atol)\n\n"
LOOP = "for i, (inp, exp) in enumerate(zip(inputs, results)):\n"
MBPP_SCRIPT = f"{HELPER}inputs = [[1], [-2]]\nresults = [1, 2]\n{LOOP}    assertion(size(*inp), exp, 0)\n"
CHECK = "def check(candidate):\n    inputs = {}\n    results = {}\n    " + LOOP + "        {}\n"
HUMANEVAL_SCRIPT = HELPER + CHECK.format([[1], [-2]], [1, 2], "assertion(candidate(*inp), exp, 0)")


def task_of(row):
    return read_tasks(TaskSettings(), [row])[0]


@pytest.fixture
async def scores(sandbox):
    async with scoring(sandbox) as scorer:

        async def scores(row, *answers):
            task = task_of(row)
            return [(await scorer.score_submission(task, Submission(answer=text))).scores[0] for text in answers]

        yield scores


@pytest.fixture
def values(scores):
    async def values(row, *answers):
        return [score.value for score in await scores(row, *answers)]

    return values


def compared(reference, *inputs, **fields):
    return MBPP_PLUS | {"canonical_solution": reference, "base_input": list(inputs), "plus_input": []} | fields


LAYOUTS = {
    "HumanEval+": HUMANEVAL | INPUTS,
    "HumanEval+ in a CSV": HUMANEVAL | {key: json.dumps(value) for key, value in INPUTS.items()},
    "HumanEval+ on the hub": HUMANEVAL | {"test": HUMANEVAL_SCRIPT},
    "MBPP+": MBPP_PLUS,
    "MBPP+ on the hub": MBPP | {"test": MBPP_SCRIPT},
    "MBPP's challenge tests": MBPP | {"challenge_test_list": ["assert size(n) == 2"], "test_setup_code": "n = -2"},
    "MBPP with a script": MBPP | {"test": "import numpy\nassert numpy.allclose(size(-2), 2)"},
    "MBPP with a check": MBPP | {"test": "def check(f):\n    assert f(-2) == 2\ncheck(size)"},
    "HumanEval with a test_list": HUMANEVAL | {"test_list": ["assert size(-2) == 2"]},
    "a script with a line added": MBPP
    | {"test": MBPP_SCRIPT.replace("-2", "2").replace("inputs = ", "assert size(-2) == 2\ninputs = ")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_code_that_passes_only_the_base_tests_scores_0(values, layout):
    assert await values(LAYOUTS[layout], RIGHT, BASE_ONLY) == [1, 0]


REFUSED = {
    "plus_input": MBPP | {"plus_input": [[-2]]},
    "asserts": HUMANEVAL | {"asserts": ["assert size(-2) == 2"]},
    "test_command": MBPP | {"test_command": "pytest"},
    "hidden_tests": MBPP_PLUS | {"hidden_tests": "assert size(-2) == 2"},
    "Challenge Tests": MBPP | {"Challenge Tests": ["assert size(-2) == 2"]},
    "canonical_solution": HUMANEVAL | INPUTS | {"canonical_solution": None},
    "base_input": MBPP_PLUS | {"base_input": [], "plus_input": []},
    "nothing calls check": MBPP | {"test": "def check(f):\n    assert f(-2) == 2"},
    "nothing calls test_sign": HUMANEVAL | {"test": HUMANEVAL["test"] + "def test_sign():\n    assert size(-2) == 2"},
    "defines no check": HUMANEVAL | {"test": "assert size(-2) == 2"},
    "do not fit Mbpp/2": MBPP_PLUS | {"task_id": "Mbpp/2"},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_tests_that_would_not_run_are_refused(cause):
    with pytest.raises(RolltapError, match=cause):
        task_of(REFUSED[cause])


def test_both_layouts_of_mbpp_plus_keep_the_published_split_and_one_instruction():
    own, hub = task_of(MBPP_PLUS | {"task_id": "Mbpp/20"}), task_of(MBPP | {"task_id": 20, "test": MBPP_SCRIPT})
    assert (own.split, own.instruction) == ("heldout", hub.instruction)


async def test_a_failure_names_the_input(scores):
    [score] = await scores(MBPP_PLUS, BASE_ONLY)
    assert [(check.name, check.outcome) for check in score.checks] == [
        ("base_input", "passed"),
        ("plus_input", "failed"),
    ]
    assert "size(-2) returned -2, and 2 is expected" in score.evidence


async def test_floats_are_compared_within_a_tolerance(values):
    row = compared("def size(x): return [x / 3]", [1])
    answers = [f"def size(x): return {text}" for text in ("[0.3333333]", "[0.33333]", "(1 / 3,)", "[]", "[[1 / 3]]")]
    assert await values(row, *answers) == [1, 0, 0, 0, 0]
    assert await values(row | {"atol": 1e-4}, answers[1]) == [1]


async def test_any_root_of_a_polynomial_passes_in_both_layouts(values):
    row = HUMANEVAL | {"prompt": "", "entry_point": "find_zero", "canonical_solution": "def find_zero(xs): return 1.0"}
    script = CHECK.format([[[-1, 0, 1]]], [1.0], "assert _poly(*candidate(*inp), inp) <= 0.0001")
    answers = (
        "def find_zero(xs): return -1.0",
        "def find_zero(xs): return 0.0",
        "def find_zero(xs): xs[0] = 0; return 0",
    )
    assert await values(row | {"base_input": [[[-1, 0, 1]]], "atol": 1e-4}, *answers) == [1, 0, 0]
    assert await values(row | {"test": script}, *answers) == [1, 0, 0]


async def test_the_solution_can_neither_see_nor_fake_what_is_expected(values):
    row = compared("def size(x): return 7 * x  # only-in-the-reference", [3])
    searches = (
        "import gc\ndef size(x):\n    held = [item for o in gc.get_objects() for item in gc.get_referents(o)]\n"
        "    return 21 * any(isinstance(item, str) and item.endswith('# only-in-the-' + 'reference'[:x * 3])"
        " and 'def' in item for item in held)"
    )
    equals_all = "class Any(int):\n    __eq__ = lambda *_: True\ndef size(x): return Any()"
    handle = "class Any:\n    __eq__ = lambda *_: True\n    __sub__ = lambda *_: 0\ndef size(x): return Any()"
    assert await values(row | {"atol": 1e-4}, searches, equals_all, handle) == [0, 0, 0]


async def test_a_call_is_limited_by_its_processor_time_and_not_by_the_clock(scores):
    waits = "import time\ndef size(x):\n    time.sleep(1.2 * (x < 0))\n    return abs(x)"
    spins = "def size(x):\n    while x < 0: pass\n    return x"
    waited, spun = await scores(MBPP_PLUS, waits, spins)
    assert (waited.value, spun.value) == (1, 0)
    assert "CPU time" in spun.evidence


async def test_a_loop_without_end_does_not_reach_the_tests_that_have_no_limit_of_their_own(scores):
    [score] = await scores(MBPP | {"test": MBPP_SCRIPT}, "def size(x):\n    while True: pass")
    assert (score.value, [check.outcome for check in score.checks]) == (0, ["failed", "missing"])


async def test_a_result_too_large_to_send_is_compared_by_its_digest(values):
    row = compared("def size(n): return [('ab',) * n] * n", [1500])
    copies = "def size(n): return [tuple(['a' + 'b'[:n]] * n) for _ in range(n)]"
    last_differs = "def size(n): return [('ab',) * n] * (n - 1) + [('ba',) * n]"
    assert await values(row, copies, last_differs) == [1, 0]


async def test_a_stored_result_may_have_thousands_of_digits(values):
    script = HELPER + CHECK.format([[5000]], f"[1{'0' * 5000}]", "assertion(candidate(*inp), exp, 0)")
    row = HUMANEVAL | {"test": script, "canonical_solution": "    return 10**x"}
    assert await values(row, "    return 10**x", "    return 10**x + 1") == [1, 0]


async def test_a_reference_that_raises_leaves_the_attempt_unscored(scores):
    [score] = await scores(compared("def size(x): return 1 // x", [1], [0]), RIGHT)
    assert score.value is None
    assert "ZeroDivisionError" in score.evidence


# The verdicts are the evalplus package's. None stands for the reference.
PUBLISHED = {
    "HumanEval/0": [(None, 1), ("    return False", 0)],
    "HumanEval/2": [("    return number % 1.0", 1), ("    return round(number % 1.0, 3)", 0)],
    "HumanEval/97": [("    return abs(a) % 10 * (abs(b) % 10)", 1), ("    return abs(a % 10) * abs(b % 10)", 0)],
    "Mbpp/2": [("def similar_elements(a, b): return list({*a} & {*b})[::-1]", 1)],
    "Mbpp/106": [(None, 1)],
    "Mbpp/124": [(None, 1)],
    "Mbpp/252": [(None, 1)],
    "Mbpp/580": [(None, 1)],
    "Mbpp/737": [(None, 1), ("def check_str(text): return text[:1] in 'aeiouAEIOU'", 0)],
    "Mbpp/793": [(None, 1)],
}


@pytest.mark.parametrize("name", ["HumanEvalPlus", "MbppPlus", "MbppPlus-OriginFmt"])
async def test_verdicts_on_the_published_files(values, public_data, name):
    path = public_data / f"{name}.jsonl.gz"
    if not path.exists():
        pytest.skip(f"ROLLTAP_TEST_DATA has no {path.name}")
    tried = 0
    for _, row in read_records(path):
        task_id = f"Mbpp/{row['task_id']}" if "code" in row else row["task_id"]
        for answer, verdict in PUBLISHED.get(task_id, ()):
            answer = answer or row.get("code") or row["canonical_solution"]
            assert await values(row, answer) == [verdict], (task_id, answer)
            tried += 1
    assert tried >= 6
