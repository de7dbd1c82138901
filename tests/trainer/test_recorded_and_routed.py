"""Whole trainings of a tiny random model: beside a simulated user, and on what `rolltap run` recorded."""

import sys

import openai
import pytest

import rolltap
from rolltap.traces.rewards import reward
from rolltap.traces.samples import samples
from rolltap.traces.store.reader import TraceReader
from scripted import assistant, user
from tiny_runs import lines, prepare

AGENT = """
import json, os, sys, urllib.request
body = {"messages": [{"role": "user", "content": sys.argv[1]}], "temperature": 0, "top_p": 0.5, "max_tokens": 8}
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
request = urllib.request.Request(url, json.dumps(body).encode(), headers)
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model, quick_gateways):
    return prepare(tmp_path_factory.mktemp("tiny"), tiny_model)


def config(folder, name, **sections):
    return {"name": name, "runs": str(folder / "runs"), "model": {"name": str(folder / "model")}} | sections


def test_a_frozen_user_says_the_same_while_the_policy_changes_and_is_never_trained(folder):
    opening = [user("You are a customer. Say what you want.")]

    async def rollout(task, episode):
        async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:

            async def reply(model, messages):
                answer = await client.chat.completions.create(model=model, messages=messages)
                return answer.choices[0].message.content

            wish = await reply("customer", opening)
            offer = await reply("policy", [user(wish)])
            complaint = await reply("customer", [*opening, assistant(wish), user(offer)])
            last = await reply("policy", [user(wish), assistant(offer), user(complaint)])
        return len(offer + last) / 100

    settings = config(
        folder,
        "routed",
        routes={"customer": {"temperature": 0, "max_tokens": 6}},
        tasks={"validation": 0, "heldout": 1},
        rollout={"tasks_per_step": 2, "group_size": 3, "max_tokens": 4},
        train={"steps": 2, "learning_rate": 0.5, "lora_rank": 2},
    )
    rolltap.train(settings, tasks=[{"number": number} for number in range(5)], rollout=rollout)

    run = folder / "runs" / "routed"
    traces = list(TraceReader(run / "traces"))
    wishes, greedy_offers, policy_tokens = [], {}, 0
    for trace in traces:
        wish, offer, complaint, last = trace.calls
        assert [call.route for call in trace.calls] == ["customer", None, "customer", None]
        assert (wish.weight_version, complaint.weight_version) == (0, 0)
        wishes.append(wish)
        if offer.sampling.temperature == 0:
            greedy_offers[offer.weight_version] = offer
        else:
            policy_tokens += len(offer.sampled_ids) + len(last.sampled_ids)
        [sample] = samples(trace)
        trained = [token for token, has_loss in zip(sample.input_ids, sample.loss_mask, strict=True) if has_loss]
        assert trained == [*offer.sampled_ids, *last.sampled_ids]

    assert {wish.sampled_ids for wish in wishes} == {wishes[0].sampled_ids}
    assert len(wishes[0].sampled_ids) == 6  # the route's limit, and not the run's
    for wish in wishes:
        assert wish.logprobs == pytest.approx(wishes[0].logprobs, abs=1e-3)
    before, after = greedy_offers[0], greedy_offers[2]
    assert before.prompt_ids == after.prompt_ids and before.sampled_ids != after.sampled_ids
    assert 0 < sum(step["trained_tokens"] for step in lines(run / "metrics.jsonl")) <= policy_tokens


def test_episodes_that_rolltap_run_scored_train_as_they_are(folder, cli, tmp_path):
    for value in ("0", "1"):
        recording = "--model", str(folder / "model"), "--traces", str(tmp_path / "live")
        task = "--task", "greet", "--instruction", "Say hello.", "--reward", value
        cli("run", *recording, *task, "--", sys.executable, "-c", AGENT, "{instruction}")
    traces = list(TraceReader(tmp_path / "live"))
    assert sorted(map(reward, traces)) == [0, 1]

    settings = config(
        folder,
        "recorded",
        stored={"traces": str(tmp_path / "live")},
        tasks={"validation": 0, "heldout": 1},
        rollout={"max_tokens": 4},
        agent={"max_turns": 1},
        train={"steps": 1, "lora_rank": 2},
    )
    rolltap.train(settings)
    [step] = lines(folder / "runs" / "recorded" / "metrics.jsonl")
    assert step["trained_tokens"] == sum(len(trace.calls[0].sampled_ids) for trace in traces)
    assert step["gradient_norm"] > 0 and step["logprob_gap"] < 1e-4
