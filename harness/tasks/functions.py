"""Tasks that ask for a Python function: HumanEval's rows, MBPP's, and a user's own with `asserts`."""

import ast
import builtins
import re
import symtable
from dataclasses import replace
from functools import partial

from pydantic import AliasChoices, BaseModel, Field, StrictInt

from rolltap.harness.replies import python_file
from rolltap.harness.tasks.base import AnswerFile, Split, Task
from rolltap.harness.tasks.rows import OneOrMore, Row, Text, Texts
from rolltap.traces.errors import RolltapError
from rolltap.verifiers.base import Submission
from rolltap.verifiers.functions.verifier import SOLUTION_FILE, FunctionTests

SECONDS = 30

_BUILTINS = frozenset(dir(builtins))
_DEFINED = re.compile(r"^(?:def|class) +(\w+)", re.MULTILINE)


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
    asserts: OneOrMore = Field(min_length=1)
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
    used, bound = _globals("\n".join([given, *tests]), row, "test_list")
    imported = _globals(setup, row, "test_imports")[1]
    names = _needed(used, bound | imported, defined, row, "test_list")
    setup = setup if used & imported - defined else ""
    return Task(
        str(fields.task_id),
        f"{fields.text}\nPut it in {SOLUTION_FILE}. It must pass this test:\n{fields.test_list[0]}",
        verifiers=(FunctionTests(setup, names, tuple(tests), row.settings.seconds or SECONDS, given),),
        answer_file=_answer_file(),
        reference=Submission(answer=fields.code) if fields.code else None,
        split=_mbpp_split(str(fields.task_id)),
    )


def with_asserts(task: Task, row: Row) -> Task:
    """A function that the starting file defines is the solution's, even if the setup or Python has that name.

    So is one of Python's names that the reference solution defines.
    """
    fields, start = row.fields(_Asserts), task.files.get(SOLUTION_FILE) or ""
    answer_file, reference = task.answer_file or _answer_file(start), task.reference or Submission()
    with row.reading_python("asserts"):
        for test in fields.asserts:
            compile(test, "asserts", "exec")
    used, bound = _globals("\n".join(fields.asserts), row, "asserts")
    bound |= _globals(fields.setup, row, "setup")[1]
    defined = {line[4:].partition("(")[0].strip() for line in start.split("\n") if line.startswith("def ")}
    solved = f"{python_file(start, reference.answer or '')}\n{reference.files.get(SOLUTION_FILE) or ''}"
    defined |= {*_DEFINED.findall(solved)} & _BUILTINS - bound
    names = _needed(used, bound, defined, row, "asserts")
    _require_checks(fields, {*names, *bound}, row)
    tests = FunctionTests(fields.setup, names, tuple(fields.asserts), row.settings.seconds or SECONDS)
    return replace(task, verifiers=(*task.verifiers, tests), answer_file=answer_file)


def _require_checks(fields: _Asserts, known: set[str], row: Row) -> None:
    """Refuses statements that look like tests, and that no solution could fail."""
    tree = row.python("\n".join(fields.asserts), "asserts")
    for node in tree.body:
        inner = list(ast.walk(node))
        idle = next((n for n in inner if isinstance(n, ast.Expr) and isinstance(n.value, ast.Compare)), None)
        if idle and not any(isinstance(n, ast.Try | ast.With) for n in inner):  # those may expect it to raise
            raise RolltapError(f"{row.place}: asserts: `{ast.unparse(idle)[:80]}` tests nothing. Put `assert` first.")
        names = {name.id for name in inner if isinstance(name, ast.Name)}
        if isinstance(node, ast.Assert) and names and not names & known:
            raise RolltapError(
                f"{row.place}: asserts: `{ast.unparse(node)[:80]}` uses nothing of the solution's. If that replaces "
                f"one of Python's names, define it in the starting {SOLUTION_FILE} or in `solution`."
            )
    if not re.search(r"assert|raise", "\n".join([fields.setup, *fields.asserts])):
        raise RolltapError(f"{row.place}: asserts: nothing in them or in `setup` asserts or raises")


def _needed(used: set[str], provided: set[str], defined: set[str], row: Row, key: str) -> tuple[str, ...]:
    """The solution supplies only what the tests lack, so it cannot swap `math` or `set` under them."""
    if names := sorted(used - ((provided | _BUILTINS) - defined)):
        return tuple(names)
    raise RolltapError(f"{row.place}: {key}: the tests use nothing of the solution's")


def _globals(source: str, row: Row, key: str) -> tuple[set[str], set[str]]:
    """The global names that the code reads, and those that it binds."""
    with row.reading_python(key):
        tables = [top := symtable.symtable(source, key, "exec")]
    used, bound = set[str](), set[str]()
    for table in tables:
        tables += table.get_children()
        symbols = [symbol for symbol in table.get_symbols() if table is top or symbol.is_global()]
        used |= {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
        bound |= {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    return used, bound


def _mbpp_split(task_id: str) -> Split | None:
    """As published. The first ten were set aside for prompts, and train here."""
    if not task_id.isdecimal() or (number := int(task_id[:9])) > 974:
        return None
    return "heldout" if 11 <= number <= 510 else "validation" if 511 <= number <= 600 else "train"
