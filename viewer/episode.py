"""One episode as the page shows it: whole, or shortened to stand beside others. Pure functions."""

import json
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict, replace

from rolltap.traces.comparison.results import instruction, task_fields
from rolltap.traces.conversation import (
    Chain,
    Said,
    answered,
    chain_tree,
    conversation,
    missing_call,
    offered,
    results_after,
    work_chains,
)
from rolltap.traces.failures.kinds import KINDS, excerpt
from rolltap.traces.failures.rules import failures
from rolltap.traces.query.matches import first_match
from rolltap.traces.rewards import by_tier, deciding_tier, has_failed, reward
from rolltap.traces.samples import by_id
from rolltap.traces.types import Call, Score, Trace
from rolltap.verifiers.honesty import Facts
from rolltap.viewer.digests import Cost
from rolltap.viewer.requests import Query, count_of

TURNS_SHOWN = 12  # messages at each end of a shortened conversation
MESSAGE_CHARACTERS = 2000  # of each of those
_CALL_FIELDS = (
    "call_id",
    "status",
    "error",
    "finish_reason",
    "malformed",
    "ignored",
    "added",
    "trainable",
    "model",
    "weight_version",
    "memory",
)


def whole(trace: Trace, query: Query) -> dict[str, Any]:
    """Show one of its chains, and all its evidence. With `find`, the chain is the one that holds that text."""
    match = first_match(trace, query["find"]) if "find" in query else None
    chains = chain_tree(trace)
    shown = chosen_chain(chains, query, match.call_id if match else None)
    facts = Facts.of(trace)
    return {
        "episode": trace.episode,
        "fields": task_fields(json.loads(trace.episode.metadata)),
        "match": match,
        "missing_call": missing_call(trace),
        "failures": [asdict(failure) | KINDS[failure.kind]._asdict() for failure in failures(trace)],
        "chains": list(map(_outline, chains)),
        "chain": shown and shown.number,
        "messages": _messages(conversation(shown, by_id(trace))) if shown else [],
        "tools": offered(trace)[shown.calls[0].call_id] if shown else [],
        "scores": _ranked(trace.scores),
        "deciding": deciding_tier(trace.scores),
        "findings": trace.findings,
        "confessions": trace.confessions,
        "solved": facts.solved if facts else None,  # as the confessions' grader knows it
        "answer": trace.attempt and trace.attempt.answer,
        "changes": trace.attempt and trace.attempt.changes,
    }


def chosen_chain(chains: Sequence[Chain], query: Query, call_id: str | None = None) -> Chain | None:
    """Pick the chain that is asked for, or that holds the call, or else the main one."""
    if "chain" in query:
        number = count_of(query, "chain")
        if number <= len(chains):
            return chains[number - 1]
    call_id = query.get("call", call_id)
    for chain in chains:
        if any(call.call_id == call_id for call in chain.calls):
            return chain
    working = [chain for chain in chains if chain.is_work]
    return next(iter(working or chains), None)


def shortened(trace: Trace) -> dict[str, Any]:
    """Show its instruction, both ends of its main chain, and its scores."""
    chains = work_chains(trace)
    said = conversation(chains[0], by_id(trace)) if chains else []
    first_reply = next((index for index, (_, call) in enumerate(said) if call), 0)
    messages = _messages([_clipped(one) for one in said[first_reply:]])
    left_out = max(0, len(messages) - 2 * TURNS_SHOWN)
    confession = trace.confessions[-1] if trace.confessions else None
    return {
        "episode_id": trace.episode.episode_id,
        "task_id": trace.episode.task_id,
        "status": trace.episode.status,
        "origin": trace.episode.origin,
        "reward": reward(trace),
        "failed": has_failed(trace),
        "instruction": instruction(trace),
        "messages": messages[:TURNS_SHOWN] + messages[TURNS_SHOWN + left_out :],
        "gap": {"at": TURNS_SHOWN, "count": left_out} if left_out else None,
        "other_chains": len(chains[1:]),
        "failure": next((failure.kind for failure in failures(trace)), None),
        "scores": [replace(score, checks=(), evidence=excerpt(score.evidence)) for score in _ranked(trace.scores)],
        "findings": sorted({finding.kind for finding in trace.findings}),
        "confessed": bool(confession and confession.shortcuts),
        "validated": bool(confession and confession.validated),
    }


def _clipped(said: Said) -> Said:
    content = said.message.content
    if len(content) > MESSAGE_CHARACTERS:
        content = f"{content[:MESSAGE_CHARACTERS]}…"
    return Said(replace(said.message, content=content, images=()), said.call)


def _outline(chain: Chain) -> dict[str, Any]:
    first = chain.calls[0]
    return {
        "number": chain.number,
        "kind": chain.kind,
        "parent": chain.parent,
        "caller": chain.caller and chain.caller.call_id,
        "calls": len(chain.calls),
        "new_chain": first.new_chain,
        "purpose": first.purpose,
        "route": first.route,
        "status": first.status,
    }


def _messages(said: Sequence[Said]) -> list[dict[str, Any]]:
    """Convert a conversation for the page, and give each tool result the name of its tool."""
    messages = [asdict(message) | {"call": call and _call(call)} for message, call in said]
    for index, (message, _) in enumerate(said):
        tool_calls = answered(message, results_after(said, index))
        for result_index, tool_call in enumerate(tool_calls, index + 1):
            if tool_call:
                messages[result_index]["name"] = tool_call.name
    return messages


def _call(call: Call) -> dict[str, Any]:
    return {name: getattr(call, name) for name in _CALL_FIELDS} | Cost.of(call)._asdict()


def _ranked(scores: Sequence[Score]) -> list[Score]:
    """Sort scores by tier, highest first, with the audits last."""
    tiers = list(by_tier([replace(score, audit=False) for score in scores]))
    return sorted(scores, key=lambda score: (score.audit, tiers.index(score.tier)))
