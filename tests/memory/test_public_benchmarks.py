"""`rolltap memory bench` on files in the forms of LoCoMo and LongMemEval. Their texts here are our own."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from rolltap import RolltapError
from rolltap.cli import app
from rolltap.memory.bench.cases import read_cases
from rolltap.memory.bench.evidence import f1

SESSIONS = {
    "speaker_a": "Ines",
    "speaker_b": "Kofi",
    "session_10_date_time": "1:05 pm on 3 June, 2024",
    "session_10": [{"speaker": "Kofi", "dia_id": "D10:1", "text": "My bees swarmed.", "blip_caption": "a hive"}],
    "session_2_date_time": "9:30 am on 17 May, 2024",
    "session_2": [{"speaker": "Ines", "dia_id": "D2:1", "text": "I took up the cello in 2019."}],
    "session_11_date_time": "8:00 pm on 9 June, 2024",
}
QA = [
    {"question": "When did Ines take up the cello?", "answer": 2019, "evidence": ["D2:1; D10:1"], "category": 2},
    {"question": "When did Kofi take it up?", "adversarial_answer": "2019", "evidence": ["D2:1"], "category": 5},
    {"question": "What is lost?", "answer": "this", "evidence": ["D"], "category": 4},
]
LONGMEMEVAL = {
    "question_id": "q1",
    "question_type": "knowledge-update",
    "question": "Which bike do I ride?",
    "answer": "a Brompton",
    "haystack_dates": ["2023/05/20 (Sat) 02:21", "2023/04/10 (Mon) 17:50"],
    "haystack_sessions": [
        [{"role": "user", "content": "I ride a Brompton now.", "has_answer": True}],
        [{"role": "user", "content": "I ride a Raleigh."}, {"role": "assistant", "content": "A fine bike."}],
    ],
}


def saved(tmp_path, data, name="cases.json"):
    (tmp_path / name).write_text(json.dumps(data, indent=2))
    return tmp_path / name


@pytest.mark.parametrize("data", [SESSIONS | {"qa": QA}, [{"sample_id": "a", "conversation": SESSIONS, "qa": QA}]])
def test_both_of_locomos_layouts_read_alike(tmp_path, data):
    [conversation] = read_cases([saved(tmp_path, data)]).conversations
    assert [(said.at.isoformat(), said.text) for said in conversation.messages] == [
        ("2024-05-17T09:30:00+00:00", "Ines: I took up the cello in 2019."),
        ("2024-06-03T13:05:00+00:00", "Kofi: My bees swarmed. [photo: a hive]"),
    ]
    [question] = conversation.questions
    assert (question.answer, list(question.evidence), conversation.left_out) == ("2019", conversation.messages, 2)


def test_longmemevals_sessions_are_put_in_order_and_abstentions_are_counted(tmp_path):
    path = saved(tmp_path, [LONGMEMEVAL, LONGMEMEVAL | {"question_id": "q1_abs"}])
    asked, abstention = read_cases([path]).conversations
    assert [said.role for said in asked.messages] == ["user", "assistant", "user"]
    assert asked.questions[0].evidence == (asked.messages[-1],)
    assert (abstention.questions, abstention.left_out) == ([], 1)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (SESSIONS | {"qa": QA, "session_2_date_time": "May"}, "time data 'May'"),
        (SESSIONS | {"qa": [{"category": 1}]}, "question"),
        (LONGMEMEVAL | {"haystack_dates": []}, "one date for each"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, data, cause):
    with pytest.raises(RolltapError, match=f"cases.json:1: .*{cause}"):
        read_cases([saved(tmp_path, data)])


def test_f1_counts_shared_words():
    assert [f1(reply, "a red Brompton") for reply in ("The red brompton.", "Red one", "")] == [1, 0.5, 0]


async def test_the_bench_counts_evidence_in_each_block_and_asks_only_as_many_as_told(memory_file, rig, tmp_path):
    files = saved(tmp_path, SESSIONS | {"qa": QA}), saved(tmp_path, [LONGMEMEVAL], "other.json")
    line = ["memory", "bench", f"--url={rig.url}/v1", f"--out={tmp_path}/out", *(f"--cases={file}" for file in files)]

    async def tables(answers):
        await asyncio.to_thread(CliRunner().invoke, app, [*line, f"--answers={answers}"], catch_exceptions=False)
        return json.loads((tmp_path / "out").read_text())["tables"]

    evidence = (await tables(answers=0))["Evidence in the block"]
    assert not rig.engine.seen
    assert [evidence[way]["temporal"]["value"] for way in ("BM25", "plain top-k")] == [0.5, 1]
    assert evidence["rolltap"]["knowledge-update"]["value"] == 1
    assert (await tables(answers=1))["The answers' F1"]["rolltap"]["all"]["n"] == 1
