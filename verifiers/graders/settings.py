"""The `[tasks.judge]` and `[tasks.self]` sections of a config."""

from urllib.parse import urlsplit

from pydantic import Field, field_validator

from rolltap.core.settings import Settings

MIN_CHARACTERS = 1000


class JudgeSettings(Settings):
    model: str = Field(min_length=1)  # with no `url`, a LiteLLM name
    url: str | None = None  # an OpenAI-compatible base URL
    key_variable: str | None = None  # the environment variable that holds the key
    rubric: str | None = Field(default=None, min_length=1)  # a task row's own `rubric` wins
    temperature: float | None = Field(default=None, ge=0, le=2)  # None: not sent, since some models refuse any
    max_tokens: int = Field(default=2048, ge=1, le=10**6)
    max_characters: int = Field(default=24_000, ge=MIN_CHARACTERS)  # of the episode, in the judge's prompt
    seconds: float = Field(default=120, gt=0)  # for each call
    retries: int = Field(default=2, ge=0, le=10)
    concurrency: int = Field(default=8, ge=1)

    @field_validator("url")
    @classmethod
    def _address(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "")
        if url is not None and (parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0):
            raise ValueError("expected a base URL such as http://127.0.0.1:8001/v1")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("an address is shown and saved, so it takes no user, query or fragment. See key_variable")
        return url

    @field_validator("key_variable")
    @classmethod
    def _not_a_key(cls, name: str | None) -> str | None:
        if name is not None and not (name.isascii() and name.isidentifier() and name.isupper()):
            raise ValueError("expected the name of an environment variable, such as JUDGE_KEY, and not the key itself")
        return name


class TaskJudgeSettings(JudgeSettings):
    rank: bool = False  # it grades a group's episodes against each other, and needs no rubric


class SelfSettings(Settings):
    max_tokens: int = Field(default=4, ge=1, le=10**6)
    max_characters: int = Field(default=2000, ge=50)  # of the instruction, and of the work
