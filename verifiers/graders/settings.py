"""The `[tasks.judge]` and `[tasks.self]` sections of a config."""

from rolltap.traces.settings import Settings


class JudgeSettings(Settings):
    url: str
    model: str


class SelfSettings(Settings):
    max_tokens: int = 8
