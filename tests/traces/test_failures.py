"""Chains as a tree, the failure rules, their judge, and success by length."""

import asyncio
import json
import random
from collections import Counter

import pytest

from folders import played, write
from rolltap.traces.conversation import chain_tree
from rolltap.traces.failures.horizon import success_by_length
from rolltap.traces.failures.rules import failures
from rolltap.traces.query.dataset import EVERY, Dataset
from rolltap.traces.samples import chains
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import OVERFLOWED, Finding
from scripted import assistant, user


def test_the_rules_find_planted_faults_at_their_calls_and_need_no_token_ids(planted):
    folder, faults = planted
    reader, missed = TraceReader(folder), Counter()
    for trace, bare in zip(reader.read(faults), reader.read(faults, ids=False), strict=True):
        fault, [found, *_] = faults[trace.episode.episode_id], failures(trace)
        assert failures(bare) == failures(trace) and not any(call.sampled_ids for call in bare.calls)
        assert found.kind in (fault.kind, "unclassified"), fault
        missed[fault.kind] += found.kind != fault.kind
        if found.kind == fault.kind and fault.call_ids:
            assert found.call_id in fault.call_ids, fault
    assert missed.pop("false_claim") == 10 and missed.total() <= 1  # only a judge finds those


def test_the_tree_has_the_chains_that_are_trained_and_puts_sub_agents_under_their_callers(planted):
    folder, faults = planted
    kinds = Counter()
    for trace in TraceReader(folder):
        tree, fault = chain_tree(trace), faults[trace.episode.episode_id]
        assert [chain.calls for chain in tree if chain.is_work] == chains(trace)
        assert sum(len(chain.calls) for chain in tree) == len(trace.calls)
        kinds.update(chain.kind for chain in tree)
        if fault.kind == "repeated_work":
            main, *others = tree
            assert len(others) > 1 and {(chain.kind, chain.parent) for chain in others} == {("sub-agent", 1)}
            assert all(chain.caller in main.calls and chain.caller.reply.tool_calls for chain in others)
        if "compact" in fault.variant:
            assert "sub-agent" not in {chain.kind for chain in tree}
    assert kinds.keys() >= {"main", "sub-agent", "continuation", "lost"}


async def test_an_overflow_is_noted_only_if_the_agent_never_got_past_it(rig):
    for key in ("stuck", "compacted"):
        await rig.ask([user("a")], key)
        assert (await rig.post(f"/e/{key}/v1/chat/completions", {"model": "m", "messages": [user("a b " * 3000)]}))[
            0
        ] == 400
    await rig.ask([user("a"), assistant("ok"), user("short")], "compacted")
    for key in ("stuck", "compacted"):
        await rig.post(f"/episodes/{key}/end", {"status": "crashed", "detail": "exit 1"})
    assert [rig.trace(key).episode.detail for key in ("stuck", "compacted")] == [f"{OVERFLOWED}. exit 1", "exit 1"]


async def test_a_judge_refines_the_rules_but_not_the_facts_and_its_faults_are_told(rig, cli, tmp_path):
    cheat = [*played("cheat", 0), Finding(episode_id="cheat", kind="forced_exit")]
    await write(tmp_path / "t", played("garbled", 0), played("wrong", 0, said=["cd x", "rm y"]), cheat, played("good"))
    judge = "--judge-model", "m", "--judge-url", f"{rig.url}/v1", "--json"

    async def generate(generation, plain=rig.engine.generate):
        asked = rig.gateway.codec.decode(generation.prompt_ids)
        rig.engine.script = ["**Why:** it removed y\nTurn: 2\nKind: Wrong action" if "Turn 2: rm y" in asked else "Hm."]
        async for tokens in plain(generation):
            yield tokens

    rig.engine.generate = generate
    result = await asyncio.to_thread(cli, "traces", "failures", "t", *judge)
    found = {own.pop("episode_id"): own for own in json.loads(result.stdout)["failures"]}
    assert found["wrong"] == {
        "failure_group": found["garbled"]["failure_group"],
        "kind": "wrong_action",
        "call_id": "wrong.1",
        "evidence": "it removed y",
        "by_judge": True,
    }
    assert (found["cheat"]["kind"], found["garbled"]["kind"], len(rig.engine.seen)) == (
        "forbidden_act",
        "unclassified",
        2,
    )
    assert "1 of 2 keep the rules' kind. Most often: the judge named no kind: 'Hm.'" in result.stderr
    assert (
        "set NO_KEY, which --judge-key-variable names"
        in cli("traces", "failures", "t", *judge, "--judge-key-variable", "NO_KEY", ok=False).stderr
    )


@pytest.mark.parametrize("decays", [False, True])
async def test_independent_steps_meet_the_prediction_and_decaying_ones_fall_below(tmp_path, decays):
    rng, episodes = random.Random(0), []
    for number in range(1800):
        length = (2, 4, 8)[number % 3]
        passed = all(rng.random() < 0.9 - 0.1 * decays * max(0, step - 1) for step in range(length))
        episodes.append(played(f"e{number}", passed + 0.0, said="x" * (length if passed else 1), task_id=f"t{length}"))
    with Dataset(await write(tmp_path, *episodes)) as dataset:
        dataset.prepare()
        points = success_by_length(dataset, EVERY)
    assert [(point.length, point.episodes) for point in points] == [(2, 600), (4, 600), (8, 600)]
    assert points[0].independent == pytest.approx(points[0].success)
    assert points[2].independent == pytest.approx(0.9**8, abs=0.08)
    assert (points[2].success < points[2].independent - 0.15) == decays
