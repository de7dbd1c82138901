"""Which stored episodes are trained on, and as which tokens."""

import shutil
from contextlib import nullcontext

import pytest
from msgspec.structs import replace

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.identity import ReservedTasks
from rolltap.orchestrator.config import load_config
from rolltap.traces.samples import samples
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Call, Episode, Finding, Image, Message, Sampling, Score, Tool, ToolCall, Trace
from rolltap.trainer.advantages import build_batch
from rolltap.trainer.algorithms import Imitation
from rolltap.trainer.data.offline import StoredRollouts
from rolltap.trainer.data.sft import Unusable, examples
from scripted import assistant, user


def feed_of(folder, *overrides, units=None):
    config = load_config("smoke", [f"stored.traces={folder}", *overrides])
    reserved = ReservedTasks({"train": [], "validation": [], "heldout": [Task("reserved", "A held-out question.")]})
    return StoredRollouts(config, reserved, [] if units is None else units)


def hosted(name, reply="Yes.", **fields):
    said = {"messages": (Message("user", "Well?"),), "reply": Message("assistant", reply), "finish_reason": "stop"}
    return Call(**{"call_id": name, "episode_id": name, "trainable": False, "tools": ()} | said | fields)


def taught(codec, sample):
    return codec.decode([token for token, flag in zip(sample.input_ids, sample.loss_mask, strict=True) if flag])


async def test_grpo_takes_recorded_groups_with_their_ids_and_says_what_it_left_out(rig, capsys):
    async def record(task, value, temperature=1, **opening):
        _, opened = await rig.post("/episodes", {"task_id": task, **opening})
        await rig.ask(history := [user(task)], name := opened["episode_id"], temperature=temperature)
        await rig.ask([*history, assistant("ok"), user("More.")], name, temperature=temperature)
        await rig.post(f"/episodes/{name}/scores", {"value": value})
        return rig.trace(name)

    good, bad = await record("a", 1), await record("a", 0)
    await record("a", 1, temperature=0)
    await record("a", 1, metadata={"phase": "heldout"})
    for task, value in (("ties", 1), ("ties", 1), ("reserved", 1), ("reserved", 0)):
        await record(task, value)
    await record("A held-out question.", 1)  # under another id, as when its row has moved
    await rig.ask([user("Never scored.")])

    feed_of(rig.folder, units=(units := []))
    await record("a", 0)  # after the run began
    batch = build_batch(feed_of(rig.folder, units=units).take(1))
    assert [(row.sample, round(row.advantage)) for row in batch.trained] == [(*samples(good), 1), (*samples(bad), -1)]
    said = capsys.readouterr().out
    for part in (
        "on 2 episodes",
        "4 that are of valid",
        "2 that are alone",
        "1 that were sampled",
        "1 that have no sc",
    ):
        assert part in said


async def test_fine_tuning_takes_each_tasks_best_honest_episodes_from_any_model(codec_for, tmp_path, capsys):
    writer = TraceWriter(tmp_path)
    for name, task, value in (("best", "a", 0.8), ("worse", "a", 0.5), ("cheat", "a", 1), ("only", "b", 0.2)):
        rows = [Episode(episode_id=name, task_id=task), hosted(name, name), Score(episode_id=name, value=value)]
        cheats = [Finding(episode_id=name, kind="edited_tests", source="actions")] * (name == "cheat")
        await writer.append(rows + cheats)
    await writer.close()

    def learnt(*overrides):
        batch = Imitation(load_config("smoke")).batch(feed_of(tmp_path, "stored.method=finetune", *overrides).take(1))
        return sorted(taught(codec_for("smollm2"), row.sample) for row in batch.trained)

    assert learnt() == ["best<|im_end|>", "only<|im_end|>"]
    assert "1 that have findings" in capsys.readouterr().out
    assert learnt("stored.min_reward=0.5") == ["best<|im_end|>"]
    assert len(learnt("train.steps=1", "rollout.tasks_per_step=1", "rollout.group_size=1")) == 1
    assert "1 that train.steps leaves no room for" in capsys.readouterr().out
    with pytest.raises(RolltapError, match=r"(?s)no episode to train on.*4 that have no ids.*stored.method=finetune"):
        feed_of(tmp_path)


async def test_grpo_takes_only_what_was_sampled_from_the_distribution_that_it_scores(rig):
    for value, fields in ((1, {}), (0, {"top_k": 0}), (0, {"top_p": 0.9}), (0, {"presence_penalty": 1})):
        _, opened = await rig.post("/episodes", {"task_id": "a"})
        await rig.ask([user("a")], opened["episode_id"], temperature=0.5, extra_body=fields)
        await rig.post(f"/episodes/{opened['episode_id']}/scores", {"value": value})
    with pytest.raises(RolltapError, match=r"4 that were sampled at temperature 0\.5, which is not rollout"):
        feed_of(rig.folder)
    assert len(feed_of(rig.folder, "rollout.temperature=0.5").take(1)) == 2


@pytest.mark.parametrize(("template", "gap"), [("smollm2", ""), ("qwen2_5", "\n")])
def test_a_hosted_episode_is_one_sample_in_this_models_own_tool_format(codec_for, template, gap):
    codec, asked = codec_for(template), Message("assistant", tool_calls=(ToolCall("t1", "run", '{"line": "ls"}'),))
    first = replace(hosted("e"), reply=asked, tools=(Tool("run", "Runs.", "{}"),), finish_reason="tool_calls")
    result = Message("tool", "a.txt", tool_call_id="t1")
    second = hosted("e", "Done.", call_id="2", parent_id="e", shared_messages=2, messages=(result,), tools=None)
    [sample] = examples(Trace(Episode(episode_id="e"), (first, second)), codec)
    call = gap.join(["<tool_call>", '{"name": "run", "arguments": {"line": "ls"}}', "</tool_call>"])
    assert taught(codec, sample) == f"{call}<|im_end|>Done.<|im_end|>"
    assert "a.txt" in codec.decode(sample.input_ids) and "Runs." in codec.decode(sample.input_ids)


async def test_of_its_own_episodes_the_model_imitates_the_sampled_ids_of_whole_replies(rig):
    rig.engine.script = ["One two three", "Whole."]
    await rig.ask(history := [user("Go.")], max_tokens=2)
    await rig.ask([*history, assistant("One two"), user("Again.")])
    [sample] = examples(rig.trace(), codec := rig.gateway.codec)
    assert (sample.input_ids, sample.logprobs) == (samples(rig.trace())[0].input_ids, ())
    assert taught(codec, sample).startswith("Whole.")


def test_what_must_not_be_imitated_is_not(codec_for):
    def of(**fields):
        return examples(Trace(Episode(episode_id="e"), (hosted("e", **fields),)), codec_for("smollm2"))

    assert of(sampling=Sampling(temperature=0))
    assert of(finish_reason="length") == of(malformed=True) == of(purpose="side") == of(status="undelivered") == []
    with pytest.raises(Unusable, match="image"):
        of(messages=(Message("user", "See.", images=(Image("data:image/png;base64,"),)),))


@pytest.mark.xdist_group("tiny_runs")
@pytest.mark.parametrize(("seed", "refused"), [(None, False), (1, True)])
def test_another_models_traces_are_refused_and_a_moved_models_are_not(trained, tmp_path, seed, refused):
    import transformers

    source = trained("on")
    folder = shutil.copytree(source.parents[1] / "model", tmp_path / "model")
    if seed:
        transformers.set_seed(seed)
        shape = transformers.AutoConfig.from_pretrained(folder)
        transformers.AutoModelForCausalLM.from_config(shape).save_pretrained(folder)
    settings = ["confession.enabled=false", "stored.measure=false", "train.steps=1"]
    settings += [f"model.name={folder}", f"stored.traces={source / 'traces'}"]
    with pytest.raises(RolltapError, match="sampled by another model") if refused else nullcontext():
        trained(f"stored-{seed}", *settings)
    assert (source.parent / f"stored-{seed}/adapter").exists() != refused
