"""Reach the model that a judge's settings or flags name."""

from collections.abc import Awaitable, Callable, Mapping, Sequence

from pydantic import ValidationError

from rolltap.core.chat_client import Chat, Reply
from rolltap.core.errors import RolltapError
from rolltap.traces.types import Message
from rolltap.verifiers.graders.settings import JudgeSettings

_FLAGS = {"model": "--judge-model", "url": "--judge-url", "key_variable": "--judge-key-variable"}


class JudgeModel:
    """A chat client that samples as the settings say, and whose errors name those settings."""

    def __init__(self, settings: JudgeSettings, setting_names: Mapping[str, str]) -> None:
        self._chat = Chat(
            url=settings.url,
            model=settings.model,
            key_variable=settings.key_variable,
            seconds=settings.seconds,
            setting_names=setting_names,
            quote_errors=True,
            use_proxy=False,
        )
        self._sampling: dict[str, float] = {"max_tokens": settings.max_tokens}
        if settings.temperature is not None:
            self._sampling["temperature"] = settings.temperature

    @classmethod
    def from_section(cls, settings: JudgeSettings, section: str) -> "JudgeModel":
        """Build the client for a section of the config, such as "tasks.judge"."""
        return cls(settings, {key: f"{section}.{key}" for key in JudgeSettings.model_fields})

    def missing_requirements(self) -> str | None:
        return self._chat.missing_requirements()

    async def complete(self, messages: Sequence[Message], **options: object) -> Reply:
        """Send one request, with `options` as further fields of its body. Raises NoReply."""
        plain = [{"role": message.role, "content": message.content} for message in messages]
        return await self._chat.complete(plain, **self._sampling, **options)


def plain_judge(model: str, url: str | None, key_variable: str | None) -> Callable[[Sequence[Message]], Awaitable[str]]:
    """Build a judge from a command's flags. It returns a reply's text, and its errors name the flags."""
    try:
        settings = JudgeSettings(model=model, url=url, key_variable=key_variable, max_tokens=1024)
    except ValidationError as error:
        first = error.errors()[0]
        raise RolltapError(f"{_FLAGS[str(first['loc'][0])]}: {first['msg']}") from None
    client = JudgeModel(settings, _FLAGS)
    if missing := client.missing_requirements():
        raise RolltapError(missing)

    async def judge(messages: Sequence[Message]) -> str:
        return (await client.complete(messages)).text

    return judge
