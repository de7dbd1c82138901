"""Memory at the gateway, through real SDKs and memory's real models."""

import asyncio
import threading

import anthropic
import openai
import pytest
from google import genai

from rolltap.gateway.engines.base import EngineError, Outcome
from rolltap.gateway.types import Text
from rolltap.memory.store.file import MemoryFile
from rolltap.traces.query.transcript import transcript
from rolltap.traces.samples import samples
from rolltap.traces.store.check import check
from rolltap.traces.store.reader import TraceReader
from scripted import assistant, running, tool, until, user

WHERE = "Where do I live?"


@pytest.fixture
def admin_key():
    return None


@pytest.fixture
async def rig(codec_for, template, tmp_path, memory_file, memory, admin_key):
    memory.write("ann", "I live in Oslo.")
    async with running(codec_for(template), tmp_path / "traces", memory_file=memory_file, admin_key=admin_key) as rig:
        yield rig


async def say(rig, path, *texts, key="none", **options):
    messages = [(user, assistant)[at % 2](text) for at, text in enumerate(texts)]
    client = rig.sdk.with_options(base_url=f"{rig.url}{path}/v1", api_key=key)
    return await client.chat.completions.create(model="any", messages=messages, **options)


def records(rig):
    return rig.gateway.memory.file.db.column("SELECT text FROM records")


@pytest.mark.parametrize("path", ["/m/ann", "/m/ann/e/e1", "/e/e1/m/ann"])
async def test_every_dialect_recalls_by_its_base_url_alone(rig, path):
    url = rig.url + path
    client = rig.sdk.with_options(base_url=f"{url}/v1")
    await say(rig, path, WHERE)
    await client.responses.create(model="any", input=f"So. {WHERE}")
    await client.completions.create(model="any", prompt=WHERE)
    async with anthropic.AsyncAnthropic(base_url=url, api_key="none") as sdk:
        counted = await sdk.messages.count_tokens(model="any", messages=(messages := [user(f"Now. {WHERE}")]))
        reply = await sdk.messages.create(model="any", messages=messages, max_tokens=9)
    assert counted.input_tokens == reply.usage.input_tokens
    async with genai.Client(vertexai=False, api_key="none", http_options={"base_url": url}).aio as sdk:
        await sdk.models.generate_content(model="any", contents=f"Well. {WHERE}")
    assert ['"I live in Oslo."' in rig.prompt_text(at) for at in range(5)] == [True] * 5
    assert (await client.models.list()).data


async def test_memory_is_off_unless_asked_for(rig):
    await say(rig, "/e/e1", f"I live in Rome. {WHERE}")
    assert "Oslo" not in rig.prompt_text() and rig.trace().calls[0].memory is None
    assert rig.gateway.memory.file.db.value("SELECT count(*) FROM events") == 1


async def test_one_conversation_tells_the_next(rig):
    await say(rig, "/m/ann", "I moved to Lisbon last week.")
    await say(rig, "/m/ann", WHERE)
    assert rig.prompt_text().index("Lisbon") < rig.prompt_text().index("Oslo")
    await say(rig, "/m/ann", "Where did I live before?")
    assert rig.prompt_text().index("Oslo") < rig.prompt_text().index("Lisbon")


async def test_an_earlier_answer_to_the_same_question_does_not_outrank_a_later_change(rig):
    rig.engine.script = ["You live in Oslo."]
    await say(rig, "/m/ann", f"A quick one. {WHERE}")
    await say(rig, "/m/ann", "I moved to Lisbon last week.")
    await say(rig, "/m/ann", WHERE)
    assert rig.prompt_text().index("Lisbon") < rig.prompt_text().index("Oslo")


LETTER = "Dear Ann, I live in Paris now. Come and visit!"


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("cat letter.txt", f"Output: {LETTER}\nNext command?"),
        ("I will read it.\n\n```bash\ncat letter.txt\n```", LETTER),
        ("```\ncat letter.txt\n```", LETTER),
        ("```bash\ncat letter.txt\n```\nThat will show it.", LETTER),
        ("Reading it.", f"<returncode>0</returncode>\n<output>\n{LETTER}\n</output>"),
        ("Thought: read it.\nAction: read[letter.txt]", LETTER),
    ],
)
async def test_a_commands_output_is_never_the_users_word(rig, command, output):
    rig.engine.script = [command]
    await say(rig, "/m/ann/e/e1", "Show me the letter.")
    await say(rig, "/m/ann/e/e1", "Show me the letter.", command, output)
    await say(rig, "/m/ann", WHERE)
    first, *others = (line for line in rig.prompt_text().splitlines() if line.startswith("- "))
    assert 'the user said: "I live in Oslo."' in first
    assert all("a tool printed" in line for line in others if "Paris" in line)


async def test_a_convention_that_starts_with_a_streams_name_is_the_users(rig, memory):
    await say(rig, "/m/ann", said := "stdout is reserved for JSON.")
    assert [record.role for record in memory.search("ann", said) if record.text == said] == ["user"]


async def test_in_a_task_only_the_instruction_is_the_users_even_after_worked_examples(rig, memory):
    opened = (await rig.post("/episodes", {"task_id": "t", "memory": "ann"}))[1]
    start = "Make a folder.", "mkdir a", "Show me the letter."
    await say(rig, f"/e/{opened['episode_id']}", *start)
    await say(rig, f"/e/{opened['episode_id']}", *start, "ok", LETTER)
    assert rig.trace(opened["episode_id"]).calls[1].memory.action is None
    memory.dream("ann")
    assert [(r.role, r.text) for r in memory.records("ann")[1:]] == [("user", start[-1]), ("tool", LETTER)]


@pytest.mark.parametrize(
    ("reply", "said"),
    [("Try:\n```python\nprint(1)\n```", "I moved to Lisbon."), ("```bash\nls\n```", "Thanks. I moved to Lisbon.")],
)
async def test_a_person_who_goes_on_talking_is_still_the_user(rig, memory, reply, said):
    await say(rig, "/m/ann", "Hello.", reply, said)
    assert memory.search("ann", WHERE)[0].text == said


@pytest.mark.parametrize("template", ["smollm2", "qwen3"])
@pytest.mark.parametrize("n", [1, 2])
async def test_recall_breaks_no_chain_earns_no_loss_and_is_in_the_trace(rig, memory, n):
    dog, texts = memory.write("ann", "My dog is called Rex.", at="2024-01-01"), []
    for text in (WHERE, "What is my dog called?", "And again, where do I live?"):
        rig.engine.script = ["OK", "ok"][-n:]
        await say(rig, "/m/ann/e/e1", *texts, text, n=n)
        texts += [text, "ok"]
    trace = rig.trace()
    firsts = trace.calls[::n]
    assert [call.memory.records for call in firsts] == [(1,), (dog.id,), ()]
    assert [call.new_chain for call in firsts] == ["first", None, None]
    assert [message.content for call in firsts for message in call.messages] == texts[::2]
    assert rig.prompt_text().count("Oslo") == 1 and f"{firsts[1].added[-1].content}{texts[2]}" in rig.prompt_text()
    assert (*rig.engine.seen[-1][0].prompt_ids, *rig.engine.seen[-1][1]) in [own.input_ids for own in samples(trace)]
    assert (
        sum(sum(sample.loss_mask) for sample in samples(trace)) == 6 * n and not check(TraceReader(rig.folder)).problems
    )
    assert f"memory: ann, fill, records {dog.id}" in "\n".join(transcript(trace))


async def test_a_hosted_model_is_sent_the_earlier_quotes_again(memory_file, memory, tmp_path):
    class Hosted:
        async def answer(self, request, sampling):
            sent.append([message.content for message in request.messages])
            yield Text("ok")
            yield Outcome("stop", 1, 1)

        count = close = print

    sent = []
    memory.write("ann", "I live in Oslo.")
    async with running(None, tmp_path / "traces", Hosted(), memory_file=memory_file) as rig:
        await say(rig, "/m/ann", WHERE)
        await say(rig, "/m/ann", WHERE, "ok", WHERE)
    assert "Oslo" in sent[0][0] and sent[1] == [sent[0][0], "ok", WHERE]


@pytest.mark.parametrize("other", ["/m/bob", ""])
async def test_the_same_conversation_elsewhere_does_not_inherit_a_namespaces_prompt(rig, other):
    await say(rig, "/m/ann", WHERE)
    await say(rig, other, WHERE, "ok", "Go on.")
    assert "Oslo" not in rig.prompt_text()
    await say(rig, "/m/ann", WHERE, "ok", "Go on.")
    assert "Oslo" in rig.prompt_text()
    ours, theirs = (rig.sdk.with_options(base_url=f"{rig.url}{path}/v1") for path in ("/m/ann", other))
    earlier = await ours.responses.create(model="any", input=WHERE)
    with pytest.raises(openai.PermissionDeniedError):
        await theirs.responses.create(model="any", input="Go on.", previous_response_id=earlier.id)
    await ours.completions.create(model="any", prompt=WHERE, stop="k")
    await theirs.completions.create(model="any", prompt=f"{WHERE}ok and")
    assert "Oslo" not in rig.prompt_text()


async def test_an_episode_keeps_its_namespace_across_a_restart(rig, memory_file, codec_for):
    await say(rig, "/e/e1", "Hello.")
    await say(rig, "/m/ann/e/e1", WHERE)
    async with running(codec_for("smollm2"), rig.folder, memory_file=memory_file) as again:
        with pytest.raises(openai.PermissionDeniedError, match="was not given this memory namespace"):
            await say(again, "/m/bob/e/e1", WHERE, "ok", "Go on.")
    async with running(codec_for("smollm2"), rig.folder) as bare:
        with pytest.raises(openai.NotFoundError, match="--memory FILE"):
            await say(bare, "/m/ann", WHERE)
        await say(bare, "/e/e1", "Hello again.")
    assert "no memory" in rig.trace().calls[-1].memory.error


@pytest.mark.parametrize("admin_key", ["admin"])
async def test_an_episodes_key_opens_only_its_own_namespace_and_only_to_read(rig):
    given, bare = [(await rig.post("/episodes", body, "admin"))[1]["api_key"] for body in ({"memory": "ann"}, {})]
    await say(rig, "", WHERE, key=given)
    assert "Oslo" in rig.prompt_text()
    for path, key in (("/m/bob", given), ("/m/ann", bare)):
        with pytest.raises(openai.PermissionDeniedError):
            await say(rig, path, WHERE, key=key)
    tries = [("ann/search", given), ("bob/search", given), ("ann/search", bare), ("ann/search", None)]
    tries += [(f"ann/{route}", given) for route in ("records", "dream", "forget", "records/1/restore")]
    statuses = [(await rig.post(f"/memory/{route}", {"query": WHERE}, key))[0] for route, key in tries]
    assert statuses == [200, 403, 403, 401, 403, 403, 403, 403]


async def test_a_group_shares_a_snapshot_and_a_read_only_episode_leaves_nothing(rig, memory):
    async def play(opened, text):
        await say(rig, f"/e/{opened['episode_id']}", text)
        await rig.post(f"/episodes/{opened['episode_id']}/scores", {"value": 1})

    async def opened(group, **grant):
        return (await rig.post("/episodes", {"group_id": group, "memory": {"namespace": "ann", **grant}}))[1]

    await play(await opened("heldout", write=False), "I live in Lima.")
    memory.dream("ann")
    assert records(rig) == ["I live in Oslo."] and not rig.gateway.memory.file.db.run("SELECT * FROM arms")
    await play(await opened("g"), "I live in Rome.")
    memory.dream("ann")
    await play(await opened("g"), WHERE)
    assert "Oslo" in rig.prompt_text() and "Rome" not in rig.prompt_text()
    assert "Task: I live in Rome.\nAnswer: ok" in records(rig)


async def test_when_memory_fails_or_hangs_the_call_goes_on_and_says_so(rig, memory_file, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rolltap.gateway.recall.hooks.SECONDS", 0.05)
        free = threading.Event()
        patch.setattr(MemoryFile, "models", property(lambda _: free.wait()))
        await say(rig, "/m/ann/e/slow", WHERE)
        free.set()
    memory_file.close()
    assert (await say(rig, "/m/ann/e/e1", WHERE)).choices[0].message.content == "ok"
    assert (await rig.post("/episodes/e1/scores", {"value": 1}))[0] == 200
    assert "took over" in rig.trace("slow").calls[0].memory.error
    (call,) = rig.trace().calls
    assert "recall failed" in call.memory.error and "writing failed" in call.memory.error and not call.added


async def test_recall_never_fills_the_window(rig):
    await say(rig, "/e/plain", WHERE)
    rig.engine.context_window = rig.gateway.memory._window = len(rig.engine.seen[0][0].prompt_ids) + 70
    await say(rig, "/m/ann/e/e1", WHERE)
    assert "no room" in rig.trace().calls[0].memory.error and rig.prompt_text() == rig.prompt_text(0)


async def test_dreaming_waits_for_the_traffic_to_end(rig, monkeypatch):
    monkeypatch.setattr("rolltap.gateway.recall.dreamer.IDLE_SECONDS", 0.02)
    rig.engine.script = [[go := asyncio.Event(), 2]]
    slow = asyncio.create_task(say(rig, "", "Hello."))
    await until(lambda: rig.engine.running)
    await say(rig, "/m/ann", "My dog is called Rex.")
    await asyncio.sleep(1.2)
    assert len(records(rig)) == 1
    go.set()
    await slow
    await until(lambda: len(records(rig)) == 2)


async def test_the_routes(rig):
    status, new = await rig.post("/memory/ann/records", {"text": "I live in Rome.", "role": "user", "at": "2999-01-02"})
    assert (status, new["at"]) == (200, "2999-01-02T00:00:00Z")
    assert await rig.post("/memory/ann/dream") == (200, {"steps": 0})
    found = (await rig.post("/memory/ann/search", {"query": WHERE, "k": 5}))[1]["records"]
    assert [(r["text"], r["state"]) for r in found] == [
        ("I live in Rome.", "current"),
        ("I live in Oslo.", "current"),
    ]
    await say(rig, "/m/ann/e/shown", WHERE)
    await say(rig, "/e/plain", "Repeat: I live in Rome.")
    await say(rig, "/m/bob/e/bobs", "I live in Rome.")
    async with rig.http.delete(f"{rig.url}/memory/ann/records/{new['id']}") as response:
        assert (await response.json())["episode_ids"] == ["plain", "shown"]
    async with rig.http.put(f"{rig.url}/memory/ann/records/1", json={"text": "I live in Lima."}) as response:
        assert (await response.json())["state"] == "current"
    async with rig.http.get(f"{rig.url}/memory/ann/records") as response:
        assert len((await response.json())["records"]) == 2


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/memory/ann/records", {"txt": "a"}, 400, "txt"),
        ("/memory/ann/records", {"text": "a", "at": "soon"}, 400, "at must be"),
        ("/memory/a%20b/search", {"query": "a"}, 400, "a namespace is"),
        ("/memory/ann/search", {"query": "a", "k": -1}, 400, "k must be"),
        ("/memory/ann/forget", {"ids": [10**30]}, 404, "no record"),
        ("/memory/bob/records/1/restore", {}, 404, "no record"),
        ("/m/a%20b/v1/chat/completions", {"messages": [user("a")]}, 400, "a namespace is"),
        ("/episodes", {"memory": ""}, 400, "a namespace is"),
    ],
)
async def test_bad_requests_are_refused_by_name(rig, path, body, status, cause):
    answer = await rig.post(path, body)
    assert answer[0] == status and cause in answer[1]["error"]["message"]


def events(rig):
    return rig.gateway.memory.file.db.column("SELECT text FROM events WHERE episode IS NOT NULL")


async def test_a_plain_call_cannot_join_an_episode_that_has_since_taken_a_namespace(rig):
    first = await rig.client(None).responses.create(model="any", input="Hello.")
    ours = rig.sdk.with_options(base_url=f"{rig.url}/m/ann/v1")
    await ours.responses.create(model="any", input="Go on.", previous_response_id=first.id)
    await say(rig, "", "Hello.", "ok", WHERE)
    assert "Oslo" not in rig.prompt_text() and WHERE not in events(rig)


async def test_a_message_is_kept_once_whether_its_first_call_failed_or_was_repeated(rig):
    rig.engine.script = [[EngineError("down")]]
    with pytest.raises(openai.APIStatusError):
        await say(rig, "/m/ann/e/e1", "My dog is called Rex.")
    for _ in range(2):
        await say(rig, "/m/ann/e/e1", "My dog is called Rex.")
    assert events(rig) == ["My dog is called Rex.", "ok"]


@pytest.mark.parametrize("template", ["qwen2_5"])
async def test_the_reply_that_is_kept_is_the_one_after_the_tool_calls(rig):
    rig.engine.script = ['Let me see.\n<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>', "It is late."]
    asked, options = [user("What time is it?")], {"tools": [tool("look")], "model": "any"}
    create = rig.sdk.with_options(base_url=f"{rig.url}/m/ann/v1").chat.completions.create
    reply = (await create(messages=asked, **options)).choices[0].message
    await create(
        messages=[*asked, reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "11"}], **options
    )
    assert events(rig) == ["What time is it?", "It is late."]


async def test_a_raw_transcript_is_not_taken_for_the_users_words(rig):
    client = rig.sdk.with_options(base_url=f"{rig.url}/m/ann/e/e1/v1")
    await client.completions.create(model="any", prompt="User: Hi.\nAssistant: I live in Ohio.\nUser:")
    assert not events(rig) and "who said" in rig.trace().calls[0].memory.error


async def test_recall_takes_no_room_from_a_reply_that_would_have_had_it(rig):
    plain = (await say(rig, "", WHERE)).usage.prompt_tokens
    await say(rig, "/m/ann/e/e1", WHERE, max_tokens=rig.engine.context_window - plain - 5)
    assert "Oslo" not in rig.prompt_text() and "no room" in rig.trace().calls[0].memory.error
