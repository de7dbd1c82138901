"""A task that arrives as one row, from a client of the rollout service."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.identity import with_digests
from rolltap.harness.tasks.load import added_verifiers, completed
from rolltap.harness.tasks.readers.fields import fields_given
from rolltap.harness.tasks.readers.formats import ADDITIONS, FORMATS, task_of
from rolltap.harness.tasks.readers.rows import Row
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.verifiers.base import Verifier

INLINE = "the inline task"
"""Its `place`."""

# A list of what may pass, so that a new format that reads the host's files is refused until it is added here.
_SELF_CONTAINED = {
    *("instruction", "entry_point", "test_list"),
    *("theorem", "spec", "asserts", "tests", "test_command", "expected_answer"),
}


class InlineTasks:
    def __init__(self, settings: TaskSettings) -> None:
        self._settings = settings

    @cached_property
    def _added(self) -> list[Verifier]:
        return added_verifiers(self._settings)

    def read(self, row: Mapping[str, Any]) -> Task:
        """As a row of the config's task file would be read, with the verifiers that the config adds."""
        inline = Row(dict(row), INLINE, 1, Path(), self._settings)
        given = fields_given(inline)
        for key in (*FORMATS, *ADDITIONS):
            if key not in _SELF_CONTAINED and key in given:
                raise RolltapError(
                    f"{INLINE}: {key}: it would use an image or files of this machine. Put it in the config's tasks."
                )
        task = with_digests(task_of(inline))
        return completed(task, self._added, self._settings)
