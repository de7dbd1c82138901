"""The names of a task's fields and splits, and how a user's spelling of one is recognised."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from rolltap.harness.tasks.base import Split

COMMON_FIELDS = ("task_id", "id", "split", "rubric")
OWN_FIELDS = (
    *("instruction", "files", "setup", "setup_script", "image", "workdir", "protected", "forbidden", "allowed"),
    *("solution", "solution_files", "solution_script"),
    *("theorem", "header", "spec", "requires", "function", "asserts", "expected_answer", "match"),
    *("tests", "test_command", "test_names", "test_report"),
)
"""The fields of a row that has an `instruction`. `ADDITIONS` in formats.py says how to add one."""
FUNCTION_FIELDS = (
    *("prompt", "entry_point", "canonical_solution", "test"),  # HumanEval
    *("text", "code", "test_list", "challenge_test_list", "test_setup_code", "test_imports"),  # MBPP
    *("base_input", "plus_input", "atol", "contract", "assertion"),  # EvalPlus
)
SWEBENCH_FIELDS = (
    *("instance_id", "repo", "base_commit", "problem_statement", "patch", "test_patch"),
    *("FAIL_TO_PASS", "PASS_TO_PASS", "version", "eval_script", "image", "image_name", "allowed"),
)
FIELDS = tuple(dict.fromkeys((*COMMON_FIELDS, *OWN_FIELDS, *FUNCTION_FIELDS, *SWEBENCH_FIELDS)))

_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev", "development"), "validation"),
    **dict.fromkeys(("heldout", "holdout", "test", "testing", "eval", "evaluation"), "heldout"),
}


@lru_cache(maxsize=4096)
def plain(name: object) -> str:
    """Reduce a name to what its spellings share: `Task ID`, `taskId` and `task-id` all give `taskid`."""
    text = unicodedata.normalize("NFKC", str(name)).strip().casefold()
    return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", "", text)


_FIELDS = {plain(field): field for field in FIELDS}


def field_named(name: object) -> str | None:
    return _FIELDS.get(plain(name))


def split_named(name: object) -> Split | None:
    return _SPLITS.get(plain(name)) if isinstance(name, str) else None


def column_named(name: str, columns: Iterable[str]) -> str | None:
    """Find a column by its name, in any spelling. The exact one comes first."""
    alike = [column for column in columns if plain(column) == plain(name)]
    return name if name in alike else next(iter(alike), None)
