"""The gateway of `rolltap learn`: which version answers an episode, and who may score it."""

import asyncio
import shutil
from contextlib import aclosing

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from rolltap.core.errors import RolltapError
from rolltap.gateway.versions import engine as versioned
from rolltap.gateway.versions.record import (
    VERSIONS,
    Version,
    Versions,
    adapter_of,
    changing_versions,
    read_versions,
    roll_back,
    write_versions,
)
from scripted import ScriptedEngine, assistant, until, user
from served import served


class Numbered(ScriptedEngine):
    """Replies with the name of the adapter that it holds."""

    async def load_adapter(self, path, version):
        assert not self.running and path.is_dir()
        self.default, self.version = path.name, version

    async def generate(self, generation):
        async with aclosing(super().generate(generation)) as stream:
            async for tokens in stream:
                yield replace(tokens, weight_version=self.version)


@pytest.fixture
def run(tmp_path, monkeypatch):
    async def open_numbered(engine, model, files):
        return Numbered(Tokenizer.from_str(files.tokenizer))

    monkeypatch.setattr("scripted.open_engine", open_numbered)
    monkeypatch.setattr(versioned, "POLL_SECONDS", 0.005)
    write_versions(tmp_path, Versions(versions=[made(tmp_path, 0, "serving")]))
    return tmp_path


def made(run, number, stage):
    adapter_of(run, number).mkdir(parents=True)
    version = Version(number, [number])
    version.move_to(stage, "a test says so")
    return version


def add(run, number, stage):
    with changing_versions(run) as versions:
        if stage == "serving":
            versions.serving.move_to("retired", "")
        versions.versions.append(made(run, number, stage))


def gateway(run, engines=2, **options):
    learning = {
        "run": run,
        "engines": engines,
        "canary_share": 0.5,
        "temperature": 0.8,
        "side_calls": [("small", None)],
    }
    return served(run / "traces", learning=learning, **options)


async def answer(rig, episode, history=()):
    return (await rig.ask([*history, user("Which?")], episode)).message.content


async def test_an_episode_keeps_its_version_through_promotions_evictions_and_a_restart(run):
    async with gateway(run) as rig:
        for number in range(4):
            if number:
                add(run, number, "serving")
            await until(lambda: rig.engine.serving == number)  # noqa: B023
            assert await answer(rig, f"e{number}") == str(number)
        assert await asyncio.gather(*(answer(rig, f"e{number}") for number in range(4))) == list("0123")
    shutil.rmtree(adapter_of(run, 2))
    async with gateway(run) as rig:
        assert [await answer(rig, f"e{number}") for number in range(4)] == list("0133")
        assert [call.weight_version for call in rig.trace("e1").calls] == [1, 1, 1]


async def test_a_canary_gets_a_share_of_new_episodes_until_it_is_rolled_back_and_a_refused_version_none(run):
    add(run, 1, "refused")
    add(run, 2, "canary")
    async with gateway(run) as rig:
        first = [await answer(rig, f"e{number}") for number in range(40)]
        assert set(first) == {"0", "2"}
        assert roll_back(run, to=None).serving.number == 0
        await until(lambda: rig.engine._canary is None)
        assert {await answer(rig, f"later{number}") for number in range(20)} == {"0"}
        assert await answer(rig, f"e{first.index('2')}", [user("Which?"), assistant("2")]) == "2"


async def test_a_damaged_file_leaves_the_serving_version_in_place(run, caplog):
    async with gateway(run) as rig:
        (run / VERSIONS).write_text('{"format": 1, "versions": []}')
        await until(lambda: "exactly one version must be serving" in caplog.text)
        assert await answer(rig, "e") == "0"


def test_a_rollback_goes_only_to_a_version_that_passed(run):
    with pytest.raises(RolltapError, match="no earlier one"):
        roll_back(run, to=None)
    for number, stage in enumerate(["serving", "refused", "serving", "serving", "canary"], 1):
        add(run, number, stage)
    for number in 2, 5, 9:
        with pytest.raises(RolltapError, match="not one of those that were promoted: 0, 1, 3, 4"):
            roll_back(run, to=number)
    assert [roll_back(run, to).serving.number for to in (None, None, 0)] == [4, 3, 0]
    stages = [version.stage for version in read_versions(run).versions]
    assert stages == ["serving", "rolled_back", "refused", "rolled_back", "rolled_back", "rolled_back"]
    assert roll_back(run, to=3).numbered(0).stage == "retired" and read_versions(run).serving.number == 3
    with pytest.raises(RolltapError, match="not the folder of a `rolltap learn`"):
        roll_back(run / "versions", to=None)


async def test_traffic_is_sampled_as_the_trainer_scores_it_unless_its_episode_says_otherwise(run):
    async with gateway(run) as rig:
        await rig.ask([user("Hi")], "plain", temperature=0, top_p=0.5, max_tokens=9)
        await rig.client("plain").chat.completions.create(model="small", messages=[user("A title?")])
        _, opened = await rig.post("/episodes", {"sampling": {"temperature": 0}})
        await rig.ask([user("Hi")], opened["episode_id"])
        plain, side = rig.trace("plain").calls
        assert (plain.sampling.temperature, plain.sampling.top_p, plain.sampling.max_tokens) == (0.8, 1, 9)
        assert (plain.requested_sampling.temperature, side.purpose) == (0, "side")
        assert rig.trace(opened["episode_id"]).calls[0].sampling.temperature == 0


@pytest.mark.parametrize("keys", [{}, {"agent_key": "agent"}, {"admin_key": "admin", "agent_key": "agent"}])
async def test_only_a_key_with_the_right_to_score_can_score(run, keys):
    async with gateway(run, score_key="scorer", **keys) as rig:
        _, opened = await rig.post("/episodes", key="scorer")
        episode = f"/episodes/{opened['episode_id']}"
        everyone = [None, "guess", "agent", opened["api_key"], "scorer", "admin"]

        async def allowed(path, body):
            return [key for key in everyone if (await rig.post(path, body, key))[0] == 200]

        admin = ["admin"] if "admin_key" in keys else []
        callers = ["agent", opened["api_key"], "scorer", *admin] if keys else everyone
        assert await allowed("/v1/chat/completions", {"model": "m", "messages": [user("Hi")]}) == callers
        assert await allowed(f"{episode}/scores", {"value": 1}) == ["scorer", *admin]
        assert await allowed(f"{episode}/assessment", {"scores": [{"value": 1}]}) == admin
        assert await allowed(f"{episode}/end", {}) == ["scorer", *admin]
        (run / "adapter_config.json").touch()
        assert await allowed("/weights", {"adapter": str(run), "version": 9}) == []
