"""Decide which of a row's columns are fields of its task. A field is used or refused, and so is a near miss."""

import math
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.content import without_numpy
from rolltap.harness.tasks.readers.names import OWN_FIELDS, column_named, field_named, plain, split_named
from rolltap.harness.tasks.readers.rows import Row
from rolltap.harness.tasks.settings import TaskSettings

_IF_YOURS = "If the column is your own, name it in tasks.own_columns."

_NEEDS = {
    "workdir": ("image",),
    "requires": ("spec",),
    "test_names": ("tests", "test_command"),
    "test_report": ("tests", "test_command"),
    "header": ("theorem",),
    "function": ("spec",),
    "match": ("expected_answer",),
}
"""The fields that mean nothing without one of these others."""

_COMMON_WORDS = ("header", "function", "match")
"""Of those, the names that a user's function may well have a use of its own for."""

_MEANT_AS = {
    "tests": ("hiddentests", "unittests", "testcases", "testcode", "testfiles"),
    "test_command": ("testcmd", "testscript"),
    "asserts": ("assertions",),
    "expected_answer": ("expected", "expectedoutput", "expectedresult"),
}
"""What people call a field when they guess its name."""

_NOT_TYPOS = {"math", "march", "texts", "required", "projected", "images", "functions", "instructions", "solutions"}


def mapped_columns(data: Mapping[str, Any], settings: TaskSettings) -> dict[str, Any]:
    """Give the value of each field that `tasks.columns` names, or None if this row lacks its column."""
    columns = {field: column_named(name, data) for field, name in settings.columns.items()}
    return {field: None if column is None else data[column] for field, column in columns.items()}


def fields_given(row: Row) -> set[str]:
    """Name the fields that a row has a value for, in any spelling."""
    own = {plain(name) for name in row.settings.own_columns}
    named = {field_named(key) for key, value in row.data.items() if _is_value(key, value) and plain(key) not in own}
    mapped = set(_mapped_values(row))
    return {field for field in named | mapped if field}


def with_field_names(row: Row, fields: Collection[str]) -> dict[str, Any]:
    """Give a row's values for its reader: `fields` under their own names, and none of the user's own columns."""
    mapped = _mapped_values(row)
    sources = {plain(name) for name in row.settings.columns.values()}
    own = {plain(name) for name in row.settings.own_columns}
    values: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for key, value in row.data.items():
        field = field_named(key)
        if not _is_value(key, value) or plain(key) in own or field in mapped:
            continue
        if plain(key) in sources and key not in fields:
            continue
        name = field if field and field in fields else key
        if name in values and without_numpy(values[name]) != without_numpy(value):
            raise RolltapError(f"{row.place}: {spellings[name]!r} and {key!r} both give {name}. Keep one.")
        values[name] = value
        spellings[name] = key
    values |= mapped
    for name in ("split", "match"):
        if isinstance(values.get(name), str) and not values[name].strip():
            del values[name]
    return values


def _mapped_values(row: Row) -> dict[str, Any]:
    return {field: value for field, value in mapped_columns(row.data, row.settings).items() if _is_value(field, value)}


def _is_value(key: str, value: Any) -> bool:
    """Tell a value from an empty cell, which a table gives as null and pandas as NaN."""
    if isinstance(value, float) and math.isnan(value):
        return field_named(key) == "expected_answer"  # it may be a failed calculation, so its reader refuses it
    return value is not None


def refuse_unused(row: Row, fields: Collection[str]) -> None:
    """Refuse a column that its author would expect to count, and that a reader of `fields` would pass over."""
    sources = {plain(name) for name in row.settings.columns.values()}
    for key, value in row.data.items():
        value = without_numpy(value)
        if plain(key) in sources or (isinstance(value, str | list | dict) and not value):
            continue
        fault = _missing_requirement(key, row) if key in fields else _mistaken(key, value, row, fields)
        if fault:
            raise RolltapError(f"{row.place}: {key}: {fault} {_IF_YOURS}")


def _missing_requirement(field: str, row: Row) -> str | None:
    """Say what a field needs beside it, if the row or the settings lack that."""
    if field == "rubric" and not (row.settings.judge or row.reaches_user_code):
        return "it has no effect without tasks.judge."
    if field not in _NEEDS or (field in _COMMON_WORDS and row.reaches_user_code):
        return None
    if any(other in row.data for other in _NEEDS[field]):
        return None
    return f"it has no effect without {' or '.join(_NEEDS[field])}."


def _mistaken(key: str, value: Any, row: Row, fields: Collection[str]) -> str | None:
    """Say what is wrong with a column that is none of `fields`, if it seems meant as one."""
    field = field_named(key)
    may_be_the_users = field == "solution" or (field in _COMMON_WORDS and row.reaches_user_code)
    if field in OWN_FIELDS and not may_be_the_users:
        return "it has no effect in a row of HumanEval's, MBPP's or SWE-bench's kind."
    if field in ("test_list", "entry_point", "FAIL_TO_PASS") and "instruction" in fields and not row.reaches_user_code:
        return "it has no effect beside `instruction`. Put the tests in `asserts` or `tests`."
    if plain(key) == "input" and "instruction" in fields and not row.reaches_user_code:
        return "the agent would never see it. Put it into the instruction."
    if "split" in plain(key) and split_named(value) and "split" not in row.data:
        return f"it looks like the row's split. To use it as that, set tasks.columns.split = {key!r}."
    meant = _field_meant(plain(key), tuple(fields), only_typos=row.reaches_user_code)
    if meant == "split" and not split_named(value):
        return None
    if meant == "files" and isinstance(value, str) and not value.lstrip().startswith("{"):
        return None  # such as `file`, with the name of the row's source
    return f"this is not a field. Did you mean {meant}?" if meant else None


@lru_cache(maxsize=4096)
def _field_meant(name: str, fields: tuple[str, ...], *, only_typos: bool) -> str | None:
    """Find the field that a name nearly is. `only_typos` spares names that could be chosen on purpose."""
    if name in _NOT_TYPOS:
        return None
    for field in fields:
        if not only_typos and name in _MEANT_AS.get(field, ()):
            return field
        spelled = plain(field)
        if not _is_one_slip_from(name, spelled):
            continue
        is_variant = name.startswith(spelled) or spelled == f"{name}s"  # such as expected_answers, or solution2
        is_distinctive = "_" in field or field == "asserts" or sorted(name) == sorted(spelled)
        if field == "split" or (is_distinctive and not is_variant):
            return field
        is_numbered = name.startswith(spelled) and field in ("solution", "instruction", "image", "prompt", "code")
        if not only_typos and not is_numbered:
            return field
    return None


def _is_one_slip_from(name: str, field: str) -> bool:
    if len(field) < 4 or name[:1] != field[0] or abs(len(name) - len(field)) > 1:
        return False
    return SequenceMatcher(a=name, b=field).ratio() >= (0.8 if len(field) < 8 else 0.85)
