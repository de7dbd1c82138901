"""Whatever a gateway acknowledges survives its kill, and comes back through every reader and export."""

import csv
import json
import random
import re
from typing import NamedTuple

import aiohttp
import duckdb
import pandas as pd

import rolltap
import scripted
from folders import EXPORTS, command, viewing_all
from processes import serving
from rolltap.gateway.http.limits import MAX_BODY_BYTES
from rolltap.traces.exports.csv_rows import CELL_CHARACTERS
from rolltap.traces.store.reader import TraceReader

SEED = 17
FILLINGS = (
    *("", " ", "\0", "\r\n\t", "\ud800", "a\udfff", "\\ud800", "🦩é\u202e", "\u2028\uffff\ufeff", "\x1b[2J\x7f"),
    *('=1+1,"a";\n', "'); DROP TABLE calls; -- %_\\", "<|im_end|>", "NaN"),
)
SIZES = (0, 10, 5_000, 200_000, 1_050_000)  # bytes of JSON. Arrow's parser stops at 1 MB
ODD_JSON = ("NaN", "-Infinity", "1e999", "1e308", str(2**63), str(-(2**70)), "9" * 5000, '"\\ud800"', '"\\u0000"')
ODD_JSON += tuple("[" * depth + "]" * depth for depth in (90, 3000))


class Pair(NamedTuple):
    """Two episodes of one prompt. The model answered in the first, and a script in the second."""

    sampled: str
    written: str
    prompt: str
    reply: str  # the script's
    evidence: str  # of the first one's score


def filled(filling, size):
    return filling * (size // max(1, len(json.dumps(filling)) - 2))


def as_stored(text):
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


class Client:
    def __init__(self, http, url):
        self.http, self.url = http, url

    async def post(self, path, body, odd=None):
        """`odd` is JSON to stand in the place of "ODD". Such a body may be refused as invalid, which gives None."""
        text = json.dumps(body) if odd is None else json.dumps(body).replace('"ODD"', odd)
        async with self.http.post(self.url + path, data=text, headers={"Content-Type": "application/json"}) as response:
            if odd and response.status == 400:
                return None
            assert response.status == 200, (path, odd and odd[:20], await response.text())
            return await response.json()

    async def open(self, odd=None, **fields):
        opened = await self.post("/episodes", fields, odd)
        return opened and opened["episode_id"]

    async def play_pair(self, number, prompt, reply, evidence):
        labels = {"task_id": prompt, "group_id": number, "metadata": {"phase": prompt, prompt: prompt}}
        sampled, written = await self.open(**labels), await self.open(origin="scripted", **labels)
        messages = [{"role": "user", "content": prompt}]
        await self.post(f"/e/{sampled}/v1/chat/completions", {"messages": messages})
        await self.post(f"/episodes/{sampled}/scores", {"value": 1, "evidence": evidence})
        await self.post(f"/episodes/{written}/scores", {"value": 0})
        await self.post(f"/episodes/{written}/script", {"messages": messages, "reply": reply})
        return Pair(sampled, written, *map(as_stored, (prompt, reply, evidence)))

    async def play_odd(self, odd):
        """Offer the value wherever JSON or a number goes. Returns the episode, and how many calls were acknowledged."""
        key = await self.open(odd, metadata={"step": "ODD", "length": "ODD", "phase": "ODD"}) or await self.open()
        action = {"id": "1", "type": "function", "function": {"name": "f", "arguments": f'{{"x": {odd[:200]}}}'}}
        history = [scripted.user("Go."), {"role": "assistant", "tool_calls": [action]}, scripted.user("On.")]
        tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "default": "ODD"}}}
        path = f"/e/{key}/v1/chat/completions"
        replies = [await self.post(path, {"messages": history})]
        for fields in ({"seed": "ODD"}, {"max_tokens": "ODD"}, {"temperature": "ODD"}, {"tools": [tool]}):
            replies.append(await self.post(path, {"messages": history[:1], **fields}, odd))
        await self.post(f"/episodes/{key}/scores", {"value": "ODD"}, odd)
        return key, sum(reply is not None for reply in replies)


async def record_and_kill(folder):
    """Returns the pairs, and each episode's count of acknowledged calls."""
    draw = random.Random(SEED)
    options = "--model", scripted.MODEL, "--engine-kind", f"{scripted.__file__}:open_engine", "--traces", folder
    with serving(*options, cwd=folder.parent) as (process, url):
        async with aiohttp.ClientSession() as http:
            client, pairs = Client(http, url), []
            calls = dict([await client.play_odd(odd) for odd in ODD_JSON])
            for number, filling in enumerate(draw.sample(FILLINGS, len(FILLINGS))):
                reply, evidence = (filled(filling, draw.choice(SIZES)) for _ in range(2))
                pairs.append(await client.play_pair(number, filling * 3, reply, evidence))
            largest = filled("word ", MAX_BODY_BYTES - 100) + "needle"
            pairs.append(await client.play_pair(len(pairs), "Say much.", largest, "Much."))
        process.kill()
    return pairs, calls | {key: 1 for pair in pairs for key in (pair.sampled, pair.written)}


def assert_texts(found, wanted):
    """Compare texts by episode, without printing megabytes if they differ."""
    assert [key for key, text in wanted.items() if found[key] != text] == []


def check_python(folder, pairs, calls):
    replies, evidence = {p.written: p.reply for p in pairs}, {p.sampled: p.evidence for p in pairs}
    traces = {trace.episode.episode_id: trace for trace in TraceReader(folder)}
    assert {key: len(trace.calls) for key, trace in traces.items()} == calls
    assert_texts({key: trace.calls[0].reply.content for key, trace in traces.items()}, replies)
    assert_texts({key: traces[key].scores[0].evidence for key in evidence}, evidence)
    with rolltap.Traces(folder) as opened:
        summary = opened.summary().to_pylist()
        assert {row["episode_id"]: row["calls"] for row in summary} == calls
        assert_texts({row["episode_id"]: row["task_id"] for row in summary}, {p.sampled: p.prompt for p in pairs})
        assert_texts(dict(opened.sql("SELECT episode_id, reply.content FROM calls").to_pandas().values), replies)
        assert_texts(dict(opened.table("scores", ["episode_id", "evidence"]).to_pandas().values), evidence)
        assert {sample.episode_id for sample in opened.samples()} == calls.keys() - replies.keys()
        for sought in ("NEEDLE", "%_\\", "\0"):
            holding = {pair.written for pair in pairs if sought.lower() in pair.prompt + pair.reply}
            found = set(opened.summary(search=sought, origin="scripted")["episode_id"].to_pylist())
            assert found == holding != set()
        assert not opened.problems


def check_commands(folder, pairs, calls):
    listed = command("ls", folder).stdout
    assert all(key in listed for key in calls) and "\x1b" not in listed
    assert json.loads(command("stats", folder, "--json").stdout)["episodes"] == len(calls)
    shown = json.loads(command("show", folder, pairs[-1].written, "--json").stdout)
    assert len(shown["calls"][0]["reply"]["content"]) == len(pairs[-1].reply)
    assert command("check", folder).stdout == f"{len(calls)} episodes, {sum(calls.values())} calls, 0 problems\n"


async def check_viewer(folder, pairs, calls):
    async with viewing_all(folder) as url, aiohttp.ClientSession(raise_for_status=True) as http:

        async def view(name, **query):
            return await (await http.get(f"{url}/api/{name}", params={"run": folder.name, **query})).json()

        listed = await view("episodes", fill="1")
        assert {row["episode_id"] for row in listed["rows"]} == calls.keys() and not listed["problems"]
        shown = {p.written: (await view("episode", id=p.written))["messages"][-1]["content"] for p in pairs}
    assert_texts(shown, {pair.written: pair.reply for pair in pairs})


def check_exports(folder, pairs, calls):
    def exported(form):
        out = folder.with_name(f"{form}.{EXPORTS[form]}")
        command("export", folder, "--format", form, "--out", out)
        if out.suffix == ".parquet":
            return pd.read_parquet(out).to_dict("records")
        with out.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file) if form == "csv" else map(json.loads, file))

    replies = {pair.written: pair.reply for pair in pairs}
    assert {row["episode_id"] for row in exported("samples")} == calls.keys() - replies.keys()
    assert_texts({row["episode_id"]: row["messages"][-1]["content"] for row in exported("sft")}, replies)
    assert_texts({row["rejected_id"]: row["rejected"][-1]["content"] for row in exported("dpo")}, replies)
    assert_texts({row["session_id"]: row["steps"][-1]["message"] for row in exported("atif")}, replies)

    cells = {row["episode_id"]: row["last_reply"].lstrip("'") for row in exported("csv")}
    cut = {key: text[:CELL_CHARACTERS].replace("\0", "\ufffd").lstrip("'") for key, text in replies.items()}
    assert_texts(cells, cut)

    spans = [span for line in exported("otel") for span in line["resourceSpans"][0]["scopeSpans"][0]["spans"]]
    said = {}
    for span in spans:
        fields = {own["key"]: own["value"].get("stringValue") for own in span["attributes"]}
        for message in json.loads(fields.get("gen_ai.output.messages", "[]")):
            said[fields["gen_ai.conversation.id"]] = "".join(part["content"] for part in message["parts"])
    assert_texts(said, replies)


async def test_rows_of_any_size_and_content_survive_a_kill_and_come_back_everywhere(tmp_path):
    folder = tmp_path / "recorded"
    pairs, calls = await record_and_kill(folder)
    check_python(folder, pairs, calls)
    check_commands(folder, pairs, calls)
    await check_viewer(folder, pairs, calls)
    check_exports(folder, pairs, calls)

    command("compact", folder)
    assert not list(folder.glob("journal/*.journal"))
    check_python(folder, pairs, calls)
    replies = {pair.written: pair.reply for pair in pairs}
    frame = pd.read_parquet(folder / "calls", columns=["episode_id", "reply"])
    assert_texts({key: reply["content"] for key, reply in frame.values}, replies)
    query = f"SELECT episode_id, reply.content FROM '{folder}/calls/*.parquet'"
    assert_texts(dict(duckdb.sql(query).fetchall()), replies)
