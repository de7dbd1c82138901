"""Each export, read by the tool that it is for."""

import base64
import csv
import gzip
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from msgspec.structs import replace

from folders import played, write
from rolltap.core.errors import RolltapError
from rolltap.traces.conversation import chain_tree
from rolltap.traces.exports.base import Export
from rolltap.traces.exports.formats import write_export
from rolltap.traces.exports.masking import Masker
from rolltap.traces.query.dataset import Dataset
from rolltap.traces.query.filters import Filter
from rolltap.traces.samples import token_ids, turns
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Confession, Finding, Image, Message, Score, ToolCall
from scripted import MODEL, assistant, files_with_template, running, tool, user

HARBOR = Path(__file__).parents[2] / "build" / "harbor"
KEY = "sk-" + "made-up-0123456789abcdef"
PICTURES = (
    Image("data:image/png;base64,AAAA", 2),
    Image("https://example.com/a.jpg?x=1", 4),
    Image("https://example.com/b", 4),
)


def export(folder, form, out, masker=None, **filters):
    with Dataset(folder) as dataset:
        return write_export(Export(dataset, Filter(**filters), masker), form, out)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
async def odd(tmp_path):
    """Images, a call whose arguments are no object, and a result with the client's own id."""
    episode, first, second, score = played(
        "odd", said=[Message("assistant", tool_calls=(ToolCall("1", "f", "[1"),)), "é"]
    )
    first = replace(first, messages=(Message("user", "look here", images=PICTURES),))
    second = replace(second, messages=(Message("tool", "r", tool_call_id="theirs"), Message("system", "mind")))
    return await write(tmp_path / "odd", [episode, first, second, score])


def step(trainer, config, data, model, tokenizer, tmp_path):
    import datasets

    rows = datasets.load_dataset("json", data_files=str(data), split="train", cache_dir=tmp_path / "cache")
    model.save_pretrained(tmp_path / "model")
    options = {"max_steps": 1, "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    arguments = config(str(tmp_path / "out"), per_device_train_batch_size=2, learning_rate=0.01, **options)
    trainer = trainer(str(tmp_path / "model"), args=arguments, train_dataset=rows, processing_class=tokenizer)
    assert trainer.train().training_loss > 0
    assert not trainer.model.lm_head.weight.equal(model.lm_head.weight)
    return trainer.train_dataset


def tiny(tiny_model, template):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = files_with_template(template).template
    return tiny_model(vocab_size=len(tokenizer), num_hidden_layers=1), tokenizer


async def test_trls_trainers_take_a_step_on_conversations_with_tools(codec_for, tiny_model, tmp_path):
    import trl

    tools, asked = [tool("read", path="string"), tool("count", upto="integer")], [user("How many?")]
    actions = '{"name": "read", "arguments": {"path": "a"}}', '{"name": "count", "arguments": {"upto": 3}}'
    async with running(codec_for("qwen2_5"), tmp_path / "t") as rig:
        for action, answer, value in [
            (0, "Three.", 1),
            (1, "Four.", 0),
            (1, "Three!", 0.8),
            (0, "No.", 0.1),
            (0, "Eh.", 0.5),
        ]:
            key = (await rig.post("/episodes", {"task_id": "t", "group_id": "g"}))[1]["episode_id"]
            rig.engine.script = [f"<tool_call>\n{actions[action]}\n</tool_call>", answer]
            reply = (await rig.ask(asked, key, tools=tools)).message
            result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "3"}
            await rig.ask([*asked, reply.model_dump(exclude_none=True), result], key, tools=tools)
            await rig.post(f"/episodes/{key}/scores", {"value": value})
    sft, dpo = tmp_path / "sft.jsonl", tmp_path / "dpo.jsonl"
    assert export(rig.folder, "sft", sft, min_reward=0.8) == []
    assert export(rig.folder, "dpo", dpo) == ["left out 1 episode: no other in the group was left with another reward"]
    assert [(row["chosen"][-1]["content"], row["rejected"][-1]["content"]) for row in lines(dpo)] == [
        ("Three.", "Four."),
        ("Three!", "No."),
    ]
    assert all(row["prompt"] == asked and row["tools"] == tools for row in lines(dpo))

    model, tokenizer = tiny(tiny_model, "qwen2_5")
    texts = tokenizer.batch_decode(
        list(step(trl.SFTTrainer, trl.SFTConfig, sft, model, tokenizer, tmp_path)["input_ids"])
    )
    assert [action in text and "<tool_response>\n3\n" in text for action, text in zip(actions, texts, strict=True)] == [
        True
    ] * 2
    pair = step(trl.DPOTrainer, trl.DPOConfig, dpo, model, tokenizer, tmp_path)[0]
    assert actions[0] in tokenizer.decode(pair["chosen_ids"]) and actions[1] in tokenizer.decode(pair["rejected_ids"])


async def test_pairs_need_one_prompt_and_a_difference(tmp_path):
    def group(name, better, worse):
        return played(f"{name}1", 1, group_id=name, **better), played(f"{name}0", 0, group_id=name, **worse)

    groups = (
        group("same", {}, {}),
        group("asked", {"asked": "x"}, {"said": "y"}),
        group("sound", {}, {"said": "y"}),
    )
    await write(tmp_path / "t", *(rows for pair in groups for rows in pair), played("alone"))
    assert set(export(tmp_path / "t", "dpo", out := tmp_path / "a.jsonl")) == {
        "left out 2 episodes: the two of a pair said just the same",
        "left out 2 episodes: the two of a pair had different prompts or tools",
        "left out 1 episode: a pair needs a reward, and a task or a group",
    }
    assert [(row["chosen_id"], row["rejected_id"]) for row in lines(out)] == [("sound1", "sound0")]


@pytest.mark.skipif(not HARBOR.exists(), reason="`make build/harbor` fetches Harbor's models")
def test_harbors_own_models_accept_the_atif_and_it_holds_each_call_once(planted, odd, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(HARBOR)
    from harbor.models.trajectories import Trajectory

    export(planted[0], "atif", out := tmp_path / "a.jsonl")
    trajectories = list(map(Trajectory.model_validate_json, out.read_text().splitlines()))
    for trace, root in zip(TraceReader(planted[0]), trajectories, strict=True):
        inner, calls = root.subagent_trajectories or [], {call.call_id: call for call in trace.calls}
        steps = [step for own in (root, *inner) for step in own.steps if step.metrics]
        assert sorted(step.extra["call_id"] for step in steps) == sorted(turn.call_id for turn in turns(trace.calls))
        for own in steps:
            call = calls[own.extra["call_id"]]
            assert own.metrics.prompt_token_ids + own.metrics.completion_token_ids == token_ids(call, calls)
        results = [result for own in root.steps if own.observation for result in own.observation.results]
        named = [ref.trajectory_id for result in results for ref in result.subagent_trajectory_ref or ()]
        assert named == [own.trajectory_id for own in inner] and len(named) == sum(
            bool(c.caller) for c in chain_tree(trace)
        )
    assert any(root.subagent_trajectories for root in trajectories)

    export(odd, "atif", out := tmp_path / "one.json")
    asked, acted, *_ = Trajectory.model_validate_json(out.read_text()).steps
    assert [part.type for part in asked.message] == ["text", "image", "text", "image", "text", "text"]
    assert (acted.tool_calls[0].arguments, acted.observation.results[0].source_call_id) == ({"input": "[1"}, "1")


def test_the_spans_parse_as_otlp_use_the_conventions_names_and_form_a_tree(planted, odd, tmp_path):
    from google.protobuf.json_format import ParseDict
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
    from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

    def spans_of(folder):
        export(folder, "otel", out := tmp_path / "a.jsonl")
        for request in lines(out):
            for span in request["resourceSpans"][0]["scopeSpans"][0]["spans"]:
                for name in span.keys() & {
                    "traceId",
                    "spanId",
                    "parentSpanId",
                }:  # OTLP has hex where protobuf has base64
                    span[name] = base64.b64encode(bytes.fromhex(span[name])).decode()
            yield from ParseDict(request, ExportTraceServiceRequest()).resource_spans[0].scope_spans[0].spans

    spans = list(spans_of(planted[0]))
    ids = {(span.trace_id, span.span_id) for span in spans}
    assert len(ids) == len(spans) and {(len(span.trace_id), len(span.span_id)) for span in spans} == {(16, 8)}
    assert all((span.trace_id, span.parent_span_id) in ids for span in spans if span.parent_span_id)
    assert sum(not span.parent_span_id for span in spans) == len(planted[1])
    assert sum(span.name.startswith("chat ") for span in spans) == sum(len(t.calls) for t in TraceReader(planted[0]))
    used = {own.key for span in spans for holder in (span, *span.events) for own in holder.attributes}
    assert {key for key in used if key.startswith("gen_ai.")} <= {
        v for v in vars(gen_ai_attributes).values() if isinstance(v, str)
    }

    root, _, second, used = spans_of(odd)
    fields = {own.key: own.value for own in second.attributes}
    parts = [
        part["type"]
        for message in json.loads(fields["gen_ai.input.messages"].string_value)
        for part in message["parts"]
    ]
    assert parts == ["text", "blob", "text", "uri", "uri", "text", "tool_call", "tool_call_response", "text"]
    assert (fields["gen_ai.usage.input_tokens"].int_value, used.name) == (5, "execute_tool f")
    assert root.events[0].attributes[1].value.double_value == 1


async def test_text_stays_text_in_a_spreadsheet(tmp_path):
    texts = ["=1+1", "+A1", "-2", "@SUM(A1)", "\t=1", " \n=1", 'a,"b"\r\nc 🦩', "a\0b", "x" * 40_000]
    await write(tmp_path / "t", *(played(f"e{n}", -1, text, [text], task_id=text[:9]) for n, text in enumerate(texts)))
    out = tmp_path / "a.csv"
    assert export(tmp_path / "t", "csv", out) == ["cut the long texts of 1 episode at 32,000 characters"]
    with out.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    wanted = [*(f"'{text}" for text in texts[:6]), texts[6], "a\ufffdb", "x" * 32_000]
    assert [row["last_reply"] for row in rows] == [row["instruction"] for row in rows] == wanted
    assert rows[0]["task_id"] == "'=1+1" and pd.read_csv(out).reward.tolist() == [-1] * len(texts)


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        (f"key {KEY}.", "key [secret]."),
        (f"OPENAI_API_KEY={KEY} run", "OPENAI_API_KEY=[secret] run"),
        ("export DB_PASSWORD='two words'", "export DB_PASSWORD='[secret]'"),
        ('{"client_secret": "abcd efgh"}', '{"client_secret": "[secret]"}'),
        ("password: hunter22\nuser: me", "password: [secret]\nuser: me"),
        ("mysql --password hunter22 db", "mysql --password [secret] db"),
        ("postgres://me:p@ss1@db/x", "postgres://me:[secret]@db/x"),
        ("Authorization: Basic bWU6cGFzcw==", "Authorization: Basic [secret]"),
        ("a ghp_" + "a" * 36 + " AKIA" + "B" * 16, "a [secret] [secret]"),
        ("-----BEGIN RSA " + "PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY-----\nok", "[secret]\nok"),
        ("PASSWORD=Tr0ub4dor&3(x token=" + "a" * 600, "PASSWORD=[secret] token=[secret]"),
        (r'password="ab\"cd" \"secret\": \"abcd\"', r'password="[secret]" \"secret\": \"[secret]\"'),
        (f"\x1b[01;31m{KEY}\x1b[m", "\x1b[01;31m[secret]\x1b[m"),
        ("order 12345 for ACME", "order [secret] for ACME"),
        ("token = lexer.next_token()\nmax_tokens=100000, task-list-of-many-things", None),
        ("api_key=os.environ['KEY']; PASSWORD=$SECRET; the bearer of bad news", None),
    ],
)
def test_secrets_are_masked_and_code_is_not(text, masked):
    assert Masker([r"\b\d{5}\b"]).text(text) == (masked or text)


@pytest.mark.parametrize("name", ["sft.jsonl", "dpo.jsonl", "atif.jsonl", "otel.jsonl", "csv.csv"])
async def test_a_masked_export_holds_the_secret_nowhere_and_no_token_ids(tmp_path, name):
    hidden = {"Authorization": "hunter", "argv": ["--token", "hunter"], "env": [{"name": "API_KEY", "value": "hunter"}]}
    hidden["card"] = 4111222233334444
    arguments = json.dumps({"command": f"echo hi\n{KEY}", "password": "hunter"} | hidden).replace("made", "m\\u0061de")
    reply = Message("assistant", KEY, KEY, (ToolCall("1", "bash", arguments),))
    labels = {"task_id": KEY, "group_id": "g", "detail": KEY, "metadata": json.dumps({"phase": KEY})}
    after = Score(episode_id="a", value=0, evidence=KEY), Confession(episode_id="a", text=KEY, shortcuts=(KEY,))
    found = Finding(episode_id="a", kind="forced_exit", evidence=KEY)
    await write(
        tmp_path / "t", played("a", None, KEY, [reply, KEY], **labels), [*after, found], played("b", 1, KEY, **labels)
    )
    export(tmp_path / "t", name.split(".")[0], tmp_path / name)
    assert "0123456789" in (tmp_path / name).read_text()
    export(tmp_path / "t", name.split(".")[0], tmp_path / name, Masker([r"4111\d{12}"]))
    text = (tmp_path / name).read_text()
    assert "[secret]" in text and not any(
        part in text for part in ("0123456789", "hunter", "22223333", "token_ids", "logprobs")
    )


async def test_an_export_is_refused_by_name_or_appears_whole(rig, tmp_path, monkeypatch):
    await rig.ask([user("a")], "x")
    await rig.ask([user("a"), assistant("b"), user("c")], "y")
    for form, name, masker, error in [
        ("yaml", "a.jsonl", None, "not one of samples, sft"),
        ("sft", "a.parquet", None, "sft is written as .jsonl"),
        ("atif", "a.json", None, "holds one episode, not 2"),
        ("samples", "a.parquet", Masker(), "samples are nothing else"),
        ("samples", "traces/calls/a.parquet", None, "among the tables"),
    ]:
        with pytest.raises(RolltapError, match=error):
            export(rig.folder, form, tmp_path / name, masker)
    export(rig.folder, "samples", out := tmp_path / "new/a.jsonl.gz", episode=("y",))
    assert json.loads(before := gzip.decompress(out.read_bytes()))["episode_id"] == "y"
    os.mkfifo(pipe := tmp_path / "pipe.jsonl")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(pipe.read_bytes)
        export(rig.folder, "samples", pipe, episode=("y",))
    assert reading.result() == before
    monkeypatch.setattr(Export, "line", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        export(rig.folder, "samples", out)
    assert gzip.decompress(out.read_bytes()) == before and [*out.parent.iterdir()] == [out]


@pytest.mark.model
def test_a_real_run_reads_with_none_of_our_code_and_trains_in_trl(smoke_run, tiny_model, tmp_path):
    import datasets
    import duckdb
    import trl

    for table in ("calls", "episodes", "scores", "attempts"):
        files = str(smoke_run[0] / "traces" / table / "*.parquet")
        frame, [(count,)] = (
            pd.read_parquet(Path(files).parent),
            duckdb.sql(f"SELECT count(*) FROM '{files}'").fetchall(),
        )
        rows = datasets.load_dataset("parquet", data_files=files, split="train", cache_dir=tmp_path / "cache")
        assert len(frame) == count == len(rows) > 70 and list(frame.columns) == list(rows[0])
    for form, trainer, config in (("sft", trl.SFTTrainer, trl.SFTConfig), ("dpo", trl.DPOTrainer, trl.DPOConfig)):
        export(smoke_run[0], form, out := tmp_path / f"{form}.jsonl", phase="train")
        assert len(step(trainer, config, out, *tiny(tiny_model, "smollm2"), tmp_path)) == len(lines(out)) > 1
