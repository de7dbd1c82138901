import codecs
import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.harness.tasks.sources import read_tasks

ROWS = [
    {"name": "a", "question": 'Say "é", then;\nstop.', "asserts": ["assert f(1, 2)"], "files": {"x.txt": "1"}},
    {"name": "007", "question": "Second.", "asserts": ["assert g()"], "files": {"y.txt": "2"}},
    {"name": "c", "question": "Third.", "asserts": ["assert h()"], "files": None},
]
COLUMNS = {"task_id": "name", "instruction": "question"}


def as_csv(separator=",", **options):
    writer = csv.writer(text := io.StringIO(), delimiter=separator, **options)
    writer.writerow(ROWS[0])
    writer.writerows([v if v is None or isinstance(v, str) else json.dumps(v) for v in row.values()] for row in ROWS)
    return text.getvalue()


def as_parquet():
    pq.write_table(pa.Table.from_pylist(ROWS), data := io.BytesIO())
    return data.getvalue()


SAVED = {
    "t.jsonl": "\n".join(map(json.dumps, ROWS)).encode(),
    "t.csv": as_csv().encode(),
    "bom.CSV": codecs.BOM_UTF8 + as_csv(quoting=csv.QUOTE_ALL).encode(),
    "semicolons.csv": ("sep=;\n" + as_csv(";")).encode(),
    "gaps.csv": ("\n" + as_csv() + ",,,\n\n").encode(),
    "capitals.csv": as_csv().replace("question,asserts", "Question, ASSERTS").encode(),
    "t.tsv": as_csv("\t").encode("utf-16"),
    "t.csv.gz": gzip.compress(as_csv().encode()),
    "t.parquet": as_parquet(),
}


@pytest.fixture
def read(tmp_path):
    def read(name, data, columns=COLUMNS):
        (tmp_path / name).write_bytes(data)
        return read_tasks(TaskSettings(source=str(tmp_path / name), columns=columns))

    return read


@pytest.mark.parametrize("name", SAVED)
def test_every_form_of_table_gives_the_same_tasks(read, name):
    assert [(t.task_id, t.instruction, list(t.verifiers[0].tests), t.files) for t in read(name, SAVED[name])] == [
        (row["name"], row["question"], row["asserts"], row["files"] or {}) for row in ROWS
    ]


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("t.csv", as_csv() + 'd,"open', r"t\.csv:6: not valid CSV"),
        ("t.csv", as_csv() + "d,a,b,c,e", r"t\.csv:6: 5 cells, under a header of 4"),
        ("t.csv", as_csv() + 'd,Fourth.,"[""assert f()"', r"t\.csv:6: asserts: expected a list or an object"),
        ("t.csv", as_csv() + "d,,[]", r"t\.csv:6: a task needs an `instruction`"),
        ("t.csv", "name,question,name\n", r"t\.csv:1: two columns are named 'name'"),
        ("t.csv", "name,text\na,b", r"tasks\.columns\.instruction: .* has no column 'question', but name, text"),
        ("t.parquet", as_csv(), r"t\.parquet: not a readable Parquet file"),
    ],
)
def test_a_broken_table_is_named_with_its_place(read, name, data, said):
    with pytest.raises(RolltapError, match=said):
        read(name, data.encode())
