"""Give a command a flag for each of the filters."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_type_hints

from typer import Option

from rolltap.core.errors import RolltapError
from rolltap.traces.query.filters import CHOICES, Filter, read_filter

_METAVARS = {"step": "N", "weight_version": "N", "min_reward": "X", "max_reward": "X", "older_than": "AGE"}


def _parameter(name: str, hint: Any) -> inspect.Parameter:
    text = get_args(hint)[1].description
    if name in CHOICES:
        text += f": {', '.join(CHOICES[name])}."
    option = Option(help=text, metavar=_METAVARS.get(name, "TEXT"), rich_help_panel="Filters")
    kind: Any = Annotated[list[str] | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)


def filtered(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, a `Filter`, by a flag for each of its fields."""
    hints = get_type_hints(Filter, include_extras=True)

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        flags = {name: arguments.pop(name) for name in hints}
        command(_filter_of(flags), **arguments)

    _, *parameters = inspect.signature(command).parameters.values()
    parameters += [_parameter(name, hint) for name, hint in hints.items()]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    del vars(run)["__wrapped__"]  # or Typer would read the command's own signature
    return run


def _filter_of(flags: dict[str, list[str] | None]) -> Filter:
    given: dict[str, Any] = {}
    for name, values in flags.items():
        if not values:
            continue
        if len(values) > 1 and name != "episode":
            raise RolltapError(f"{_flag(name)} is given twice, and takes one value")
        given[name] = values if name == "episode" else values[0]
    try:
        return read_filter(given)
    except RolltapError as error:
        name, _, rest = str(error).partition(": ")
        raise RolltapError(f"{_flag(name)}: {rest}" if name in flags else str(error)) from error


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
