"""Choose which records a call is shown."""

from dataclasses import dataclass, replace

from rolltap.memory.consolidation.lessons import embedded_part, task_line
from rolltap.memory.recall.claim_filter import is_from_a_conversation
from rolltap.memory.recall.question import Question, question
from rolltap.memory.recall.scoring import Hit
from rolltap.memory.recall.search import leads, matches, ordered
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.namespace import Namespace
from rolltap.memory.types import Action, Record, Snapshot
from rolltap.traces.rewards import PASS_MARK

RELEVANT = 0.12  # the score that the best record needs for anything to be recalled
FLOOR = 0.04  # and that each record needs
MARGIN = {1: 0.0, 2: 0.1, 4: 0.15, 8: 1.0}  # by depth: how far behind the best a record may be
SEARCHED = 12  # records, at least


@dataclass(frozen=True)
class Selector:
    memory_file: MemoryFile
    namespace: Namespace
    asked: Question
    snapshot: Snapshot
    conversation: str  # all that the model can already read, with the question
    general_knowledge: bool  # is what the question asks for

    def relevant(self) -> list[Hit]:
        """Find the records that may be shown, best first."""
        hits = matches(self.memory_file, self.namespace, self.asked, SEARCHED, self.snapshot)
        quoted_tasks = {embedded_part("lesson", hit.record.text) for hit in hits if hit.record.kind == "lesson"}

        def is_quoted_by_a_lesson(record: Record) -> bool:
            return record.kind == "message" and task_line(record.text) in quoted_tasks

        hits = [hit for hit in hits if self._may_show(hit.record) and not is_quoted_by_a_lesson(hit.record)]
        if not hits or hits[0].score < RELEVANT:
            return []
        own_scores = {hit.record.id: hit.score for hit in hits}
        hits = ordered(self.memory_file, self.namespace, hits, self.asked, self.snapshot)
        hits = [hit for hit in hits if self._may_show(hit.record)]  # ordering can bring in more
        return [hit for hit in hits if hit.score >= FLOOR and not self._is_outdated(hit.record, own_scores)]

    def leads(self, record: Record) -> list[Record]:
        found = leads(self.memory_file, self.namespace, self.asked, record, self.snapshot)
        return list(filter(self._may_show, found))

    def chosen(self, hits: list[Hit], action: Action) -> list[Record]:
        if action == "nothing" or not hits:
            return []
        best = hits[0]
        if action == "fill":
            return [hit.record for hit in hits]
        if action == "plan":
            return [hit.record for hit in hits if (hit.record.reward or 0) >= PASS_MARK][:1]
        if action == "again":
            further = self.leads(best.record) or self._asked_again(best.record)
            return list(dict.fromkeys([best.record, *further]))[:3]
        depth = int(action.removeprefix("recall_")) if action.startswith("recall_") else 4
        return [hit.record for hit in hits[:depth] if hit.score >= best.score - MARGIN[depth]]

    def _asked_again(self, record: Record) -> list[Record]:
        wider = question(self.memory_file, f"{self.asked.text} {record.text}", self.asked.view)
        return [hit.record for hit in replace(self, asked=wider).relevant()]

    def _may_show(self, record: Record) -> bool:
        if self.general_knowledge and is_from_a_conversation(record):
            return False
        return record.kind == "lesson" or record.text not in self.conversation

    def _is_outdated(self, record: Record, own_scores: dict[int, float]) -> bool:
        """Whether the question is about the present, and the record's successor answers it at least as well."""
        if self.asked.view != "present" or not record.successor:
            return False
        return own_scores.get(record.id, 0) <= own_scores.get(record.successor, 0) + MARGIN[2]
