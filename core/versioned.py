"""Read stored files that name the version of their format."""

from collections.abc import Container
from pathlib import Path
from typing import TypeVar

import msgspec

from rolltap.core.errors import RolltapError, describe
from rolltap.core.user_files import read_text

T = TypeVar("T")


def require_format(path: Path, found: object, supported: object) -> None:
    if found != supported:
        raise RolltapError(f"{path} has format {found!r}, and this rolltap reads {supported}")


def read_versioned(path: Path, kind: type[T], version: int, advice: str = "", earlier: Container[int] = ()) -> T:
    """Read a JSON object whose `format` is `version` or `earlier`. `advice` says what to do if the file is damaged."""
    try:
        data = msgspec.json.decode(read_text(path), type=dict)
        if data.get("format") not in earlier:
            require_format(path, data.get("format"), version)
        return msgspec.convert(data, kind, str_keys=True)
    except msgspec.DecodeError as error:
        raise RolltapError(f"{path} is damaged ({describe(error)}). {advice}".strip()) from error
