"""What the readers of task rows share."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.harness.tasks.content import without_numpy
from rolltap.harness.tasks.settings import TaskSettings

M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class Row:
    """One row of a task file. A reader gets it with its fields under their own names."""

    data: dict[str, Any]
    place: str
    number: int  # from 1
    folder: Path  # the file's, from which its relative paths count
    settings: TaskSettings
    for_function: bool = False  # the user's own function is the agent

    @property
    def reaches_user_code(self) -> bool:
        """Tell whether a function of the user's gets this row, and so may use any column."""
        return self.for_function or self.settings.has_reward_function

    def fields(self, kind: type[M]) -> M:
        """Validate the row as a model. A null counts as no value, since a table has every column in every row."""
        given = {key: without_numpy(value) for key, value in self.data.items() if value is not None}
        return validated(kind, given, self.place, self.folder)

    def python(self, source: str, key: str) -> ast.Module:
        with self.reading_python(key):
            return ast.parse(source)

    @contextmanager
    def reading_python(self, key: str) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except (SyntaxError, ValueError) as error:
            raise RolltapError(f"{self.place}: {key}: not valid Python: {error}") from error
        except (RecursionError, MemoryError):
            raise RolltapError(f"{self.place}: {key}: it is nested too deeply for Python to read") from None


def _passable(text: str) -> str:
    if "\0" in text or len(text.encode()) > 120_000:
        raise ValueError("agents get this as an argument, so it can hold no NUL character and at most 120 kB")
    return text


def _from_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if not re.search(r"['\"]\s+['\"]", value):  # numpy leaves the commas out, and Python would join the items
                return ast.literal_eval(value)  # pandas writes a cell's list as Python does
        raise ValueError(f"expected a list or an object, or its JSON text: {error}") from None


def _one_or_more(value: Any) -> Any:
    is_one = isinstance(value, str) and not re.match(r"""\s*\[\s*["'\]]""", value)
    return [value] if is_one else _from_json(value)


def _inside_workspace(files: dict[str, str | None]) -> dict[str, str | None]:
    for name, text in files.items():
        (name + (text or "")).encode()  # a JSON escape can spell half a surrogate pair
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
            raise ValueError(f"{name!r} is not a path inside the workspace")
        if any(len(part.encode()) > 255 for part in path.parts):
            raise ValueError(f"{name[:40]!r}… has a name of over 255 bytes")
        for parent in map(str, path.parents):
            if files.get(parent) is not None:
                raise ValueError(f"{parent!r} is both a file and a folder")
    return files


OrJson = BeforeValidator(_from_json)
"""A list or an object may be written as JSON text, as it must be in a CSV cell."""
Text = Annotated[str, Field(min_length=1), AfterValidator(_passable)]
Script = Annotated[str, AfterValidator(_passable)]
Texts = Annotated[list[str], OrJson]
OneOrMore = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_one_or_more)]
Files = Annotated[dict[str, str | None], OrJson, AfterValidator(_inside_workspace)]
