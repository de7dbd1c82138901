"""Tasks that come from Python, and rows for the user's own function."""

import datetime
import itertools
import json

import numpy as np
import pytest

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks import iterables
from rolltap.harness.tasks.load import all_tasks, load_tasks
from rolltap.harness.tasks.settings import TaskSettings

ROWS = [{"instruction": f"Double {n}.", "expected_answer": 2 * n} for n in range(20)]


def instructions(splits):
    return {split: [task.instruction for task in tasks] for split, tasks in splits.items()}


def sizes(splits):
    return [len(tasks) for tasks in splits.values()]


def test_every_kind_of_iterable_gives_the_tasks_of_the_file(tmp_path):
    datasets, pandas = pytest.importorskip("datasets"), pytest.importorskip("pandas")
    path = tmp_path / "tasks.json"
    path.write_text(json.dumps(ROWS))
    expected = instructions(load_tasks(TaskSettings(source=str(path))))
    for rows in ROWS, iter(ROWS), datasets.Dataset.from_list(ROWS), pandas.DataFrame(ROWS):
        splits = load_tasks(TaskSettings(), rows)
        assert instructions(splits) == expected
        assert sizes(splits) == [14, 2, 4]


def test_an_empty_cell_of_a_data_frame_is_no_value():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame([ROWS[0] | {"split": "heldout"}, ROWS[1]])
    assert instructions(load_tasks(TaskSettings(), frame))["train"] == ["Double 1."]


def test_a_dataset_dict_keeps_its_test_split_held_out():
    datasets = pytest.importorskip("datasets")
    parts = {"train": datasets.Dataset.from_list(ROWS[:17]), "test": datasets.Dataset.from_list(ROWS[17:])}
    splits = load_tasks(TaskSettings(), datasets.DatasetDict(parts))
    assert sizes(splits) == [16, 1, 3]
    assert [task.data for task in splits["heldout"]] == ROWS[17:]
    assert splits["heldout"][1].place == "tasks['test'][1]"


@pytest.mark.parametrize("validation", [0, 5, None])
def test_an_endless_iterable_is_read_until_the_caps_are_full(validation):
    settings = TaskSettings(train=30, validation=validation, heldout=10)
    splits = load_tasks(settings, ({"seed": n} for n in itertools.count()), for_function=True)
    assert (len(splits["train"]), len(splits["heldout"])) == (30, 10)
    assert validation is None or len(splits["validation"]) == validation


def test_a_generator_is_read_as_far_as_its_held_out_rows():
    rows = ({"seed": n, "split": "train" if n < 500 else "heldout"} for n in range(600))
    splits = load_tasks(TaskSettings(train=2, validation=0, heldout=1), rows, for_function=True)
    assert [task.data["seed"] for task in splits["heldout"]] == [500]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*ROWS[:17], {"question": "?"}], r"tasks\[17\]: a task needs an `instruction`"),
        ([ROWS[0], "Double 1."], r"tasks\[1\]: a row is a dict of columns, but this is str"),
        ("tasks.jsonl", "named in tasks.source"),
        (ROWS[0], "'instruction' is not the name of a split"),
        (7, "expected an iterable of rows, found int"),
        ([], "tasks: there are no tasks in it"),
        (itertools.cycle(ROWS), "no end after 100 rows. Set tasks.train"),
    ],
)
def test_bad_rows_are_refused_by_place(rows, message, monkeypatch):
    monkeypatch.setattr(iterables, "MAX_STREAMED_ROWS", 100)
    with pytest.raises(RolltapError, match=message):
        load_tasks(TaskSettings(), rows)


def test_a_function_gets_its_row_whatever_the_columns_are_called():
    row = {"solution": (1, 2), "image": "cat.png", "tests": 3, "entry_point": "a b", "setup": "x", "id": np.int64(7)}
    [task] = all_tasks(TaskSettings(), [row], for_function=True).values()
    assert task.data == row
    assert (task.task_id, task.verifiers, task.environment, task.reference) == ("7", (), None, None)


def test_the_text_of_a_row_is_stable():
    class Board:
        def __init__(self):
            self.size = 3

    row = {"when": datetime.date(2020, 1, 2), "x": np.arange(2), "tags": {"b", "a"}, "board": Board(), "split": "train"}
    [task] = all_tasks(TaskSettings(), [row], for_function=True).values()
    assert (
        task.instruction == '{"board": {"Board": {"size": 3}}, "tags": ["a", "b"], "when": "2020-01-02", "x": [0, 1]}'
    )


def test_a_row_with_no_instruction_can_have_an_expected_answer():
    settings = TaskSettings(columns={"expected_answer": "answer"})
    [task] = all_tasks(settings, [{"question": "1+1?", "answer": np.int64(2)}], for_function=True).values()
    assert [verifier.expected for verifier in task.verifiers] == ["2"]
