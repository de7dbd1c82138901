"""A field is used or refused, and no evaluation task is trained on."""

import json
from importlib import import_module

import pytest
from pydantic import BaseModel

from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.harness.tasks.inline import InlineTasks
from rolltap.harness.tasks.load import all_tasks, load_tasks
from rolltap.harness.tasks.readers import formats
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.harness.tasks.sources import read_tasks

ROW = {"instruction": "Double 1.", "expected_answer": 2}
ROWS = [{"instruction": f"Double {n}.", "expected_answer": 2 * n} for n in range(10)]
TESTS = {"test_f.py": "from f import f\ndef test_f(): assert f()"}
HUMANEVAL = {"task_id": "h", "prompt": "def f(): ...", "entry_point": "f", "test": "def check(f): assert f()"}
REWARD = {"reward": "builtins:id"}


def task_of(row, **settings):
    [task] = all_tasks(validated(TaskSettings, settings, "c.toml"), [row]).values()
    return task


@pytest.mark.parametrize("row", [{"Tests": TESTS}, {"TEST_COMMAND": "true"}, {"Test Command": "true"}])
def test_a_field_counts_however_it_is_spelled(row):
    assert len(task_of(ROW | row).verifiers) == 2


def test_published_rows_and_mapped_columns_ignore_letter_case():
    assert task_of({key.upper(): value for key, value in HUMANEVAL.items()}).task_id == "h"
    task = task_of({"Question": "Q", "ANSWER": 2}, columns={"Instruction": "question", "expected_answer": "Answer"})
    assert (task.instruction, len(task.verifiers)) == ("Q", 1)


@pytest.mark.parametrize(
    ("row", "settings", "said"),
    [
        (ROW | {"test_comand": "false"}, {}, "test_comand: .*Did you mean test_command"),
        (ROW | {"test_comand": "false"}, REWARD, "Did you mean test_command"),
        (ROW | {"test": TESTS}, {}, "Did you mean tests"),
        (ROW | {"hidden_tests": TESTS}, {}, "Did you mean tests"),
        (ROW | {"assert": "assert f()"}, {}, "Did you mean asserts"),
        (ROW | {"file": {"a": ""}}, {}, "Did you mean files"),
        (ROW | {"spilt": "heldout"}, REWARD, "Did you mean split"),
        (ROW | {"tests": TESTS, "Tests": {}}, {}, "'tests' and 'Tests'"),
        (ROW | {"header": "import Mathlib"}, {}, "header: it has no effect without theorem"),
        (ROW | {"function": "f"}, {}, "function: it has no effect without spec"),
        (ROW | {"rubric": "Be brief."}, {}, "rubric: it has no effect without tasks.judge"),
        (ROW | {"test_list": ["assert f()"]}, {}, "test_list: it has no effect"),
        (ROW | {"setup": "import math"}, {}, "setup: this is Python"),
        ({"instruction": "Q", "test_command": "true", "match": "math"}, {}, "match: it has no effect"),
        (HUMANEVAL | {"asserts": ["assert f()"]}, {}, "asserts: it has no effect"),
        (HUMANEVAL | {"setup": "true"}, REWARD, "setup: it has no effect"),
        (ROW, {"columns": {"expected": "instruction"}}, "columns: 'expected' is not a field.*expected_answer"),
        (ROW, {"sets": [{"name": "a", "source": "shell", "columns": {"x": "y"}}]}, "'x' is not a field"),
    ],
)
def test_a_near_miss_or_a_field_with_no_effect_is_refused(row, settings, said):
    with pytest.raises(RolltapError, match=said):
        task_of(row, **settings)


def test_ordinary_columns_pass():
    names = "text texts answer source topic level batch math idx uid _id solutions solution_id images file title code"
    assert task_of(ROW | dict.fromkeys(names.split(), "x")).task_id == "1"
    assert task_of({"header": "Q", "test": 2}, columns={"instruction": "header", "expected_answer": "test"})


def test_a_reward_function_may_have_columns_of_its_own():
    names = "test expected expected_answers test_cases header function match rubric entry_point splits spec_"
    row = {"instruction": "Q"} | dict.fromkeys(names.split(), "x")
    assert task_of(row, **REWARD).data == row


def test_own_columns_are_never_read_as_fields():
    row = ROW | {"Image": "cat.png", "test": "x", "ID": "a", "split": "train_prefs"}
    task = task_of(row, own_columns=["image", "test", "id", "split"])
    assert (task.data, task.environment, task.task_id) == (row, None, "1")


@pytest.mark.parametrize("row", [ROW | {"Image": "x"}, {"fail_to_pass": ["a::b"]}])
def test_an_inline_task_cannot_reach_the_host_under_another_spelling(row):
    with pytest.raises(RolltapError, match="an image or files of this machine"):
        InlineTasks(TaskSettings()).read(row)


def test_every_field_that_adds_to_a_task_is_listed_in_own_fields():
    assert set(formats.ADDITIONS) - set(formats.OWN_FIELDS) == set()


def test_every_field_that_a_reader_takes_can_be_mapped():
    for reader in {*(form.read for form in formats.FORMATS.values()), *formats.ADDITIONS.values()}:
        module = import_module(reader.__module__)
        for model in vars(module).values():
            if isinstance(model, type) and issubclass(model, BaseModel) and model.__module__ == module.__name__:
                columns = dict.fromkeys(model.model_fields, "x")
                assert TaskSettings(columns=columns).columns == columns


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("heldout", ["test", "TEST ", "Held-out", "holdout", "eval"]),
        ("validation", ["val", "Dev", "valid"]),
        ("train", ["Training"]),
    ],
)
def test_a_split_has_its_usual_names(split, names):
    assert {task_of(ROW | {"Split": name}).split for name in names} == {split}


HELD = ROWS[0] | {"Split": "heldout"}


@pytest.mark.parametrize("form", ["file", "list", "generator", "sets"])
@pytest.mark.parametrize(
    "repeat",
    [
        {},
        {"split": "train"},
        {"split": "val"},
        {"id": "b", "note": "x", "split": "train"},
        {"instruction": "Double 0. "},
    ],
)
def test_a_held_out_row_is_in_no_other_split(tmp_path, form, repeat):
    rows = [HELD, ROWS[0] | repeat, *ROWS[1:]]
    for name, part in ("all", rows), ("held", rows[:1]), ("rest", rows[1:]):
        (tmp_path / name).write_text(json.dumps(part))
    if form == "file":
        splits = load_tasks(TaskSettings(source=str(tmp_path / "all")))
    elif form == "sets":
        sets = [{"name": name, "source": str(tmp_path / name)} for name in ("held", "rest")]
        splits = load_tasks(TaskSettings(sets=sets))
    else:
        splits = load_tasks(TaskSettings(), rows if form == "list" else iter(rows))
    assert splits["train"]
    assert {split for split, tasks in splits.items() for task in tasks if "0" in task.instruction} == {"heldout"}


@pytest.mark.parametrize("column", ["SPLIT", "part"])
def test_a_functions_held_out_row_is_not_trained_under_another_id(column):
    rows = [{"id": n, "question": f"Q{n % 8}"} for n in range(9)]
    rows[8][column] = "test"
    splits = load_tasks(TaskSettings(columns={"split": column}), rows, for_function=True)
    assert [task.data["id"] for task in splits["train"]] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("fields", [{"domain": "airline"}, {"instruction": "Play."}])
def test_rows_that_only_their_ids_tell_apart_keep_their_splits(fields):
    rows = [fields | {"id": n, "split": "test" if n < 2 else "train"} for n in range(6)]
    assert len(load_tasks(TaskSettings(), rows, for_function=True)["train"]) == 4


@pytest.mark.parametrize(
    ("name", "columns", "count"),
    [
        ("gsm8k-test.jsonl.gz", {"instruction": "question", "expected_answer": "answer"}, 1319),
        ("svamp.json", {"instruction": "Body", "expected_answer": "Answer"}, 1000),
        ("banking77-test.csv", {"instruction": "text", "expected_answer": "category"}, 3080),
    ],
)
def test_public_sets_load(public_data, name, columns, count):
    tasks = read_tasks(TaskSettings(source=str(public_data / name), columns=columns))
    assert len(tasks) == count


@pytest.mark.parametrize("copy", ["What is 2+2?", "what is 2+2?"])
def test_an_oversampled_file_does_not_train_on_its_held_out_question(copy):
    questions = [("test", "What is 2+2?"), *[("train", copy), ("train", "What is 3+3?")] * 3]
    rows = [{"id": n, "split": split, "instruction": q, "expected_answer": 4} for n, (split, q) in enumerate(questions)]
    assert {task.instruction for task in load_tasks(TaskSettings(), rows)["train"]} == {"What is 3+3?"}


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"data_split": "test"}, "tasks.columns.split"),
        ({"input": "3 and 4"}, "never see it"),
        ({"expected_answer": "($1,200.00)"}, "minus sign"),
        ({"asserts": "['assert f(1)' 'assert f(2)']"}, "expected a list"),
    ],
)
def test_what_would_be_misread_is_refused(row, said):
    with pytest.raises(RolltapError, match=said):
        task_of(ROW | row)


@pytest.mark.parametrize(("given", "expected", "match"), [(True, "true", "text"), ("5 apples", "5 apples", "math")])
def test_ordinary_expected_answers_are_read(given, expected, match):
    [verifier] = task_of(ROW | {"expected_answer": given}).verifiers
    assert (verifier.expected, verifier.match) == (expected, match)


def test_a_list_as_pandas_writes_it_is_read():
    lists = ["['assert f(1) == 2']", ["assert f(1) == 2"]]
    as_text, as_list = (task_of({"instruction": "Write f.", "asserts": asserts}).verifiers for asserts in lists)
    assert as_text == as_list
