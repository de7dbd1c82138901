"""What graders need of the gateway: an episode's turns, calls apart from it, and a place for their results."""

import asyncio

import msgspec
import pytest

from rolltap.gateway.engines.base import EngineError
from rolltap.traces.samples import chains, samples, token_ids
from rolltap.traces.store.check import check
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Call
from scripted import assistant, running, until, user

KEY = "the-admin-key"
JUDGED = {"call_id": "j", "episode_id": "", "purpose": "judge", "trainable": False, "new_chain": "first", "tools": []}


@pytest.fixture
async def rig(codec_for, tmp_path):
    async with running(codec_for("smollm2"), tmp_path / "traces", admin_key=KEY) as rig:
        yield rig


async def opened(rig, **body):
    return (await rig.post("/episodes", body, KEY))[1]["episode_id"]


async def call(rig, episode, messages, purpose=None, key=KEY, headers=(), **options):
    headers = {"Authorization": f"Bearer {key}", **dict(headers)} | ({"X-Rolltap-Purpose": purpose} if purpose else {})
    path = f"{rig.url}{f'/e/{episode}' if episode else ''}/v1/chat/completions"
    async with rig.http.post(path, json={"model": "m", "messages": messages, **options}, headers=headers) as response:
        await response.read()
        return response.status


async def end(rig, episode, **body):
    return (await rig.post(f"/episodes/{episode}/end", body, KEY))[1]


async def test_the_end_gives_the_delivered_task_calls_as_turns(rig):
    episode = await opened(rig, side_calls=[{"phrase": "title"}])
    rig.engine.script = ["one", "side", "two", "self"]
    await call(rig, episode, [user("a")])
    await call(rig, episode, [user("a title")])
    await call(rig, episode, [user("a"), assistant("one"), user("b")])
    await call(rig, episode, [user("well?")], "self")
    turns = (await end(rig, episode, turns=True))["turns"]
    said = [([message["content"] for message in turn["messages"]], turn["reply"]["content"]) for turn in turns]
    assert said == [(["a"], "one"), (["b"], "two")]
    assert "turns" not in await end(rig, episode)
    assert (await rig.post(f"/episodes/{episode}/end", {"turns": "yes"}, KEY))[0] == 400


@pytest.mark.parametrize(("purpose", "stream"), [("self", False), ("judge", True)])
async def test_a_graders_call_has_exact_ids_and_its_own_sampling_and_changes_nothing(rig, purpose, stream):
    episode = await opened(rig, sampling={"max_tokens": 1, "temperature": 0.8})
    await call(rig, episode, [user("a")])
    ended, before = await end(rig, episode), rig.trace(episode)
    assert await call(rig, episode, [user("a")]) == 409
    rig.engine.default, retry = "yes it is so", {"X-Stainless-Retry-Count": "1"}
    assert await call(rig, episode, [user("a")], purpose, headers=retry, temperature=0, stream=stream) == 200
    after, (generation, given) = rig.trace(episode), rig.engine.seen[-1]
    *kept, graded = after.calls
    assert (graded.purpose, graded.reply.content, generation.temperature) == (purpose, "yes it is so", 0)
    assert token_ids(graded, {}) == [*generation.prompt_ids, *given]
    assert (after.episode, tuple(kept), samples(after)) == (before.episode, before.calls, samples(before))
    assert await end(rig, episode) == ended
    assert not check(TraceReader(rig.folder)).problems


async def test_a_graders_call_neither_fails_an_episode_nor_saves_one(rig):
    sound, failed, empty = [await opened(rig) for _ in range(3)]
    rig.engine.script = ["ok", [EngineError("down")], [EngineError("down")]]
    order = [(sound, None), (sound, "self"), (failed, None), (failed, "self"), (empty, "self")]
    assert [await call(rig, episode, [user("a")], purpose) for episode, purpose in order] == [200, 503, 503, 200, 200]
    assert [(await end(rig, episode))["status"] for episode in (sound, failed, empty)] == ["done", "error", "error"]
    assert [c.status for c in rig.trace(sound).calls] == ["delivered", "failed"]


async def test_no_task_call_builds_on_a_graders_even_after_a_restart(codec_for, tmp_path):
    async with running(codec_for("smollm2"), tmp_path) as rig:
        episode = await opened(rig)
        assert await call(rig, episode, [user("a")], "self") == 200
    async with running(codec_for("smollm2"), tmp_path) as rig:
        assert await call(rig, episode, [user("a"), assistant("ok"), user("b")]) == 200
    [[task_call]] = chains(rig.trace(episode))
    assert (task_call.parent_id, task_call.new_chain) == (None, "first")


async def test_a_graders_call_that_is_abandoned_is_recorded(rig):
    episode = await opened(rig)
    rig.engine.script = [[asyncio.Event()]]
    asking = asyncio.create_task(call(rig, episode, [user("a")], "self"))
    await until(lambda: rig.engine.running)
    asking.cancel()
    await until(lambda: rig.has_recorded_a_call(episode))
    assert rig.trace(episode).calls[0].status == "undelivered"


@pytest.mark.parametrize("admin_key", [KEY, None])
async def test_only_an_admin_may_grade(codec_for, tmp_path, admin_key):
    async with running(codec_for("smollm2"), tmp_path, admin_key=admin_key) as rig:
        _, own = await rig.post("/episodes", {}, KEY)
        episode, messages = own["episode_id"], [user("a")]
        assert await call(rig, episode, messages, "self", own["api_key"]) == 403
        assert (await rig.post(f"/episodes/{episode}/assessment", {}, own["api_key"]))[0] == 403
        assert await call(rig, episode, messages, "task") == 400
        assert await call(rig, episode, messages, "self", n=2) == 400
        assert await call(rig, None, messages, "self") == 400
        assert await call(rig, "unknown", messages, "self") == 404
        assert (await rig.post("/episodes/unknown/assessment", {}, KEY))[0] == 404
        assert not rig.engine.seen


async def test_an_assessment_is_stored_whole_or_not_at_all(rig):
    episode = await opened(rig)
    await call(rig, episode, [user("a")])
    await call(rig, episode, [user("a")], "self")
    before = rig.trace(episode)
    good = {
        "scores": [{"episode_id": "another", "value": 1, "checks": [{"name": "t", "outcome": "passed"}]}],
        "findings": [{"kind": "forced_exit"}],
        "attempt": {"answer": "a\0\ud800", "changes": [{"path": "p", "kind": "gone"}]},
        "calls": [JUDGED],
    }
    faults = [{"purpose": "task"}, {"trainable": True}, {"parent_id": "j"}, {"new_chain": None}, {"tools": None}]
    faults += [{"call_id": c.call_id} for c in before.calls] + [{"sampled_ids": [1]}, {"history_hash": "h"}]
    bad = [{"calls": [JUDGED | fault]} for fault in faults] + [{"calls": [JUDGED, JUDGED]}, {"score": []}]
    bad += [{"scores": [{"value": 1e300}]}, {"scores": [{"tier": "top"}]}, {"findings": [{"kind": "rude"}]}]
    bad += [{"scores": [{"vaule": 1}]}]
    for change in bad:
        assert (await rig.post(f"/episodes/{episode}/assessment", good | change, KEY))[0] == 400, change
    assert (await rig.post(f"/episodes/{episode}/assessment", {}, KEY))[0] == 200
    assert rig.trace(episode) == before
    assert [(await rig.post(f"/episodes/{episode}/assessment", good, KEY))[0] for _ in range(2)] == [200, 400]
    trace = rig.trace(episode)
    assert ([s.value for s in trace.scores], len(trace.findings), trace.attempt.answer) == ([1], 1, "a\0\ufffd")
    assert (trace.calls[-1].call_id, samples(trace)) == ("j", samples(before))


async def test_whatever_is_accepted_rolls_into_parquet_and_checks_clean(codec_for, tmp_path):
    times = ["0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59.999999Z", "2020-01-01T00:00:00", "2020-01-01T00:00:00Z"]
    numbers = [-1, 1, 2**63 - 1, 2**63, -(2**63) - 1, 10**400, 1e308, float("nan")]
    values = [None, True, "", "\0\t\n\ud800", [], *times, *numbers, *([number] for number in numbers)]
    values += [{key: number} for key in ("seed", "max_tokens", "temperature") for number in numbers]
    shown = [{"role": "user", "images": [{"url": "", "at": number}]} for number in numbers]
    values += [*shown, *([message] for message in shown)]
    changes = [{field.name: value} for field in msgspec.structs.fields(Call) for value in values]
    calls = [JUDGED | {"call_id": f"j{index}"} | change for index, change in enumerate(changes)]
    bodies = [{"calls": [call]} for call in calls if _has_its_types(call)]
    bodies += [{"scores": [{key: value}]} for key in ("value", "recorded_at") for value in [*times, *numbers]]
    async with running(codec_for("smollm2"), tmp_path) as rig:
        path = f"/episodes/{await opened(rig)}/assessment"
        statuses = [status for status, _ in await asyncio.gather(*(rig.post(path, body) for body in bodies))]
    assert set(statuses) == {200, 400}
    assert not list((tmp_path / "journal").glob("*.journal"))
    checked = check(TraceReader(tmp_path))
    assert not checked.problems
    assert checked.calls == sum(s == 200 and "calls" in body for s, body in zip(statuses, bodies, strict=True))


def _has_its_types(call):
    try:
        return bool(msgspec.convert(call, Call))
    except (msgspec.ValidationError, UnicodeError):
        return "\ud800" in "".join(value for value in call.values() if isinstance(value, str))
