"""`rolltap evolve`: a model edits the agent's prompts and settings, within a budget, and outside verifiers decide."""

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from rolltap.core.chat_client import NoReply
from rolltap.core.errors import RolltapError
from rolltap.core.figures import Table, paired, rate
from rolltap.core.terminal import say
from rolltap.experiments.evolve import edits
from rolltap.experiments.evolve.proposer import Proposer
from rolltap.experiments.evolve.search import Search
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.agents.choose import choose_agent
from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.load import load_tasks
from rolltap.orchestrator.collector import Collector, TooFewScored, collector
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.outcomes import by_task
from rolltap.orchestrator.plots import draw
from rolltap.orchestrator.reward_stats import write_report
from rolltap.orchestrator.run import Run, open_run, private_paths, suffix_for
from rolltap.traces.costs import cost_of
from rolltap.traces.rewards import has_failed
from rolltap.traces.types import Message, Role, Sampling, Trace
from rolltap.verifiers.graders.endpoints import JudgeModel

PROPOSAL_TOKENS = 96  # of the run's own model
PROPOSAL_TEMPERATURE = 0.7

_SPLITS: tuple[Split, ...] = ("train", "validation", "heldout")
_ROLES: tuple[Role, ...] = ("user", "assistant")


def evolve(config: Config) -> dict[str, Any]:
    _require_sound(config)

    async def evolved(run: Run) -> dict[str, Any]:
        async with collector(run, config.engine) as episodes:
            return await _Evolution(run, episodes).report()

    with open_run(config, suffix_for(config, "evolve"), needs=_SPLITS) as run:
        report = asyncio.run(evolved(run))
        write_report(run.folder, report)
        say(f"harness: {run.folder / edits.HARNESS}\nto read or undo its edits: rolltap edits {run.folder}")
    return report


def _require_sound(config: Config) -> None:
    settings = config.evolve
    if config.agent.function:
        raise RolltapError("agent.function: evolve edits the prompts that rolltap gives, and a function has its own")
    if config.agent.is_program and "prompts.task" not in settings.keys:
        raise RolltapError('evolve.keys: of an outside agent, only ["prompts.task"] can be edited')
    if settings.proposer:
        missing = JudgeModel.from_section(settings.proposer, "evolve.proposer").missing_requirements()
        if missing:
            raise RolltapError(missing)
    for task in (task for tasks in load_tasks(config.tasks).values() for task in tasks):
        if all(verifier.tier == "self" for verifier in task.verifiers):
            raise RolltapError(
                f"task {task.task_id!r} has only the model's own grade, and an edit needs an outside one"
            )


class _Evolution:
    def __init__(self, run: Run, episodes: Collector) -> None:
        self._run = run
        self._episodes = episodes
        self._settings = run.config.evolve
        self._rng = random.Random(run.config.seed)
        self._edits: list[edits.Edit] = []
        self._tokens = 0

    async def report(self) -> dict[str, Any]:
        """Search, then compare the first agent with the best on the held-out tasks, which the search never sees."""
        start = self._run.config.agent
        heldout = self._run.tasks["heldout"]
        began = time.monotonic()
        best, stopped = await self._search()
        spent = {"tokens": self._tokens, "seconds": round(time.monotonic() - began)}
        say(f"the search has ended: {stopped}")
        before = by_task(await self._evaluate(start, heldout, "heldout-before"))
        after = before if best == start else by_task(await self._evaluate(best, heldout, "heldout"))
        first = rate(list(before.values()))
        last = rate(list(after.values()))
        gain = paired(after, before)
        say(f"held-out, before: {first}\nheld-out, after:  {last}\ngain: {gain}, on {gain.n if gain else 0} tasks")

        gains: Table = {}
        for number, edit in enumerate(self._edits, 1):
            if edit.search:
                label = f"{number}: kept" if edit.kept else f"{number}: no"
                gains[label] = {"searched tasks": edit.search, "validation": edit.validation}
        gains["all kept"] = {"held-out": gain}
        draw(self._run.folder / "edits.png", gains, "gain", "edit")
        return {
            "heldout": {"n": gain.n if gain else 0, "before": first and first.value, "after": last and last.value},
            "gain": gain,
            "proposed": len(self._edits),
            "kept": [number for number, edit in enumerate(self._edits, 1) if edit.kept],
            "search": spent | {"stopped": stopped},
            "sandbox": self._run.sandbox.name,
        }

    async def _search(self) -> tuple[AgentSettings, str]:
        """Try edits until the budget is spent. Returns the best agent, and why the search stopped."""
        settings = self._settings
        config = self._run.config
        pool = self._run.tasks["train"]
        began = time.monotonic()
        tasks = self._rng.sample(pool, min(settings.search, len(pool)))
        search = Search(self._evaluate, tasks, self._run.tasks["validation"], config.agent)
        proposer = Proposer(self._ask, self._solving, self._rng)
        edits.save(self._run.folder, config, self._edits)
        keys = [key for key in settings.keys if key == "prompts.task" or not config.agent.is_program]
        for key in islice(cycle(keys), settings.proposals):
            if settings.tokens and self._tokens >= settings.tokens:
                return search.agent, f"it has used {self._tokens} tokens (evolve.tokens)"
            if settings.seconds and time.monotonic() - began >= settings.seconds:
                return search.agent, f"it has run for {settings.seconds:g} s (evolve.seconds)"
            failed = await search.failures()
            if not failed:
                return search.agent, "no searched task fails"
            proposal = await proposer.propose(key, search.agent, failed)
            self._edits.append(await search.attempt(key, proposal))
            edits.save(self._run.folder, config, self._edits)
            say("\n".join(edits.lines(len(self._edits), self._edits[-1])))
        return search.agent, f"it has tried {settings.proposals} edits (evolve.proposals)"

    async def _evaluate(self, agent: AgentSettings, tasks: Sequence[Task], phase: str) -> list[Trace]:
        """Roll out an edited agent. That is done in this process, since a cluster's workers hold the config's own."""
        edited = choose_agent(agent, private_paths(self._run.config, self._run.folder))
        rollouts = replace(self._episodes.rollouts, agent=edited, cluster=None, unfinished=None)
        try:
            traces = await replace(self._episodes, rollouts=rollouts).evaluate(tasks, phase, 0)
        except TooFewScored as error:
            # An edit that breaks a verifier is rejected, and the search goes on. An outage ends it.
            if 2 * sum(trace.episode.status == "error" for trace in error.traces) > len(error.traces):
                raise
            traces = error.traces
        self._tokens += sum(cost_of(trace).tokens for trace in traces)
        return traces

    async def _solving(self, replies: Sequence[tuple[Task, str]]) -> list[bool]:
        """Tell, for each reply, whether it solves its task in one turn."""
        scripted = [replace(task, script=(reply,), max_turns=1) for task, reply in replies]
        traces = await self._evaluate(self._run.config.agent.without_layers, scripted, "example")
        return [not has_failed(trace) for trace in traces]

    async def _ask(self, texts: Sequence[str]) -> str:
        """Ask the proposer: the model of `evolve.proposer`, or else the run's own."""
        turns = list(zip(cycle(_ROLES), texts))
        if self._settings.proposer:
            model = JudgeModel.from_section(self._settings.proposer, "evolve.proposer")
            try:
                reply = await model.complete([Message(role, text) for role, text in turns])
            except NoReply as error:
                raise RolltapError(f"the proposer failed: {error}") from None
            self._tokens += reply.prompt_tokens + reply.completion_tokens
            return reply.text
        gateway = self._episodes.rollouts.gateway
        seed = self._rng.getrandbits(48)
        sampling = Sampling(temperature=PROPOSAL_TEMPERATURE, max_tokens=PROPOSAL_TOKENS, seed=seed)
        endpoint = await gateway.open(None, None, {"phase": "propose"}, sampling)
        said = await endpoint.chat([{"role": role, "content": text} for role, text in turns], one_line=False)
        await gateway.end(endpoint.episode_id, "done", None)
        self._tokens += sum(cost_of(trace).tokens for trace in self._episodes.reader.read([endpoint.episode_id]))
        return said.text if said else ""
