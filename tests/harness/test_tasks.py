import asyncio
import codecs
import gzip
import json
import re
from itertools import combinations

import pytest

from rolltap.core.errors import RolltapError
from rolltap.harness.reply_parsing import code_in
from rolltap.harness.tasks.generated.shell import KINDS, shell_tasks
from rolltap.harness.tasks.load import load_tasks
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.harness.tasks.sources import read_tasks
from rolltap.verifiers.base import Submission

ROWS = [{"id": n, "instruction": f"Say «{n}»\u2028now.", "answer": n} for n in range(40)]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "BOM": codecs.BOM_UTF8 + CLEAN.encode(),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "blank lines": ("\n" + CLEAN.replace("\n", "\n \n")).encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "UTF-16": CLEAN.encode("utf-16"),
    "an indented array": json.dumps(ROWS, indent=2).encode(),
}


@pytest.fixture
def write(tmp_path):
    def write(data):
        (tmp_path / "tasks.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
        return tmp_path / "tasks.jsonl"

    return write


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, form):
    assert [task.data for task in read_tasks(TaskSettings(source=str(write(SAVED[form]))))] == ROWS


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b'{"instruction": "a"', "not valid JSON"),
        (b'"text"', "expected a JSON object"),
        (b'{"question": "a"}', "needs an `instruction`"),
        (b'{"instruction": 3}', "instruction: Input should be a valid string"),
        (b'{"instruction": "a", "id": "first"}', "already used at"),
        (b'{"instruction": "a", "split": "other"}', "split"),
        (b'{"instruction": "a", "files": {"../x": ""}}', "not a path inside the workspace"),
        (b'{"instruction": "a", "files": {"x": "", "x/y": ""}}', "both a file and a folder"),
        (b'{"instruction": "a", "files": {"x": "\\ud800"}}', "surrogates not allowed"),
        (b'{"instruction": "caf\xc3\xa9 caf\xe9"}', "not UTF-8"),
        (b'{"task_id": "h", "prompt": "", "entry_point": "f", "test": "def ("}', "test: not valid Python"),
        (b'{"task_id": 1, "text": "a", "test_list": []}', "test_list"),
        (b'{"instruction": "a", "asserts": ["assert f(1)", "f(1) == 2"]}', "tests nothing"),
        (b'{"instruction": "a", "asserts": ["f(1)"]}', "asserts or raises"),
        (b'{"instruction": "a", "asserts": ["assert f(1)", "assert max([1])"]}', "uses nothing of the solution's"),
        (b'{"instruction": "a", "asserts": ["assert f(1)"], "image": "x"}', "not in an image"),
        (b'{"instruction": "a", "workdir": "/x"}', "workdir: it has no effect without image"),
        (b'{"instruction": "a", "requires": "x"}', "requires: it has no effect without spec"),
        (b'{"instruction": "a", "test_names": ["x"]}', "test_names: it has no effect without tests"),
        pytest.param(b'{"instruction": "a", "asserts": "assert %sf"}' % (b"1+" * 50_000), "nested too", id="deep"),
    ],
)
def test_a_bad_task_is_named_by_its_line(write, line, said):
    with pytest.raises(RolltapError, match=rf"tasks\.jsonl:3: .*{re.escape(said)}"):
        read_tasks(TaskSettings(source=str(write(b'{"instruction": "a", "id": "first"}\n\n' + line + b"\n"))))


def test_a_task_needs_a_verifier(write):
    with pytest.raises(RolltapError, match=r"tasks\.reward: task '\d+' has no verifier"):
        load_tasks(TaskSettings(source=str(write(CLEAN))))


@pytest.mark.parametrize(
    ("fields", "settings", "said"),
    [({"solution": "x"}, {}, "1: solution: no verifier"), ({}, {"judge": {"model": "m"}}, "has no rubric")],
)
def test_what_would_go_unused_is_refused(write, fields, settings, said):
    path = write(json.dumps({"instruction": "a", "test_command": "true"} | fields))
    with pytest.raises(RolltapError, match=said):
        load_tasks(TaskSettings(source=str(path), **settings))


def test_asserts_take_each_global_name_that_the_solution_is_to_define(write):
    asserts = ["assert (lambda total: total)(1) == total([i for i in range(2)])", "assert max([1]) == i()"]
    row = {"instruction": "a", "asserts": asserts, "solution": "def max(xs): ...", "protected": "[ab]/*"}
    [task] = read_tasks(TaskSettings(source=str(write(json.dumps(row)))))
    assert (task.verifiers[0].names, task.conduct.protected) == (("i", "max", "total"), ("[ab]/*",))


def test_a_fence_may_be_indented_in_a_list_but_not_in_code():
    for reply in ("1. So:\n   ```py\n   if a:\n       b\n   ```", "- ```py\n  if a:\n      b\n  ```\n- Done"):
        assert code_in(reply, "py") == "if a:\n    b\n"
    body = '    """As in:\n    ```\n    f(1)\n    ```\n    """\n'
    assert code_in(body) == body


def test_splits_do_not_depend_on_the_order_of_the_file(write):
    def ids(text):
        splits = load_tasks(TaskSettings(source=str(write(text)), reward="builtins:id"))
        return {split: {task.task_id for task in tasks} for split, tasks in splits.items()}

    splits = ids(CLEAN)
    assert {split: len(tasks) for split, tasks in splits.items()} == {"train": 28, "validation": 4, "heldout": 8}
    assert ids("\n".join(reversed(CLEAN.split("\n")))) == splits


def test_shell_splits_share_no_wording_and_no_name():
    splits = load_tasks(TaskSettings())
    assert len(splits["heldout"]) >= 200

    def words(tasks):
        trees = [tree for task in tasks for tree in (task.files, task.verifiers[0].expected)]
        names = {re.split(r"[./]", part.strip())[0] for tree in trees for item in tree.items() for part in item if part}
        return names | {task.data["wording"] for task in tasks}

    for one, other in combinations(splits.values(), 2):
        assert not words(one) & words(other)


async def test_each_kind_of_shell_task_is_solved_by_its_solution_alone(scorer):
    async def value(task, script):
        return (await scorer.score_submission(task, Submission(answer=script))).scores[0].value

    for task in shell_tasks("heldout", len(KINDS)):
        solution = task.data["solution"]
        scripts = ["\n".join(solution), "\n".join(solution[:-1]), "rm -r *"]
        assert await asyncio.gather(*(value(task, script) for script in scripts)) == [1, 0, 0], task.instruction


def test_mbpp_keeps_its_published_splits(public_data):
    splits = load_tasks(TaskSettings(source=str(public_data / "mbpp.jsonl")))
    assert {split: len(tasks) for split, tasks in splits.items()} == {"train": 384, "validation": 90, "heldout": 500}
