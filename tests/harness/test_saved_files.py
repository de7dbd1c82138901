"""Task files, samples and configs, as people, Windows and spreadsheets save them."""

import json

import pytest

from rolltap.core.errors import RolltapError
from rolltap.core.settings import Settings, validated
from rolltap.core.user_files import read_text
from rolltap.harness.offline import verify
from rolltap.harness.offline.settings import scoring_settings
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.harness.tasks.sources import read_tasks

HEADER = "instruction,expected_answer\n"


@pytest.fixture
def save(tmp_path):
    def save(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
        return tmp_path / name

    return save


@pytest.fixture
def read(save):
    def read(name, text, encoding="utf-8", **settings):
        tasks = read_tasks(TaskSettings(source=str(save(name, text, encoding)), **settings))
        return [(task.instruction, task.data.get("expected_answer")) for task in tasks]

    return read


def column(separator, cells):
    """Write a table with these expected answers, quoted where a spreadsheet would quote them."""
    quoted = [f'"{cell}"' if separator in cell else cell for cell in cells]
    return f"instruction{separator}expected_answer\n" + "".join(f"Q{separator}{cell}\n" for cell in quoted)


# A statistical guess takes each of these for another encoding, when the file is this short.
WESTERN = ["Año", "It\u2019s £5 \u2013 or €6?", "½ of 6 at 5°C", "São Paulo é à beira", "Ærø", "5 µm", "“É”…"]
OTHER = ["√2 ≤ π", "€5 µm", "Ã©", "Томо", "的寇", "👩\u200d🔧"]


@pytest.mark.parametrize("text", WESTERN)
def test_excels_own_encoding_is_read_and_named(read, text, capsys):
    assert read("t.csv", f"{HEADER}{text},é\r\n", "cp1252") == [(text, "é")]
    assert "t.csv:2: this is not UTF-8, so it is read as Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_never_taken_for_another_encoding(save, encoding, capsys):
    for text in (*WESTERN, *OTHER, ""):
        assert read_text(save("t.csv", text, encoding)) == text
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "data",
    [
        "Сколько?,4".encode("cp1251"),
        "二加二等于几,4".encode("gbk"),
        "二足す二は,4".encode("cp932"),
        "Say café,".encode() + "café".encode("cp1252"),
        "Tür,4".encode("cp850"),
    ],
)
def test_another_encoding_or_a_mix_is_refused(read, data):
    with pytest.raises(RolltapError, match=r"t\.csv.*Save the file as UTF-8"):
        read("t.csv", HEADER.encode() + data)


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (";", ["2,5", "1.5E+06", "12%", "Paris, France"], ["2.5", "1.5E+06", "12%", "Paris, France"]),
        (";", ["-0,125", "1,5E+06", "12,5 %", "1.234,50 €"], ["-0.125", "1.5E+06", "12.5 %", "1234.50 €"]),
        (";", ["2,5", "1,500", "1.500", "1\u00a0234,5"], ["2.5", "1.500", "1500", "1234.5"]),
        (";", ["2.5", "3.142", "1,500"], ["2.5", "3.142", "1,500"]),
        (",", ["1,500", "3.142", "1,234.5"], ["1,500", "3.142", "1,234.5"]),
        (",", ["2,5", "1.234,5"], ["2.5", "1234.5"]),
    ],
)
def test_a_decimal_comma_is_read_where_the_file_makes_it_plain(read, separator, cells, expected):
    assert [answer for _, answer in read("t.csv", column(separator, cells))] == expected


@pytest.mark.parametrize(
    ("separator", "cells", "said"),
    [
        (";", ["7", "#DIV/0!"], "a spreadsheet's error"),
        (",", ["7", "#N/A"], "a spreadsheet's error"),
        (";", ["7", "#WERT!"], "a spreadsheet's error"),
        (";", ["7", "1,500"], "can be read in two ways"),
        (";", ["7", "1.500"], "can be read in two ways"),
        (";", ["1,2,3", "2,5"], "can be read in two ways"),
        (",", ["7", "2,5"], "can be read in two ways"),
        ("\t", ["7", "2,5"], "can be read in two ways"),
        (",", ["7", "1.23457E+11"], "rounded"),
        (",", ["7", "2-Jan"], "a date"),
    ],
)
def test_a_doubtful_cell_is_refused_by_its_place(read, separator, cells, said):
    with pytest.raises(RolltapError, match=rf"t\.csv:3: expected_answer: .*{said}"):
        read("t.csv", column(separator, cells))


def test_an_exact_match_keeps_a_cells_text(read):
    assert read("t.csv", "instruction;expected_answer;match\nQ;2,5;exact\n") == [("Q", "2,5")]
    assert read("t.csv", 'instruction,expected_answer,match\nQ,"2,5",math\n') == [("Q", "2,5")]


def test_a_mapped_column_is_read_like_the_field(read):
    columns = {"instruction": "Frage", "expected_answer": "antwort"}
    assert read("t.csv", "frage;Antwort\nQ;2,5\n", columns=columns) == [("Q", "2.5")]


def test_an_error_in_another_column_matters_only_if_a_function_gets_it(read):
    text = "instruction,expected_answer,team\nQ,7,#REF!\n"
    assert read("t.csv", text) == [("Q", "7")]
    with pytest.raises(RolltapError, match=r"t\.csv:2: team: '#REF!'"):
        read("t.csv", text, reward="builtins:id")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            '"Hola" means what?\thello\nQuote it.\t"hello"\n',
            [('"Hola" means what?', "hello"), ("Quote it.", '"hello"')],
        ),
        ('"Open\t1\nIt is 5"\t2\n', [('"Open', "1"), ('It is 5"', "2")]),
        ('"""Hola"" means what?"\thello\n', [('"Hola" means what?', "hello")]),
        ('"Add:\n1, ""2"""\t3\n', [('Add:\n1, "2"', "3")]),
    ],
)
def test_a_tsv_is_read_with_or_without_quoting(read, rows, expected):
    assert read("t.tsv", "instruction\texpected_answer\n" + rows) == expected


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("t.csv", "Instruction, Expected Answer\nQ, 7\n", "utf-8"),
        ("t.csv", ",instruction,expected_answer\n0,Q,7\n", "utf-8"),
        ("t.csv", 'instruction;expected_answer;"a, b, c, d"\nQ;7;\n', "utf-8"),
        ("t.csv", '"sep=;"\ninstruction;expected_answer;split\nQ;7; \n', "utf-8-sig"),
        ("t.csv", f"{HEADER}Q,7\n\ufeff{HEADER}", "utf-8-sig"),
        ("t.csv", f"My tasks,\n,\n{HEADER}Q,7\n", "utf-8"),
        ("t.txt", "instruction\texpected_answer\r\nQ\t7\r\n", "utf-16"),
        ("t.jsonl", '{"Instruction": "Q", "expectedAnswer": "7", "split": NaN, "match": ""}', "utf-8"),
    ],
)
def test_an_ordinary_file_is_read(read, name, text, encoding):
    assert read(name, text, encoding) == [("Q", "7")]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("t.csv", "instruction,expected_answer,\nQ,2,5\n", r"t\.csv:2: column 3 holds '5', and has no name"),
        ("t.jsonl", '{"instruction": "Q", "split": "test", "split": "train"}', r"t\.jsonl:1: .*'split' .*twice"),
        ("t.jsonl", '```json\n{"instruction": "Q"}\n```', r"t\.jsonl:1: not valid JSON: .*```json"),
        ("t.xlsx", "PK", r"t\.xlsx: .*Save the sheet as CSV"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(read, name, text, said):
    with pytest.raises(RolltapError, match=said):
        read(name, text)


@pytest.fixture
def samples(save):
    def samples(name, text):
        tasks = 'id,instruction,expected_answer,match\na,Halve 5.,2.5,\nb,List them.,"2,5",exact\n'
        settings = scoring_settings(None, (), {"tasks.source": str(save("t.csv", tasks))})
        return [(task.task_id, sample.completion) for sample, task in verify.read_samples(save(name, text), settings)]

    return samples


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("s.csv", "task_id,completion\na,\nb, x\n", [("a", ""), ("b", " x")]),
        ("s.csv", "Task ID;Completion\na;2,5\nb;2,5\n", [("a", "2.5"), ("b", "2,5")]),
        ("s.tsv", 'task_id\tcompletion\na\t"2.5" it is\n', [("a", '"2.5" it is')]),
        ("s.jsonl", '{"Task_ID": "a ", "Completion": 2.5}', [("a", "2.5")]),
    ],
)
def test_samples_are_read_as_they_were_written(samples, name, text, expected):
    assert samples(name, text) == expected


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("s.csv", "task_id,reply\na,2.5\n", r"s\.csv:2: completion: Field required"),
        ("s.csv", "task_id,completion\na,#NAME?\n", r"s\.csv:2: completion: '#NAME\?' is a spreadsheet's error"),
        ("s.jsonl", json.dumps({"task_id": "a", "completion": None}), r"s\.jsonl:1: completion"),
    ],
)
def test_a_sample_that_was_lost_is_not_scored_as_empty(samples, name, text, said):
    with pytest.raises(RolltapError, match=said):
        samples(name, text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig", "utf-16"])
def test_a_config_from_windows_is_read(save, encoding):
    path = save("c.toml", '[tasks.judge]\r\nmodel = "m"\r\nrubric = "Is the café polite?"\r\n', encoding)
    assert scoring_settings(str(path), (), {}).tasks.judge.rubric == "Is the café polite?"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[Tasks]\nsource = "t.csv"', "Tasks: unknown key. Did you mean tasks"),
        ('[task]\nsource = "t.csv"', "task: unknown key. Did you mean tasks"),
        ('[tasks]\nSOURCE = "t.csv"', "Did you mean source"),
        ('[tasks.judge]\nmodel = "m"\nrubrik = "x"', "Did you mean rubric"),
        ('[tasks]\nsource = "C:\\Users\\t.csv"', "single quotes"),
        ('[tasks]\nsource = "data\\tasks.csv"', "with / between"),
        ('[tasks.judge]\nmodel = "m"\nrubric = "Is it in \\boxed{}?"', "tasks.judge.rubric: .*single quotes"),
        ("[tasks]\nsource = “t.csv”", "source = “t.csv”"),
        ("[tasks]\ntrain\u00a0= 3", r"train\\xa0= 3"),
    ],
)
def test_a_mistyped_config_is_refused_with_the_cause(save, text, said):
    with pytest.raises(RolltapError, match=said):
        scoring_settings(str(save("c.toml", text)), (), {})


def test_a_typo_under_a_named_table_gets_a_suggestion():
    class Route(Settings):
        url: str = ""

    class Whole(Settings):
        routes: dict[str, Route] | None = None

    with pytest.raises(RolltapError, match=r"routes\.judge\.urll: unknown key\. Did you mean url"):
        validated(Whole, {"routes": {"judge": {"urll": ""}}}, "c.toml")
