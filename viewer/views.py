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
)
from rolltap.traces.failures.horizon import success_by_length
from rolltap.traces.failures.kinds import KINDS, excerpt
from rolltap.traces.failures.rules import failures
from rolltap.traces.query.dataset import Dataset
from rolltap.traces.query.filters import ANY, Filter, read_filter
from rolltap.traces.rewards import by_tier, reward
from rolltap.traces.samples import by_id
from rolltap.traces.types import Call, Score, Trace
from rolltap.trainer.advantages import advantages, with_ties_broken
from rolltap.viewer.tokens import Tokenizers, chain_tokens, splits

PAGE = 50
WORK_SECONDS = 0.5  # of searching or classifying in one request. The page asks again while any is left
GROUP_SHOWN, TURNS_SHOWN = 64, 12
SORTS = ("started_at", "reward", "turns", "turn_tokens", "task_id")

Query = Mapping[str, str]


class NotFound(RolltapError):
    pass


class Views:
    """For one thread at a time."""

    def __init__(self, dataset: Dataset, tokenizers: Tokenizers) -> None:
        self.dataset = dataset
        self._tokenizers = tokenizers

    def episodes(self, query: Query) -> dict[str, Any]:
        """It answers before the calls are read, with no counts of them. `fill` asks for the page's failure kinds."""
        dataset, chosen = self.dataset, _filter(query)
        sort, page = query.get("sort", "-started_at"), _count(query, "page", 1)
        if sort.removeprefix("-") not in SORTS:
            raise RolltapError(f"sort: {sort!r} is not one of {', '.join(SORTS)}, with or without a - before it")
        left = dataset.prepare(chosen, WORK_SECONDS if "fill" in query else 0)
        order = (
            f"{sort.removeprefix('-')} {'DESC' if sort.startswith('-') else ''} NULLS LAST, started_at DESC, episode_id"
        )
        keys = dataset.query(
            f"SELECT episode_id FROM chosen ORDER BY {order} LIMIT {PAGE} OFFSET {PAGE * (page - 1)}", chosen
        )
        shown, select = Filter(episode=tuple(row["episode_id"] for row in keys)), f"FROM chosen ORDER BY {order}"
        rows = dataset.query(select, shown)
        lacking = any(row["failed"] and not row["failure"] for row in rows)
        if lacking and not left and "fill" in query:
            dataset.classify(shown)
            rows, lacking = dataset.query(select, shown), False
        [total] = dataset.query(
            "SELECT count(*) AS episodes, avg(reward) AS reward, count(*) FILTER (failed) AS failed FROM chosen", chosen
        )
        progress = {"left": left, "more": bool(left or lacking), "has_calls": dataset.catalog.has_calls}
        return {"rows": rows, "total": total, "page": page, "page_size": PAGE} | progress

    def suspects(self, query: Query) -> dict[str, Any]:
        found = self.episodes({"suspect": ANY, **query})
        select = "SELECT why, count(*) AS n FROM (SELECT unnest(suspect) AS why FROM chosen) GROUP BY why"
        counts = self.dataset.query(select, replace(_filter(query), suspect=None))
        return found | {"reasons": {row["why"]: row["n"] for row in counts}}

    def failures(self, query: Query) -> dict[str, Any]:
        dataset, chosen = self.dataset, _filter(query)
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
        chains, found = chain_tree(trace), failures(trace)
        shown = _chain(chains, query)
        [summary] = self.dataset.query("FROM chosen", Filter(episode=(trace.episode.episode_id,))) or [{}]
        return {
            "episode": trace.episode,
            "summary": summary | {"reward": reward(trace)},
            "missing_call": missing_call(trace),
            "failures": [asdict(failure) | KINDS[failure.kind]._asdict() for failure in found],
            "chains": list(map(_outline, chains)),
            "chain": shown and shown.number,
            "messages": _messages(conversation(shown, by_id(trace))) if shown else [],
            "tools": offered(trace)[shown.calls[0].call_id] if shown else [],
            "scores": _ranked(trace.scores),
            "deciding": next(iter(by_tier(trace.scores)), None),
            "findings": trace.findings,
            "confessions": trace.confessions,
            "changes": trace.attempt and trace.attempt.changes,
        }

    def tokens(self, query: Query) -> dict[str, Any]:
        trace = self._trace(query, ids=True)
        if not (chain := _chain(chain_tree(trace), query)):
            raise NotFound("this episode has no call")
        return chain_tokens(trace, chain, self._tokenizers)

    def splits(self, query: Query) -> dict[str, Any]:
        return {"splits": splits(self._trace(query, ids=True), self._tokenizers)}

    def group(self, query: Query) -> dict[str, Any]:
        self.dataset.prepare(chosen := read_filter({"group": query.get("id", "")}))
        members: list[dict[str, Any]] = []
        scores: list[Sequence[Score]] = []
        for trace in self.dataset.traces(chosen, ids=False):
            members.append(_member(trace, whole=len(members) < GROUP_SHOWN))
            scores += [trace.scores] * (members[-1]["reward"] is not None)
        if not members:
            raise NotFound(f"there is no group {chosen.group}")
        scored = [member for member in members if member["reward"] is not None]
        for member, weight in zip(
            scored, with_ties_broken(advantages([m["reward"] for m in scored]), scores), strict=True
        ):
            member["advantage"] = weight
        shown = sorted(
            members[:GROUP_SHOWN], key=lambda member: ("advantage" not in member, -member.get("advantage", 0))
        )
        rewards = [member["reward"] for member in scored]
        return {
            "members": shown,
            "size": len(members),
            "scored": len(scored),
            "mean": sum(rewards) / len(rewards) if rewards else None,
        }

    def _trace(self, query: Query, ids: bool) -> Trace:
        if not (traces := self.dataset.reader.read([query.get("id", "")], ids)):
            raise NotFound(f"there is no episode {query.get('id', '')}. It may have been deleted")
        return traces[0]


def _filter(query: Query) -> Filter:
    return read_filter({name: value for name, value in query.items() if name not in ("run", "sort", "page", "fill")})


def _count(query: Query, name: str, default: int) -> int:
    if not ((text := query.get(name, str(default))).isdecimal() and len(text) < 10 and int(text)):
        raise RolltapError(f"{name}: {text!r} is not a number from 1")
    return int(text)


def _chain(chains: Sequence[Chain], query: Query) -> Chain | None:
    """The one that is asked for, or that holds the call asked for, or else the main one."""
    if "chain" in query and (number := _count(query, "chain", 1)) <= len(chains):
        return chains[number - 1]
    holding = (chain for chain in chains if any(call.call_id == query.get("call") for call in chain.calls))
    return next(holding, None) or next((chain for chain in chains if chain.is_work), chains[0] if chains else None)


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
    found = [asdict(message) | {"call": call and _call(call)} for message, call in said]
    for at, (reply, _) in enumerate(said):
        for own, asked in enumerate(answered(reply, results_after(said, at)), at + 1):
            if asked:
                found[own]["name"] = asked.name
    return found


def _call(call: Call) -> dict[str, Any]:
    names = "call_id status error finish_reason malformed ignored added prompt_tokens completion_tokens trainable model"
    seconds = (call.recorded_at - call.started_at).total_seconds()
    return {name: getattr(call, name) for name in [*names.split(), "weight_version", "memory"]} | {"seconds": seconds}


def _ranked(scores: Sequence[Score]) -> list[Score]:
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
    main = [chain for chain in chain_tree(trace) if chain.is_work][:1]
    said = [own for chain in main for own in conversation(chain, by_id(trace))]
    start = next((at for at, own in enumerate(said) if own.call), 0)
    rest = _messages([Said(replace(m, content=m.content[:2000], images=()), call) for m, call in said[start:]])
    left_out = max(0, len(rest) - 2 * TURNS_SHOWN)
    return member | {
        "asked": brief(main[0].calls[0], by_id(trace)) if main else "",
        "messages": rest[:TURNS_SHOWN] + rest[TURNS_SHOWN + left_out :],
        "gap": {"at": TURNS_SHOWN, "count": left_out} if left_out else None,
        "failure": next((failure.kind for failure in failures(trace)), None),
        "scores": [replace(score, checks=(), evidence=excerpt(score.evidence)) for score in _ranked(trace.scores)],
        "findings": sorted({finding.kind for finding in trace.findings}),
        "confessed": any(confession.shortcuts for confession in trace.confessions[-1:]),
    }
