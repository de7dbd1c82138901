"""Read the extra tests of HumanEval+ and MBPP+.

EvalPlus's own files list inputs, on which a solution must agree with the reference. Its files in the original layouts,
which are also the hub's, hold the same inputs in a generated script.
"""

import ast
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.readers.rows import OrJson, Row
from rolltap.verifiers.functions.differential import Oracle
from rolltap.verifiers.functions.workers import Comparison

_Calls = Annotated[list[list[Any]], BeforeValidator(lambda calls: calls or []), OrJson]  # Mbpp/793 has {} for none


class _Inputs(BaseModel):
    base_input: _Calls = []
    plus_input: _Calls = []
    atol: float = Field(default=0, ge=0, allow_inf_nan=False)


_HUMANEVAL_ORACLES: dict[str, Oracle] = {"find_zero": "root"}
_MBPP_ORACLES: dict[str, Oracle] = {
    "Diff": "same_set",
    "common_in_nested_lists": "same_set",
    "extract_singly": "same_set",
    "find_char_long": "same_set",
    "find_dissimilar": "same_set",
    "intersection_array": "same_set",
    "larg_nnum": "same_set",
    "similar_elements": "same_set",
    "check_str": "is_match",
    "text_match_three": "is_match",
    "text_starta_endb": "is_match",
    "digit_distance_nums": "digit_distance",
    "surface_Area": "pyramid_area",
}


def _unchanged(value: Any) -> Any:
    return value


def _list_of_tuples(value: Any) -> Any:
    return [tuple(item) for item in value]


def _tuple_of_tuples(value: Any) -> Any:
    return tuple(tuple(item) if isinstance(item, list) else item for item in value)


def _tuples_throughout(value: Any) -> Any:
    return tuple(map(_tuples_throughout, value)) if isinstance(value, list) else value


def _dict_of_tuples(value: Any) -> Any:
    return {key: tuple(item) for key, item in value.items()}


def _list_of_sets(value: Any) -> Any:
    return [set(item) if item and isinstance(item, list) else {} for item in value]


_MBPP_TYPES: dict[tuple[Callable[[Any], Any], ...], set[int]] = {
    (tuple,): {
        2, 116, 132, 143, 222, 261, 273, 394, 399, 421, 424, 429, 470, 560, 579, 596, 616, 630, 726, 740, 744, 809,
    },
    (tuple, _unchanged): {250, 307, 405, 446, 617, 720, 763, 808},
    (_unchanged, tuple): {106, 750},
    (_list_of_tuples,): {63, 64, 70, 94, 120, 237, 272, 299, 400, 409, 417, 438, 473, 614, 780},
    (_list_of_tuples, _unchanged): {75, 413, 444, 753},
    (_tuple_of_tuples,): {259, 278, 401, 445},
    (_tuples_throughout,): {580, 615, 791},
    (_dict_of_tuples, _unchanged): {722},
    (_list_of_sets,): {115},
    (float, complex): {124},
    (complex,): {252},
}  # fmt: skip
"""The tasks of MBPP+ whose arguments JSON cannot hold, by how each is restored. The last way serves for the rest."""

_SCRIPT = re.compile(
    r"""(?P<helpers>.*?)
    (?P<check>^def\ check\(candidate\):\n)?
    ^\ *inputs\ =\ (?P<inputs>[^\n]+)\n
    (\ *results\ =\ (?P<results>[^\n]+)\n)?
    \ *for\ i,\ (\(inp,\ exp\)\ in\ enumerate\(zip\(inputs,\ results\)\)|inp\ in\ enumerate\(inputs\)):\n
    \ *(assertion\((?P<function>\w+)\(\*inp\),\ (exp|ref_func\(\*inp\)),\ (?P<atol>NUMBER)\)
       |assert\ _poly\(\*candidate\(\*inp\),\ inp\)\ <=\ (?P<root_atol>NUMBER))
    \s*""".replace("NUMBER", r"\d+(\.\d+)?(e-\d+)?"),
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
_ASSERTION_NAMES = {"out", "exp", "atol", "exact_match", "is_floats", "np", "set", "isinstance", "bool"}


def mbpp_number(task_id: str) -> int | None:
    """Return the number in an id such as Mbpp/2."""
    found = re.fullmatch(r"Mbpp/([0-9]{1,9})", task_id)
    return int(found[1]) if found else None


def has_inputs(row: Row) -> bool:
    return any(row.data.get(key) is not None for key in ("base_input", "plus_input"))


def input_comparisons(row: Row, task_id: str, entry_point: str, reference: str | None) -> dict[str, Comparison]:
    """Read a row's `base_input` and `plus_input`, each as a comparison with the reference."""
    fields = row.fields(_Inputs)
    if not reference:
        raise RolltapError(f"{row.place}: canonical_solution: it is needed, to tell the right result for each input")
    row.python(reference, "canonical_solution")
    number = mbpp_number(task_id)
    oracles = _HUMANEVAL_ORACLES if number is None else _MBPP_ORACLES
    comparisons = {}
    for key, calls in (("base_input", fields.base_input), ("plus_input", fields.plus_input)):
        try:
            inputs = repr(_with_python_types(calls, number))
        except (TypeError, ValueError, AttributeError) as error:
            raise RolltapError(f"{row.place}: {key}: the arguments do not fit {task_id}: {error}") from error
        if calls:
            oracle = oracles.get(entry_point, "equal")
            comparisons[key] = Comparison(entry_point, reference, inputs, oracle=oracle, tolerance=fields.atol)
    if not comparisons:
        raise RolltapError(f"{row.place}: base_input: neither it nor plus_input has an input")
    return comparisons


def _with_python_types(calls: list[list[Any]], number: int | None) -> list[list[Any]]:
    ways = next((ways for ways, numbers in _MBPP_TYPES.items() if number in numbers), None)
    if not ways:
        return calls
    last = len(ways) - 1
    return [[ways[min(place, last)](value) for place, value in enumerate(arguments)] for arguments in calls]


def script_comparisons(
    row: Row, script: str, reference: str | None, entry_point: str | None = None
) -> dict[str, Comparison]:
    """Read a script that EvalPlus generated as a comparison. Any other script gives none, and is run as it is.

    The generated ones are not, since they depart from EvalPlus's own verdicts: those of Mbpp/737, 787 and 794 assert
    nothing, that of HumanEval/32 fails every solution, and none limits a call's time. `entry_point` is HumanEval's.
    """
    parts = _SCRIPT.fullmatch(script.replace("\r\n", "\n"))
    if not parts or not reference or bool(parts["check"]) != bool(entry_point):
        return {}
    if not all(map(_is_generated_helper, row.python(parts["helpers"], "test").body)):
        return {}
    name = entry_point or parts["function"]
    if not name:
        return {}
    oracles = _HUMANEVAL_ORACLES if entry_point else _MBPP_ORACLES
    comparison = Comparison(
        entry_point=name,
        reference=reference,
        inputs=parts["inputs"],
        results=parts["results"],
        oracle=oracles.get(name, "equal"),
        tolerance=float(parts["atol"] or parts["root_atol"]),
    )
    return {"test": comparison}


def _is_generated_helper(node: ast.stmt) -> bool:
    if isinstance(node, ast.FunctionDef) and node.name == "assertion":
        return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)} <= _ASSERTION_NAMES
    return isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef)
