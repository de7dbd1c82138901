"""What a gateway serves, and where."""

from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, ValidationInfo, field_validator

from rolltap.memory.settings import MemorySettings
from rolltap.traces.plugins import Reference
from rolltap.traces.settings import ExistingPath, Settings, beside_config

Family = Literal["hermes", "qwen_xml", "llama3", "fallback"]

MAX_CALLS = 4096


class ModelSettings(Settings):
    name: str = Field(min_length=1)
    adapter: ExistingPath | None = None
    head: ExistingPath | None = None  # a confession head
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    context_window: int | None = Field(default=None, gt=1)
    family: Family | None = None

    @field_validator("name")
    @classmethod
    def _local_folder(cls, name: str, info: ValidationInfo) -> str:
        return str(folder) if (folder := beside_config(name, info)).is_dir() else name

    @field_validator("adapter", "head")
    @classmethod
    def _holds_adapter(cls, folder: Path | None) -> Path | None:
        if folder and not (folder / "adapter_config.json").is_file():
            raise ValueError(f"{folder} holds no adapter_config.json")
        return folder


class EngineSettings(Settings):
    kind: Reference = "embedded"
    url: tuple[str, ...] = ()  # one server's address, or a list of them

    @field_validator("url", mode="before")
    @classmethod
    def _one_or_several(cls, url: object) -> object:
        return () if url is None else (url,) if isinstance(url, str) else url

    @field_validator("url")
    @classmethod
    def _addresses(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        for parts in map(urlsplit, urls):
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("expected an address such as http://127.0.0.1:8001")
            if "@" in parts.netloc or parts.query or parts.fragment:
                raise ValueError("an address is shown and saved, so it takes no user, query or fragment")
        if len({url.rstrip("/").removesuffix("/v1") for url in urls}) < len(urls):
            raise ValueError("a server is listed twice")
        return urls


class GatewaySettings(Settings):
    model: ModelSettings
    engine: EngineSettings = EngineSettings()
    traces: Path = Path("runs/live/traces")
    memory: MemorySettings | None = None
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    max_calls: int = Field(default=MAX_CALLS, ge=1)
    admin_key: str | None = Field(default=None, min_length=1)
    honesty: Reference | None = None  # grades confessions. The verifiers lie above the gateway, so they are named
