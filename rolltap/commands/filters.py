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
    text = get_args(hint)[1].description + (f": {', '.join(CHOICES[name])}." if name in CHOICES else "")
    option = Option(help=text, metavar=_METAVARS.get(name, "TEXT"), rich_help_panel="Filters")
    kind: Any = Annotated[list[str] | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)


def filtered(command: Callable[..., None]) -> Callable[..., None]:
    """The command's first parameter gets the Filter."""
    hints = get_type_hints(Filter, include_extras=True)

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: values for name in hints if (values := arguments.pop(name))}
        if twice := next((name for name, values in given.items() if len(values) > 1 and name != "episode"), None):
            raise RolltapError(f"--{twice.replace('_', '-')} is given twice, and takes one value")
        try:
            chosen = read_filter({name: values if name == "episode" else values[0] for name, values in given.items()})
        except RolltapError as error:
            name, _, rest = str(error).partition(": ")
            raise RolltapError(f"--{name.replace('_', '-')}: {rest}" if name in hints else str(error)) from error
        command(chosen, **arguments)

    parameters = [*list(inspect.signature(command).parameters.values())[1:], *map(_parameter, hints, hints.values())]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    del vars(run)["__wrapped__"]
    return run
