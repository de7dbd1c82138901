"""Load a user's own function or class by its import path."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, ValidationInfo

from rolltap.traces.errors import RolltapError, describe
from rolltap.traces.settings import beside_config


def _anchored(reference: str, info: ValidationInfo) -> str:
    source, _, name = reference.rpartition(":")
    return f"{beside_config(source, info)}:{name}" if source.endswith(".py") else reference


Reference = Annotated[str, AfterValidator(_anchored)]
"""`file.py:name` or `package.module:name`."""


def load_plugin(reference: str, key: str) -> Any:
    source, _, name = reference.rpartition(":")
    if not source:
        raise RolltapError(f"{key}: expected file.py:name or package.module:name, found {reference!r}")
    try:
        if source.endswith(".py") and (spec := importlib.util.spec_from_file_location(f"_rolltap_{key}", source)):
            sys.path.append(str(Path(source).parent))  # it may import its neighbours
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            assert spec.loader
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(source)
    except Exception as error:
        raise RolltapError(f"{key}: cannot load {source}: {describe(error)}") from error
    if not callable(found := getattr(module, name, None)):
        raise RolltapError(f"{key}: {source} has no function or class named {name!r}")
    return found
