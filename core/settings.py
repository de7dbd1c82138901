"""The base of every settings class, and of the errors that they give."""

from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, ValidationInfo

from rolltap.core.errors import RolltapError


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


S = TypeVar("S", bound=BaseModel)


def beside_config(path: Path | str, info: ValidationInfo) -> Path:
    """Resolve a relative path against the config's folder if it exists there, and otherwise the current folder."""
    path = Path(path).expanduser()
    context = info.context or {}
    beside = Path(context.get("folder", ".")) / path
    return (beside if beside.exists() else path).absolute()


def _existing(path: Path, info: ValidationInfo) -> Path:
    found = beside_config(path, info)
    if not found.exists():
        raise ValueError(f"{path} does not exist")
    return found


ExistingPath = Annotated[Path, AfterValidator(_existing)]


def _keys_at(kind: Any, location: list[str]) -> list[str]:
    """List the keys of a section, looking through optional values, lists, and tables of named sections."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        if not location:
            return list(kind.model_fields)
        field = kind.model_fields.get(location[0])
        return _keys_at(field.annotation, location[1:]) if field else []
    if get_origin(kind) in (dict, list, tuple):
        location = location[1:]
    return [key for inner in get_args(kind) for key in _keys_at(inner, location)]


def validated(kind: type[S], data: Any, place: str, folder: Path = Path()) -> S:
    """Build settings from data. Raises one line that names the place and the first bad key."""
    try:
        return kind.model_validate(data, context={"folder": folder})
    except ValidationError as error:
        # Unknown keys come first, because a typo also makes a key go missing.
        fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    location = [str(part) for part in fault["loc"]]
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        *section, key = location
        close = get_close_matches(key.lower(), _keys_at(kind, section), n=1)
        message = f"unknown key. Did you mean {close[0]}?" if close else "unknown key"
    raise RolltapError(": ".join(filter(None, [place, ".".join(location), message])))
