"""The self tier, through whole rollouts on the real gateway."""

from dataclasses import replace

import pytest

from rolltap.gateway.engines.base import EngineError
from rolltap.harness.agents.answer import AnswerAgent
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.agents.shell import ShellAgent
from rolltap.harness.gateway_client import GatewayClient
from rolltap.harness.rollout import Rollouts
from rolltap.harness.tasks.base import Task
from rolltap.traces.rewards import reward, reward_of
from rolltap.traces.samples import samples, token_ids
from rolltap.traces.store.check import check
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Sampling
from rolltap.verifiers.base import Submission
from rolltap.verifiers.graders.self_grade import SelfGrade
from rolltap.verifiers.graders.settings import SelfSettings

TASK = Task("t", "Name a fruit.", verifiers=(SelfGrade(SelfSettings()),), examples=(("Name a tree.", "oak"),))


@pytest.fixture
def play(rig, sandbox):
    async def play(*script, agent=AnswerAgent, task=TASK, max_tokens=None):
        rig.engine.script = list(script)
        rollouts = Rollouts(GatewayClient(rig.http, rig.url, "none"), agent(AgentSettings()), sandbox, 1)
        [episode] = await rollouts.run([task], 1, Sampling(temperature=0.8, max_tokens=max_tokens, seed=1), {})
        return rig.trace(episode)

    return play


async def test_the_policy_grades_its_episode_in_a_call_apart(rig, play):
    trace = await play("apple", "Yes.", max_tokens=1)
    played, graded = trace.calls
    assert (trace.episode.status, reward(trace), trace.scores[0].tier) == ("done", 1, "self")
    assert (graded.purpose, graded.reply.content, graded.sampling.temperature) == ("self", "Yes.", 0)
    assert [list(sample.input_ids) for sample in samples(trace)] == [token_ids(played, {})]
    assert "Name a fruit.\n\nSolution:\napple\n" in rig.prompt_text()
    assert "oak" not in rig.prompt_text()
    assert not check(TraceReader(rig.folder)).problems


async def test_it_sees_commands_and_results_but_no_worked_example(rig, play):
    await play("echo pe''ar", "done", "No", agent=ShellAgent)
    assert "Solution:\necho pe''ar\n[result] Output: pear\nNext command?\ndone\n" in rig.prompt_text()
    assert "notes.txt" not in rig.prompt_text()


async def test_only_a_yes_scores_and_only_a_broken_engine_leaves_no_value(play):
    said = {"**yes**": 1, " Answer: Yes": 1, "Yes, no doubt": 1, "No": 0, "Yesterday": 0, "Yes or no": 0, "": 0}
    assert {reply: reward(await play("apple", reply)) for reply in said} == said
    trace = await play("apple", [EngineError("down")])
    assert (trace.episode.status, reward(trace)) == ("done", None)


async def test_long_work_is_cut_until_it_fits(rig, play):
    rig.engine.context_window = 300
    assert reward(await play("1" * 400, "Yes", task=replace(TASK, examples=()))) == 1
    assert "characters left out" in rig.prompt_text()


async def test_a_ready_answer_has_no_policy_to_grade_it(scorer):
    assert reward_of((await scorer.score_submission(TASK, Submission(answer="Yes"))).scores) is None
