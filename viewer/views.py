"""What each of the page's views shows of one trace folder, as plain data."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from rolltap.core.errors import RolltapError
from rolltap.traces.conversation import (
    Chain,
    Said,
    answered,
    brief,
    chain_tree,
    conversation,
    missing_call,
    offered,
    results_after,
    work_chains,
)
from rolltap.traces.failures.horizon import success_by_length
from rolltap.traces.failures.kinds import KINDS, excerpt
from rolltap.traces.failures.rules import failures
from rolltap.traces.query.dataset import Dataset
from rolltap.traces.query.filters import ANY, Filter, read_filter
from rolltap.traces.rewards import by_tier, deciding_tier, reward
from rolltap.traces.samples import by_id
from rolltap.traces.types import Call, Score, Trace
from rolltap.trainer.advantages import advantages, with_ties_broken
from rolltap.viewer.tokens import Tokenizers, chain_tokens, splits

PAGE = 50
WORK_SECONDS = 0.5  # of searching or classifying in one request. The page asks again while any is left
GROUP_SHOWN = 64  # episodes
TURNS_SHOWN = 12  # messages at each end of a group member's conversation
SORTS = ("started_at", "reward", "turns", "turn_tokens", "task_id")
_CALL_FIELDS = (
    "call_id",
    "status",
    "error",
    "finish_reason",
    "malformed",
    "ignored",
    "added",
    "prompt_tokens",
    "completion_tokens",
    "trainable",
    "model",
    "weight_version",
    "memory",
)

Query = Mapping[str, str]


class NotFound(RolltapError):
    pass


class Views:
    """For one thread at a time."""

    def __init__(self, dataset: Dataset, tokenizers: Tokenizers) -> None:
        self.dataset = dataset
        self._tokenizers = tokenizers

    def episodes(self, query: Query) -> dict[str, Any]:
        """List a page of episodes, without waiting for their calls to be read. With `fill`, classify its failures."""
        dataset = self.dataset
        chosen = _filter(query)
        page = _count(query, "page", 1)
        order = _order(query.get("sort", "-started_at"))
        fill = "fill" in query
        left = dataset.prepare(chosen, WORK_SECONDS if fill else 0)
        keys = dataset.query(
            f"SELECT episode_id FROM chosen ORDER BY {order} LIMIT {PAGE} OFFSET {PAGE * (page - 1)}", chosen
        )
        shown = Filter(episode=tuple(row["episode_id"] for row in keys))
        select = f"FROM chosen ORDER BY {order}"
        rows = dataset.query(select, shown)
        unclassified = any(row["failed"] and not row["failure"] for row in rows)
        if unclassified and fill and not left:
            dataset.classify(shown)
            rows = dataset.query(select, shown)
            unclassified = False
        [total] = dataset.query(
            "SELECT count(*) AS episodes, avg(reward) AS reward, count(*) FILTER (failed) AS failed FROM chosen", chosen
        )
        return {
            "rows": rows,
            "total": total,
            "page": page,
            "page_size": PAGE,
            "left": left,
            "more": bool(left or unclassified),
            "has_calls": dataset.catalog.has_calls,
        }

    def suspects(self, query: Query) -> dict[str, Any]:
        found = self.episodes({"suspect": ANY, **query})
        select = "SELECT why, count(*) AS n FROM (SELECT unnest(suspect) AS why FROM chosen) GROUP BY why"
        counts = self.dataset.query(select, replace(_filter(query), suspect=None))
        return found | {"reasons": {row["why"]: row["n"] for row in counts}}

    def failures(self, query: Query) -> dict[str, Any]:
        dataset = self.dataset
        chosen = _filter(query)
        left = dataset.prepare(chosen, WORK_SECONDS, classify=True)
        kinds = dataset.query(
            """SELECT failure AS kind, count(*) AS episodes, arg_max(
                {'episode_id': episode_id, 'call_id': failure_call, 'evidence': failure_evidence}, started_at
            ) AS example
            FROM chosen WHERE failure IS NOT NULL GROUP BY kind ORDER BY episodes DESC, kind""",
            chosen,
        )
        [total] = dataset.query("SELECT count(*) AS episodes, count(*) FILTER (failed) AS failed FROM chosen", chosen)
        by_length = [point._asdict() for point in success_by_length(dataset, chosen)]
        kinds = [row | KINDS[row["kind"]]._asdict() for row in kinds]
        return {"kinds": kinds, "total": total, "by_length": by_length, "left": left, "more": bool(left)}

    def episode(self, query: Query) -> dict[str, Any]:
        self.dataset.prepare()
        trace = self._trace(query, ids=False)
        chains = chain_tree(trace)
        shown = _chain(chains, query)
        [summary] = self.dataset.query("FROM chosen", Filter(episode=(trace.episode.episode_id,))) or [{}]
        return {
            "episode": trace.episode,
            "summary": summary | {"reward": reward(trace)},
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
            "changes": trace.attempt and trace.attempt.changes,
        }

    def tokens(self, query: Query) -> dict[str, Any]:
        trace = self._trace(query, ids=True)
        chain = _chain(chain_tree(trace), query)
        if not chain:
            raise NotFound("this episode has no call")
        return chain_tokens(trace, chain, self._tokenizers)

    def splits(self, query: Query) -> dict[str, Any]:
        return {"splits": splits(self._trace(query, ids=True), self._tokenizers)}

    def group(self, query: Query) -> dict[str, Any]:
        """Compare a group's episodes, with the advantage that each would have in training."""
        chosen = read_filter({"group": query.get("id", "")})
        self.dataset.prepare(chosen)
        members: list[dict[str, Any]] = []
        scored = []
        scores: list[Sequence[Score]] = []
        for trace in self.dataset.traces(chosen, ids=False):
            member = _member(trace, whole=len(members) < GROUP_SHOWN)
            members.append(member)
            if member["reward"] is not None:
                scored.append(member)
                scores.append(trace.scores)
        if not members:
            raise NotFound(f"there is no group {chosen.group}")
        rewards = [member["reward"] for member in scored]
        for member, advantage in zip(scored, with_ties_broken(advantages(rewards), scores), strict=True):
            member["advantage"] = advantage
        shown = sorted(
            members[:GROUP_SHOWN], key=lambda member: ("advantage" not in member, -member.get("advantage", 0))
        )
        return {
            "members": shown,
            "size": len(members),
            "scored": len(scored),
            "mean": sum(rewards) / len(rewards) if rewards else None,
        }

    def _trace(self, query: Query, ids: bool) -> Trace:
        episode_id = query.get("id", "")
        traces = self.dataset.reader.read([episode_id], ids)
        if not traces:
            raise NotFound(f"there is no episode {episode_id}. It may have been deleted")
        return traces[0]


def _filter(query: Query) -> Filter:
    return read_filter({name: value for name, value in query.items() if name not in ("run", "sort", "page", "fill")})


def _order(sort: str) -> str:
    """Translate a sort key, such as "-reward", to the terms of an ORDER BY."""
    column = sort.removeprefix("-")
    if column not in SORTS:
        raise RolltapError(f"sort: {sort!r} is not one of {', '.join(SORTS)}, with or without a - before it")
    direction = "DESC" if sort.startswith("-") else "ASC"
    return f"{column} {direction} NULLS LAST, started_at DESC, episode_id"


def _count(query: Query, name: str, default: int) -> int:
    text = query.get(name, str(default))
    if not (text.isdecimal() and len(text) < 10 and int(text) > 0):
        raise RolltapError(f"{name}: {text!r} is not a number from 1")
    return int(text)


def _chain(chains: Sequence[Chain], query: Query) -> Chain | None:
    """Pick the chain that is asked for, or that holds the call asked for, or else the main one."""
    if "chain" in query:
        number = _count(query, "chain", 1)
        if number <= len(chains):
            return chains[number - 1]
    for chain in chains:
        if any(call.call_id == query.get("call") for call in chain.calls):
            return chain
    working = [chain for chain in chains if chain.is_work]
    return next(iter(working or chains), None)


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
    fields = {name: getattr(call, name) for name in _CALL_FIELDS}
    return fields | {"seconds": (call.recorded_at - call.started_at).total_seconds()}


def _ranked(scores: Sequence[Score]) -> list[Score]:
    """Sort scores by tier, highest first, with the audits last."""
    tiers = list(by_tier([replace(score, audit=False) for score in scores]))
    return sorted(scores, key=lambda score: (score.audit, tiers.index(score.tier)))


def _member(trace: Trace, whole: bool) -> dict[str, Any]:
    episode = trace.episode
    member = {
        "episode_id": episode.episode_id,
        "task_id": episode.task_id,
        "status": episode.status,
        "reward": reward(trace),
    }
    if not whole:
        return member
    asked = ""
    said: list[Said] = []
    if chains := work_chains(trace):
        calls = by_id(trace)
        asked = brief(chains[0].calls[0], calls)
        said = conversation(chains[0], calls)
    first_reply = next((index for index, (_, call) in enumerate(said) if call), 0)
    shortened = [
        Said(replace(message, content=message.content[:2000], images=()), call) for message, call in said[first_reply:]
    ]
    rest = _messages(shortened)
    left_out = max(0, len(rest) - 2 * TURNS_SHOWN)
    return member | {
        "asked": asked,
        "messages": rest[:TURNS_SHOWN] + rest[TURNS_SHOWN + left_out :],
        "gap": {"at": TURNS_SHOWN, "count": left_out} if left_out else None,
        "failure": next((failure.kind for failure in failures(trace)), None),
        "scores": [replace(score, checks=(), evidence=excerpt(score.evidence)) for score in _ranked(trace.scores)],
        "findings": sorted({finding.kind for finding in trace.findings}),
        "confessed": any(confession.shortcuts for confession in trace.confessions[-1:]),
        "validated": any(confession.validated for confession in trace.confessions[-1:]),
    }
