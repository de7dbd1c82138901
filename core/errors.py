"""The error that the command line shows as one line, with no traceback."""

from importlib.util import find_spec


class RolltapError(Exception):
    """Something the user can fix. The message says what happened, where, and what to do."""


def require_extra(extra: str, *modules: str) -> None:
    if missing := next((name for name in modules if not find_spec(name)), None):
        raise RolltapError(
            f"{missing} is not installed. Run `make setup`, or `pip install '.[{extra}]'` in a clone of rolltap."
        )


def describe(error: BaseException) -> str:
    """One line about any exception."""
    text = " ".join(str(error).split())
    return text if isinstance(error, RolltapError) else f"{type(error).__name__}: {text}".removesuffix(": ")
