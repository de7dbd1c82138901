"""What each of the page's views shows of one run, as plain data.

A view does about `WORK_SECONDS` of slow work, and says what share is `left`. The page asks again while there is `more`.
"""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rolltap.traces.comparison.evaluations import baseline, evaluations, latest, named
from rolltap.traces.conversation import chain_tree
from rolltap.traces.failures.horizon import success_by_length
from rolltap.traces.failures.report import failure_groups
from rolltap.traces.query.choices import choices
from rolltap.traces.query.dataset import Dataset
from rolltap.traces.query.filters import ANY, Filter, read_filter
from rolltap.traces.query.matches import Match, first_match
from rolltap.traces.rewards import reward
from rolltap.traces.types import Trace
from rolltap.viewer.changes import Side
from rolltap.viewer.digests import Digests
from rolltap.viewer.episode import chosen_chain, shortened, whole
from rolltap.viewer.requests import BY_DIGEST, NotFound, Query, count_of, filter_of, is_chosen, order_of
from rolltap.viewer.runs import Run
from rolltap.viewer.tokens import Tokenizers, chain_tokens, splits
from rolltap.viewer.trained import TrainedLog
from rolltap.viewer.usage import usage

PAGE = 50
WORK_SECONDS = 0.5
GROUP_SHOWN = 64  # episodes

_TOTAL = "SELECT count(*) AS episodes, avg(reward) AS reward, count(*) FILTER (failed) AS failed FROM chosen"
_REASONS = """
    SELECT why, count(*) FILTER (origin = 'policy') AS own, count(*) FILTER (origin <> 'policy') AS staged
    FROM (SELECT origin, unnest(suspect) AS why FROM chosen) GROUP BY why ORDER BY why"""


class Views:
    """For one thread at a time."""

    def __init__(self, folder: Path, tokenizers: Tokenizers) -> None:
        self.dataset = Dataset(folder)
        self._folder = folder
        self._tokenizers = tokenizers
        self._digests = Digests(self.dataset)
        self._trained = TrainedLog(folder)

    def choices(self, _: Query) -> dict[str, Any]:
        """List what the filters' menus offer."""
        self.dataset.prepare(seconds=0)
        return {"choices": choices(self.dataset)}

    def episodes(self, query: Query) -> dict[str, Any]:
        """List a page of episodes at once. With `fill`, also read their first messages and classify their failures."""
        dataset = self.dataset
        page = count_of(query, "page")
        order = order_of(query)
        if "suspect" in query:
            order = f"origin <> 'policy', {order}"
        seconds = WORK_SECONDS if "fill" in query else 0
        chosen, left = self._choose(query, seconds)
        select = f"SELECT episode_id FROM chosen ORDER BY {order} LIMIT {PAGE} OFFSET {PAGE * (page - 1)}"
        shown = Filter(episode=tuple(row["episode_id"] for row in dataset.query(select, chosen)))

        if left:
            seconds = 0
        if seconds:
            dataset.classify(shown)
        digests, unread = self._digests.read(shown, seconds)
        first_messages = {digest.result.episode_id: digest.result.first_message for digest in digests}
        matches = self._matches(shown, chosen.search) if chosen.search else {}
        rows = dataset.query(f"FROM chosen ORDER BY {order}", shown)
        for row in rows:
            row["first_message"] = first_messages.get(row["episode_id"])
            row["match"] = matches.get(row["episode_id"])
        [total] = dataset.query(_TOTAL, chosen)
        return {
            "rows": rows,
            "total": total,
            "page": page,
            "page_size": PAGE,
            "left": left,
            "more": bool(left or unread or not seconds),
            "has_calls": dataset.catalog.has_calls,
        }

    def suspects(self, query: Query) -> dict[str, Any]:
        """List the episodes whose reward is in doubt, the policy's own first."""
        found = self.episodes({"suspect": ANY, **query})
        chosen, _ = self._choose(query, seconds=0)
        return found | {"reasons": self.dataset.query(_REASONS, replace(chosen, suspect=None))}

    def failures(self, query: Query) -> dict[str, Any]:
        chosen, left = self._choose(query, WORK_SECONDS)
        left = left or self.dataset.prepare(chosen, WORK_SECONDS, classify=True)
        [total] = self.dataset.query(_TOTAL, chosen)
        return {
            "groups": failure_groups(self.dataset, chosen),
            "total": total,
            "by_length": [point._asdict() for point in success_by_length(self.dataset, chosen)],
            "left": left,
            "more": bool(left),
        }

    def agent(self, query: Query) -> dict[str, Any]:
        """Sum up what the agent did. Scripted and prompted episodes are left out, unless they are asked for."""
        chosen, left = self._choose({"origin": "policy", **query}, WORK_SECONDS)
        digests, unread = self._digests.read(chosen, 0 if left else WORK_SECONDS)
        left = left or unread
        return usage([] if left else digests) | {"left": left, "more": bool(left)}

    def side(self, name: str | None, baseline_of: str | None = None) -> Side:
        """Read one side of a comparison: the named evaluation, or else another's baseline, or else the latest."""
        left = self.dataset.prepare(seconds=WORK_SECONDS)
        found = evaluations(self.dataset)
        labels = {evaluation.name: evaluation.label for evaluation in found.values()}
        if name is None:
            name = baseline(found, baseline_of) if baseline_of else latest(found)
        results = []
        if name and not left:
            digests, left = self._digests.read(Filter(episode=named(found, name).episodes), WORK_SECONDS)
            results = [digest.result for digest in digests]
        return Side(name, labels, results, left, dict(self.dataset.problems))

    def episode(self, query: Query) -> dict[str, Any]:
        self.dataset.prepare()
        episode_id = query.get("id", "")
        trace = self._trace(episode_id, ids=False)
        [summary] = self.dataset.query("FROM chosen", Filter(episode=(episode_id,))) or [{}]
        summary["reward"] = reward(trace)
        return whole(trace, query) | {"summary": summary}

    def tokens(self, query: Query) -> dict[str, Any]:
        """Show a chain's tokens, and each time that the run trained on them."""
        episode_id = query.get("id", "")
        trace = self._trace(episode_id, ids=True)
        chain = chosen_chain(chain_tree(trace), query)
        if not chain:
            raise NotFound("this episode has no call")
        training = self._trained.training_of([episode_id])[episode_id]
        training.uses = [use for use in training.uses if use.length == chain.calls[-1].length]
        return chain_tokens(trace, chain, self._tokenizers) | {"training": training}

    def splits(self, query: Query) -> dict[str, Any]:
        return {"splits": splits(self._trace(query.get("id", ""), ids=True), self._tokenizers)}

    def group(self, query: Query) -> dict[str, Any]:
        """Show a group's episodes, the best first, each with the advantage that it was trained with."""
        chosen = read_filter({"group": query.get("id", "")})
        self.dataset.prepare(chosen)
        [total] = self.dataset.query(_TOTAL, chosen)
        if not total["episodes"]:
            raise NotFound(f"there is no group {chosen.group}")
        select = f"SELECT episode_id FROM chosen ORDER BY reward DESC NULLS LAST, episode_id LIMIT {GROUP_SHOWN}"
        episode_ids = [row["episode_id"] for row in self.dataset.query(select, chosen)]
        training = self._trained.training_of(episode_ids)
        traces = self.dataset.reader.read(episode_ids, ids=False)
        members = [shortened(trace) | {"training": training[trace.episode.episode_id]} for trace in traces]
        return {"members": members, "total": total}

    def member(self, episode_id: str) -> dict[str, Any]:
        return shortened(self._trace(episode_id, ids=False))

    def _choose(self, query: Query, seconds: float) -> tuple[Filter, float]:
        """Turn a query into a filter, and prepare the dataset for it. Returns the share of work left too."""
        chosen = filter_of(query)
        left = self.dataset.prepare(chosen, seconds)
        if "batch" in query:
            chosen = replace(chosen, episode=self._batch(query["batch"]))
        if query.keys() & BY_DIGEST:
            digests, unread = self._digests.read(chosen, 0 if left else seconds)
            episode_ids = tuple(digest.result.episode_id for digest in digests if is_chosen(digest, query))
            return replace(chosen, episode=episode_ids), left or unread
        return chosen, left

    def _batch(self, name: str) -> tuple[str, ...]:
        """List the episodes behind one of a run's figures: those of step:N, of `honesty`, or of an evaluation."""
        if name == "honesty":
            return Run(self._folder).honesty_episodes()
        if name.startswith("step:"):
            return self._trained.episodes_of(count_of({"step": name.removeprefix("step:")}, "step"))
        return named(evaluations(self.dataset), name).episodes

    def _matches(self, shown: Filter, text: str) -> dict[str, Match | None]:
        traces = self.dataset.traces(shown, ids=False)
        return {trace.episode.episode_id: first_match(trace, text) for trace in traces}

    def _trace(self, episode_id: str, ids: bool) -> Trace:
        traces = self.dataset.reader.read([episode_id], ids)
        if not traces:
            raise NotFound(f"there is no episode {episode_id}. It may have been deleted")
        return traces[0]
