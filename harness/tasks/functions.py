"""Tasks that ask for a Python function: HumanEval's rows, MBPP's, and a user's own with `asserts`."""

import ast
import builtins
from dataclasses import replace
from functools import partial

from pydantic import AliasChoices, BaseModel, Field, StrictInt

from rolltap.harness.replies import python_file
from rolltap.harness.tasks.base import AnswerFile, Split, Task
from rolltap.harness.tasks.rows import Row, Text, Texts
from rolltap.traces.errors import RolltapError
from rolltap.verifiers.base import Submission
from rolltap.verifiers.functions.verifier import SOLUTION_FILE, FunctionTests

SECONDS = 30


class _HumanEval(BaseModel):
    task_id: Text
    prompt: str
    entry_point: str = Field(pattern=r"^\w+$")
    test: str
    canonical_solution: str | None = None


class _Mbpp(BaseModel):
    task_id: StrictInt | Text
    text: Text = Field(validation_alias=AliasChoices("text", "prompt"))
    code: str = ""
    test_list: Texts = Field(min_length=1)
    test_setup_code: str = ""
    test_imports: Texts = []


class _Asserts(BaseModel):
    asserts: Texts = Field(min_length=1)
    setup: str = ""


def _answer_file(start: str = "") -> AnswerFile:
    return AnswerFile(SOLUTION_FILE, partial(python_file, start))


def humaneval_task(row: Row) -> Task:
    fields = row.fields(_HumanEval)
    row.python(fields.prompt, "prompt")
    row.python(fields.test, "test")
    name, seconds = fields.entry_point, row.settings.seconds or SECONDS
    return Task(
        fields.task_id,
        f"Complete the function {name} in {SOLUTION_FILE}. The file now reads:\n\n{fields.prompt}",
        files={SOLUTION_FILE: fields.prompt},
        verifiers=(FunctionTests(fields.prompt, (name,), (f"{fields.test}\ncheck({name})",), seconds),),
        answer_file=_answer_file(fields.prompt),
        reference=Submission(answer=fields.canonical_solution) if fields.canonical_solution else None,
    )


def mbpp_task(row: Row) -> Task:
    fields = row.fields(_Mbpp)
    given, *tests = (text.replace("\r\n", "\n") for text in (fields.test_setup_code, *fields.test_list))
    reference = row.python(fields.code, "code").body
    imports = [node for node in reference if isinstance(node, ast.Import | ast.ImportFrom)]
    setup = "\n".join([*fields.test_imports, *map(ast.unparse, imports)])
    defined = {node.name for node in reference if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    tree, imported = row.python("\n".join([given, *tests]), "test_list"), _bound(row.python(setup, "test_imports"))
    names = _needed(tree, imported, defined, row, "test_list")
    setup = setup if _used(tree) & imported - defined else ""
    return Task(
        str(fields.task_id),
        f"{fields.text}\nPut it in {SOLUTION_FILE}. It must pass this test:\n{fields.test_list[0]}",
        verifiers=(FunctionTests(setup, names, tuple(tests), row.settings.seconds or SECONDS, given),),
        answer_file=_answer_file(),
        reference=Submission(answer=fields.code) if fields.code else None,
        split=_mbpp_split(str(fields.task_id)),
    )


def with_asserts(task: Task, row: Row) -> Task:
    """A function that the starting file defines is the solution's, even if the setup or Python has that name."""
    fields, start = row.fields(_Asserts), task.files.get(SOLUTION_FILE) or ""
    tree = row.python("\n".join(fields.asserts), "asserts")
    defined = {line[4:].partition("(")[0].strip() for line in start.split("\n") if line.startswith("def ")}
    names = _needed(tree, _bound(row.python(fields.setup, "setup")), defined, row, "asserts")
    tests = FunctionTests(fields.setup, names, tuple(fields.asserts), row.settings.seconds or SECONDS)
    return replace(task, verifiers=(*task.verifiers, tests), answer_file=task.answer_file or _answer_file(start))


def _needed(tests: ast.AST, provided: set[str], defined: set[str], row: Row, key: str) -> tuple[str, ...]:
    """The solution supplies only what the tests lack, so it cannot swap `math` or `set` under them."""
    if names := sorted(_used(tests) - ((_bound(tests) | provided | set(dir(builtins))) - defined)):
        return tuple(names)
    raise RolltapError(f"{row.place}: {key}: the tests use nothing of the solution's")


def _used(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _bound(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case (
                ast.Name(id=name, ctx=ast.Store())
                | ast.arg(arg=name)
                | ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.ExceptHandler(name=str(name))
            ):
                names.add(name)
            case ast.alias(name=name, asname=alias):
                names.add(alias or name.partition(".")[0])
    return names


def _mbpp_split(task_id: str) -> Split | None:
    """As published. The first ten were set aside for prompts, and train here."""
    if not task_id.isdecimal() or (number := int(task_id[:9])) > 974:
        return None
    return "heldout" if 11 <= number <= 510 else "validation" if 511 <= number <= 600 else "train"
