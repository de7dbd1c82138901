"""The base of every settings class, and of the errors that they give."""

from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, ValidationInfo

from rolltap.traces.errors import RolltapError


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


def validated(kind: type[S], data: Any, place: str, folder: Path = Path()) -> S:
    """Raises one line that names the place and the first bad key."""
    try:
        return kind.model_validate(data, context={"folder": folder})
    except ValidationError as error:
        fault = min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")  # a typo also makes a key go missing
    location = [str(part) for part in fault["loc"]]
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        section: Any = kind
        for name in location[:-1]:
            section = get_args(section)[0] if name.isdigit() else section.model_fields[name].annotation
        close = get_close_matches(location[-1], list(getattr(section, "model_fields", ())), n=1)
        message = "unknown key" + (f". Did you mean {close[0]}?" if close else "")
    raise RolltapError(": ".join(filter(None, [place, ".".join(location), message])))
