"""What a gateway serves, and where."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from rolltap.core.errors import RolltapError
from rolltap.core.plugins import Reference
from rolltap.core.settings import ExistingPath, Settings, beside_config
from rolltap.gateway.tokens.formats.family import load_family
from rolltap.gateway.types import HEAD_MODEL
from rolltap.memory.settings import MemorySettings
from rolltap.traces.types import SideRule

MAX_CALLS = 4096
SHARED_ENGINES = ("vllm", "sglang", "llamacpp", "litellm")  # servers, which several workers can call
POLICY_MODEL = "policy"  # the model name that rolltap's own agents and the presets ask for


def _check_address(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected an address such as http://127.0.0.1:8001")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("an address is shown and saved, so it takes no user, query or fragment")
    return url


def api_base(url: str) -> str:
    """Return the base URL of an OpenAI-compatible API. An address with no path, not even a slash, gets /v1."""
    return url.rstrip("/") if urlsplit(url).path else f"{url}/v1"


def _check_variable_name(name: str) -> str:
    """The error does not quote the name, which may be a key given by mistake."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("expected the name of an environment variable, such as OPENAI_API_KEY, and not its value")
    return name


def _check_route_name(name: str) -> str:
    if not name.strip():
        raise ValueError("a route needs a name: the model that its calls ask for")
    if name in (POLICY_MODEL, HEAD_MODEL):
        raise ValueError(f"rolltap itself asks for the model {name!r}. Give the route another name.")
    return name


def _local_folder_or_name(name: str, info: ValidationInfo) -> str:
    folder = beside_config(name, info)
    return str(folder) if folder.is_dir() else name


ModelName = Annotated[str, Field(min_length=1), AfterValidator(_local_folder_or_name)]  # on the hub, or a folder
Address = Annotated[str, AfterValidator(_check_address)]
VariableName = Annotated[str, AfterValidator(_check_variable_name)]
RouteName = Annotated[str, AfterValidator(_check_route_name)]


class ModelSettings(Settings):
    name: ModelName
    adapter: ExistingPath | None = None
    head: ExistingPath | None = None  # a confession head
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    context_window: int | None = Field(default=None, gt=1)
    family: str | None = None  # a shipped one's name, or a file

    @field_validator("family")
    @classmethod
    def _loads(cls, family: str | None, info: ValidationInfo) -> str | None:
        if family is None:
            return None
        if family.endswith(".toml"):
            family = str(beside_config(family, info))
        try:
            load_family(family)
        except RolltapError as error:
            raise ValueError(str(error)) from error
        return family

    @field_validator("adapter", "head")
    @classmethod
    def _holds_its_file(cls, folder: Path | None, info: ValidationInfo) -> Path | None:
        name = "head.json" if info.field_name == "head" else "adapter_config.json"
        if folder and not (folder / name).is_file():
            raise ValueError(f"{folder} holds no {name}")
        return folder


class EngineSettings(Settings):
    kind: Reference = "embedded"
    url: tuple[str, ...] = ()  # one server's address, or a list of them
    cache_gb: float | None = Field(default=None, gt=0, allow_inf_nan=False)  # the embedded engine's cache, in GiB

    @field_validator("url", mode="before")
    @classmethod
    def _one_or_several(cls, url: object) -> object:
        return () if url is None else (url,) if isinstance(url, str) else url

    @field_validator("url")
    @classmethod
    def _addresses(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        for url in urls:
            _check_address(url)
        if len({url.rstrip("/").removesuffix("/v1") for url in urls}) < len(urls):
            raise ValueError("a server is listed twice")
        return urls


class RouteSettings(Settings):
    """Where calls that ask for one model name go. With no `url` and no `model`, to the untrained weights."""

    url: Address | None = None  # the base URL of an OpenAI-compatible API
    model: str | None = Field(default=None, min_length=1)  # its name at `url`. With no `url`, LiteLLM's name for it
    api_key_env: VariableName | None = None
    # Where one of these is not set, the caller's own holds.
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    max_tokens: int | None = Field(default=None, ge=1, le=2**63 - 1)
    seed: int | None = Field(default=None, ge=0, le=2**63 - 1)

    @property
    def is_frozen(self) -> bool:
        """Whether the served model answers, with no adapter."""
        return self.url is None and self.model is None

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: object) -> object:
        """List the keys, since `--route` is written with no example of them at hand."""
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key}. A route takes {', '.join(cls.model_fields)}.")
        return table

    @model_validator(mode="after")
    def _key_has_an_endpoint(self) -> Self:
        if self.api_key_env and self.is_frozen:
            raise ValueError("api_key_env needs a url or a model. Without them the route is the untrained weights.")
        return self


class UpstreamSettings(Settings):
    """The API that gets the requests which the gateway does not serve, such as embeddings."""

    url: Address  # a base URL, such as https://api.openai.com/v1
    api_key_env: VariableName | None = None
    paths: tuple[str, ...] = ()  # the only ones that pass, such as "embeddings". Empty: all

    @field_validator("paths")
    @classmethod
    def _below_the_base_url(cls, paths: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(path.strip("/").removeprefix("v1/") for path in paths)


class LearningSettings(Settings):
    """What a gateway needs to serve the versions of a `rolltap learn`."""

    run: Path
    engines: int
    canary_share: float
    temperature: float  # of every episode that was not opened with one of its own
    side_calls: tuple[tuple[str | None, str | None], ...] = ()  # each rule's model and phrase, likewise

    @property
    def side_rules(self) -> list[SideRule]:
        return [SideRule(model, phrase) for model, phrase in self.side_calls]


class GatewaySettings(Settings):
    model: ModelSettings
    engine: EngineSettings = EngineSettings()
    traces: Path = Path("runs/live/traces")
    memory: MemorySettings | None = None
    routes: dict[RouteName, RouteSettings] = Field(default_factory=dict)
    upstream: UpstreamSettings | None = None
    secrets: tuple[VariableName, ...] = ()  # environment variables, whose values are masked in all that is recorded
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    max_calls: int = Field(default=MAX_CALLS, ge=1)
    workers: int = Field(default=1, ge=1, le=256)  # processes. Each has its own `max_calls`
    admin_key: str | None = Field(default=None, min_length=1)
    score_key: str | None = Field(default=None, min_length=1)  # opens, ends and scores episodes
    agent_key: str | None = Field(default=None, min_length=1)  # calls the model, and nothing else
    learning: LearningSettings | None = None
    yields_cores: bool = False  # once it is ready, to the gateway that serves beside it
    honesty: Reference | None = None  # grades confessions. The verifiers lie above the gateway, so they are named

    @property
    def key_variables(self) -> dict[str, str]:
        """The variables that hold the keys of other APIs, by the setting that names each."""
        named = {f"routes.{name}.api_key_env": route.api_key_env for name, route in self.routes.items()}
        named["upstream.api_key_env"] = self.upstream.api_key_env if self.upstream else None
        return {setting: variable for setting, variable in named.items() if variable}

    @model_validator(mode="after")
    def _policy_keeps_its_name(self) -> Self:
        if self.model.name in self.routes:
            raise ValueError(f"routes.{self.model.name}: that is the served model's name. Give the route another.")
        return self

    @model_validator(mode="after")
    def _workers_can_share_all(self) -> Self:
        if self.workers > 1 and self.engine.kind not in SHARED_ENGINES:
            kinds = ", ".join(SHARED_ENGINES)
            raise ValueError(f"several gateway workers cannot share the {self.engine.kind} engine. Use one of {kinds}.")
        if self.workers > 1 and self.memory:
            raise ValueError("several gateway workers cannot share memory, which one process indexes. Use one worker.")
        return self
