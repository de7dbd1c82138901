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
    """A relative path counts from the config's folder, or, failing that, from the current one."""
    path = Path(path).expanduser()
    beside = Path((info.context or {}).get("folder", ".")) / path
    return (beside if beside.exists() else path).absolute()


def _existing(path: Path, info: ValidationInfo) -> Path:
    if not (found := beside_config(path, info)).exists():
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
        fault = min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")  # a typo also makes a key go missing
    location = [str(part) for part in fault["loc"]]
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        close = get_close_matches(location[-1].lower(), _keys_at(kind, location[:-1]), n=1)
        message = "unknown key" + (f". Did you mean {close[0]}?" if close else "")
    raise RolltapError(": ".join(filter(None, [place, ".".join(location), message])))
