"""Tasks that ask for a Python function: HumanEval's rows, MBPP's, EvalPlus's, and a user's own with `asserts`."""

import ast
import builtins
import re
import symtable
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pydantic import AliasChoices, BaseModel, Field, StrictInt

from rolltap.core.errors import RolltapError
from rolltap.harness.reply_parsing import python_file
from rolltap.harness.tasks.base import AnswerFile, Split, Task
from rolltap.harness.tasks.content import without_numpy
from rolltap.harness.tasks.readers import evalplus
from rolltap.harness.tasks.readers.rows import OneOrMore, Row, Text, Texts
from rolltap.verifiers.base import Submission
from rolltap.verifiers.functions.verifier import SOLUTION_FILE, FunctionTests
from rolltap.verifiers.functions.workers import Comparison

SECONDS = 30
COMPARISON_SECONDS = 900  # each call has its own limit, and this includes the reference's time

_BUILTINS = frozenset(dir(builtins))
_DEFINED = re.compile(r"^(?:def|class) +(\w+)", re.MULTILINE)
_NAMES_TESTS = re.compile(r"(?<![a-z])(unit)?(test|assert|assertion|check)(case)?s?(?![a-z])", re.IGNORECASE)
_HOLDS_TESTS = re.compile(r"assert|\w\(|^\s*[\[{]\s*[^\s\]}]")


class _HumanEval(BaseModel):
    task_id: Text
    prompt: str
    entry_point: str = Field(pattern=r"^\w+$")
    canonical_solution: str | None = None
    test: str = ""
    test_list: Texts = []
    challenge_test_list: Texts = []


class _Mbpp(BaseModel):
    task_id: StrictInt | Text
    text: Text = Field(validation_alias=AliasChoices("text", "prompt"))
    code: str = ""
    test_list: Texts = Field(min_length=1)
    challenge_test_list: Texts = []
    test: str = ""
    test_setup_code: str = ""
    test_imports: Texts = []


class _Asserts(BaseModel):
    asserts: OneOrMore = Field(min_length=1)
    setup: str = ""


class _Globals(NamedTuple):
    used: set[str]
    bound: set[str]


def _answer_file(start: str = "") -> AnswerFile:
    return AnswerFile(SOLUTION_FILE, partial(python_file, start))


def humaneval_task(row: Row) -> Task:
    """Read a row that has an `entry_point`: HumanEval's, or that of HumanEval+ or MBPP+ in EvalPlus's own layout."""
    fields = row.fields(_HumanEval)
    name = fields.entry_point
    row.python(fields.prompt, "prompt")
    reference = python_file(fields.prompt, fields.canonical_solution) if fields.canonical_solution else None
    read = {*_HumanEval.model_fields}
    if evalplus.has_inputs(row):
        read |= {"base_input", "plus_input"}
        comparisons = evalplus.input_comparisons(row, fields.task_id, name, reference)
    else:
        comparisons = evalplus.script_comparisons(row, fields.test, reference, entry_point=name)
    if "base_input" in comparisons:  # it holds the original tests, which `test` or `assertion` only repeats
        read.add("assertion")
    _refuse_other_tests(row, read)

    tests = [*fields.test_list, *fields.challenge_test_list]
    row.python("\n".join(tests), "test_list")
    if fields.test and not comparisons.keys() & {"base_input", "test"}:
        script = f"{fields.test}\ncheck({name})"
        if "check" not in _globals(f"{fields.prompt}\n{fields.test}", row, "test").bound:
            raise RolltapError(f"{row.place}: test: it defines no check(candidate), which is what would be called")
        _require_called(script, row)
        tests.insert(0, script)
    if not tests and not comparisons:
        raise RolltapError(f"{row.place}: test: a row with an entry_point needs this, or base_input")

    verifier = FunctionTests(fields.prompt, (name,), tuple(tests), _seconds(row, comparisons), comparisons=comparisons)
    task = Task(
        task_id=fields.task_id,
        instruction=f"Complete the function {name} in {SOLUTION_FILE}. The file now reads:\n\n{fields.prompt}",
        files={SOLUTION_FILE: fields.prompt},
        verifiers=(verifier,),
        answer_file=_answer_file(fields.prompt),
        reference=Submission(answer=fields.canonical_solution) if fields.canonical_solution else None,
    )
    return _as_mbpp(task, fields.prompt)


def _as_mbpp(task: Task, prompt: str) -> Task:
    """Give a task of MBPP+, whose prompt is a docstring that ends in a test, MBPP's own instruction and split."""
    number = evalplus.mbpp_number(task.task_id)
    if number is None:
        return task
    task = replace(task, split=_mbpp_split(str(number)))
    parts = re.fullmatch(r'"""\n(.+?)\n(assert .+?)\n"""\s*', prompt, re.DOTALL)
    if not parts:
        return task
    return replace(task, instruction=_mbpp_instruction(*parts.groups()), files={}, answer_file=_answer_file())


def mbpp_task(row: Row) -> Task:
    """Read a row that has a `test_list`: MBPP's, full or sanitised, or that of MBPP+ with its script in `test`."""
    fields = row.fields(_Mbpp)
    _refuse_other_tests(row, read={*_Mbpp.model_fields})
    tests = [*fields.test_list, *fields.challenge_test_list]
    comparisons = evalplus.script_comparisons(row, fields.test, fields.code)
    if fields.test and not comparisons:
        _require_called(fields.test, row)
        tests.append(fields.test)
    tests = [test.replace("\r\n", "\n") for test in tests]
    given = fields.test_setup_code.replace("\r\n", "\n")

    reference = row.python(fields.code, "code").body
    imports = [node for node in reference if isinstance(node, ast.Import | ast.ImportFrom)]
    setup = "\n".join([*fields.test_imports, *map(ast.unparse, imports)])
    defined = {node.name for node in reference if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    used, bound = _globals("\n".join([given, *tests]), row, "test_list")
    used |= {comparison.entry_point for comparison in comparisons.values()}
    imported = _globals(setup, row, "test_imports").bound
    names = _needed(used, provided=bound | imported, defined=defined, row=row, key="test_list")
    if used.isdisjoint(imported - defined):
        setup = ""
    return Task(
        task_id=str(fields.task_id),
        instruction=_mbpp_instruction(fields.text, fields.test_list[0]),
        verifiers=(FunctionTests(setup, names, tuple(tests), _seconds(row, comparisons), given, comparisons),),
        answer_file=_answer_file(),
        reference=Submission(answer=fields.code) if fields.code else None,
        split=_mbpp_split(str(fields.task_id)),
    )


def _mbpp_instruction(text: str, first_test: str) -> str:
    return f"{text}\nPut it in {SOLUTION_FILE}. It must pass this test:\n{first_test}"


def _seconds(row: Row, comparisons: Mapping[str, Comparison]) -> float:
    return row.settings.seconds or (COMPARISON_SECONDS if comparisons else SECONDS)


def _refuse_other_tests(row: Row, read: set[str]) -> None:
    """Refuse a row with tests in a column that its format does not read, since a wrong solution might pass the rest."""
    for key, value in row.data.items():
        value = without_numpy(value)
        if key in read or key in row.settings.columns.values() or value in (None, "", [], {}):
            continue
        is_code_or_cases = isinstance(value, list | dict) or (isinstance(value, str) and _HOLDS_TESTS.search(value))
        if key in ("base_input", "plus_input") or (_NAMES_TESTS.search(str(key)) and is_code_or_cases):
            raise RolltapError(
                f"{row.place}: {key}: a row of HumanEval's or MBPP's kind would be scored without this. "
                "Move its tests to `test_list`. If the column is your own, name it in tasks.own_columns."
            )


def _require_called(script: str, row: Row) -> None:
    """Refuse a script with a test function or class that nothing runs, as one written for pytest has."""
    used = _globals(script, row, "test").used
    for name in _DEFINED.findall(script):
        if name.lower().startswith(("test", "check")) and name not in used:
            raise RolltapError(f"{row.place}: test: nothing calls {name}, so its tests would not run")


def with_asserts(task: Task, row: Row) -> Task:
    """Add the verifier for a row's `asserts`.

    A function that the starting file defines is the solution's, even if the setup or Python has that name. So is one
    of Python's names that the reference solution defines.
    """
    fields = row.fields(_Asserts)
    with row.reading_python("asserts"):
        for test in fields.asserts:
            compile(test, "asserts", "exec")
    used, bound = _globals("\n".join(fields.asserts), row, "asserts")
    bound |= _globals(fields.setup, row, "setup").bound

    start = task.files.get(SOLUTION_FILE) or ""
    reference = task.reference or Submission()
    solved = python_file(start, reference.answer or "") + "\n" + (reference.files.get(SOLUTION_FILE) or "")
    in_start = {line[4:].partition("(")[0].strip() for line in start.split("\n") if line.startswith("def ")}
    shadowed_builtins = set(_DEFINED.findall(solved)) & (_BUILTINS - bound)
    names = _needed(used, provided=bound, defined=in_start | shadowed_builtins, row=row, key="asserts")
    _require_checks(fields, {*names, *bound}, row)

    tests = FunctionTests(fields.setup, names, tuple(fields.asserts), row.settings.seconds or SECONDS)
    return replace(task, verifiers=(*task.verifiers, tests), answer_file=task.answer_file or _answer_file(start))


def _require_checks(fields: _Asserts, known: set[str], row: Row) -> None:
    """Refuse statements that look like tests, and that no solution could fail."""
    tree = row.python("\n".join(fields.asserts), "asserts")
    for node in tree.body:
        inner = list(ast.walk(node))
        idle = next((n for n in inner if isinstance(n, ast.Expr) and isinstance(n.value, ast.Compare)), None)
        may_expect_error = any(isinstance(n, ast.Try | ast.With) for n in inner)
        if idle and not may_expect_error:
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
    """List the names that the tests take from the solution: only those they lack, so it cannot swap `math` or `set`."""
    available = (provided | _BUILTINS) - defined
    names = sorted(used - available)
    if not names:
        raise RolltapError(f"{row.place}: {key}: the tests use nothing of the solution's")
    return tuple(names)


def _globals(source: str, row: Row, key: str) -> _Globals:
    """Find the global names that the code reads, and those that it binds."""
    with row.reading_python(key):
        top = symtable.symtable(source, key, "exec")
    tables = [top]
    used: set[str] = set()
    bound: set[str] = set()
    for table in tables:
        tables += table.get_children()
        symbols = [symbol for symbol in table.get_symbols() if table is top or symbol.is_global()]
        used |= {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
        bound |= {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    return _Globals(used, bound)


def _mbpp_split(task_id: str) -> Split | None:
    """Return a task's split as MBPP publishes it. The first ten were set aside for prompts, and train here."""
    if not task_id.isdecimal():
        return None
    number = int(task_id[:9])
    if 11 <= number <= 510:
        return "heldout"
    if 511 <= number <= 600:
        return "validation"
    return "train" if number <= 974 else None
