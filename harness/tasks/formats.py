"""One row of a task file to a task: HumanEval's rows, MBPP's, or a user's own."""

import ast
import builtins
import warnings
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, BaseModel, Field, StrictInt, field_validator

from rolltap.harness.tasks.base import Split, Task
from rolltap.traces.errors import RolltapError
from rolltap.traces.settings import validated
from rolltap.verifiers.function_tests import SOLUTION_FILE, FunctionTests


def _passable(text: str) -> str:
    if "\0" in text or len(text.encode()) > 120_000:
        raise ValueError("agents get this as an argument, so it can hold no NUL character and at most 120 kB")
    return text


_Text = Annotated[str, Field(min_length=1), AfterValidator(_passable)]


class _HumanEval(BaseModel):
    task_id: _Text
    prompt: str
    entry_point: str = Field(pattern=r"^\w+$")
    test: str


class _Mbpp(BaseModel):
    task_id: StrictInt | _Text
    text: _Text = Field(validation_alias=AliasChoices("text", "prompt"))
    code: str = ""
    test_list: list[str] = Field(min_length=1)
    test_setup_code: str = ""
    test_imports: list[str] = []


class _Own(BaseModel):
    instruction: _Text
    task_id: StrictInt | _Text | None = Field(default=None, validation_alias=AliasChoices("task_id", "id"))
    files: dict[str, str | None] = {}
    split: Split | None = None

    @field_validator("files")
    @classmethod
    def _inside_workspace(cls, files: dict[str, str | None]) -> dict[str, str | None]:
        for name, text in files.items():
            (name + (text or "")).encode()  # a JSON escape can spell half a surrogate pair
            path = PurePosixPath(name)
            if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
                raise ValueError(f"{name!r} is not a path inside the workspace")
            if clash := next((parent for parent in path.parents if files.get(str(parent)) is not None), None):
                raise ValueError(f"{str(clash)!r} is both a file and a folder")
        return files


def _parsed(source: str, place: str, key: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise RolltapError(f"{place}: {key}: not valid Python: {error}") from error


def _humaneval(row: dict[str, Any], place: str, _number: int) -> Task:
    fields = validated(_HumanEval, row, place)
    _parsed(fields.prompt, place, "prompt")
    _parsed(fields.test, place, "test")
    tests = FunctionTests(fields.prompt, (fields.entry_point,), f"{fields.test}\ncheck({fields.entry_point})")
    return Task(
        fields.task_id,
        f"Complete the function {fields.entry_point} in {SOLUTION_FILE}. The file now reads:\n\n{fields.prompt}",
        files={SOLUTION_FILE: fields.prompt},
        verifiers=(tests,),
        answer_file=SOLUTION_FILE,
        data=row,
    )


def _mbpp(row: dict[str, Any], place: str, _number: int) -> Task:
    fields = validated(_Mbpp, row, place)
    tests = "\n".join([fields.test_setup_code, *fields.test_list]).replace("\r\n", "\n")
    reference = _parsed(fields.code, place, "code").body
    imports = [node for node in reference if isinstance(node, ast.Import | ast.ImportFrom)]
    setup = "\n".join([*fields.test_imports, *map(ast.unparse, imports)])
    defined = {node.name for node in reference if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    test_tree = _parsed(tests, place, "test_list")
    used = {node.id for node in ast.walk(test_tree) if isinstance(node, ast.Name)}
    own = _bound(test_tree) | _bound(_parsed(setup, place, "test_imports")) | set(dir(builtins))
    # The solution supplies only what the tests lack, so it cannot swap `math` or `set` under them.
    names = sorted(used - (own - defined))
    if not names:
        raise RolltapError(f"{place}: test_list: the tests use nothing of the solution's")
    return Task(
        str(fields.task_id),
        f"{fields.text}\nPut it in {SOLUTION_FILE}. It must pass this test:\n{fields.test_list[0]}",
        verifiers=(FunctionTests(setup if used & _bound(ast.parse(setup)) - defined else "", tuple(names), tests),),
        answer_file=SOLUTION_FILE,
        split=_mbpp_split(fields.task_id),
        data=row,
    )


def _bound(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.FunctionDef(name=name):
                names.add(name)
            case ast.alias(name=name, asname=alias):
                names.add(alias or name.partition(".")[0])
    return names


def _mbpp_split(task_id: int | str) -> Split | None:
    """As published. The first ten were set aside for prompts, and train here."""
    if isinstance(task_id, str) or task_id > 974:
        return None
    return "heldout" if 11 <= task_id <= 510 else "validation" if 511 <= task_id <= 600 else "train"


def _own(row: dict[str, Any], place: str, number: int) -> Task:
    fields = validated(_Own, row, place)
    task_id = str(number if fields.task_id is None else fields.task_id)
    return Task(task_id, fields.instruction, fields.files, split=fields.split, data=row)


FORMATS: dict[str, Callable[[dict[str, Any], str, int], Task]] = {
    "instruction": _own,
    "entry_point": _humaneval,
    "test_list": _mbpp,
}
"""By the field that tells a format. Each takes the row, its place for errors, and its number from 1."""
