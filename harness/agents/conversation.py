"""One conversation of a built-in agent: the lead's, or a sub-agent's."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from rolltap.harness.agents.state_file import NAME, Progress, Step
from rolltap.harness.gateway_client import Endpoint

RECAP = "{task}\n\nSo far, the last steps were these. All are in " + NAME + ".\n{steps}\n\n{latest}"
INTERRUPTED = "(a restart cut this command off, so it may or may not have run)"

_RECAP_STEPS = (8, 4, 2, 1, 0)  # as many as fit
_RECAP_CHARACTERS = 200


class Overflow(Exception):
    """The context window is full."""


@dataclass
class AgentContext:
    """What an episode's threads share."""

    endpoint: Endpoint
    opening: Sequence[tuple[str, str]]  # roles and texts
    progress: Progress | None
    spoken: set[str] = field(default_factory=set)  # the calls whose replies are talk, and no action


class Thread:
    def __init__(self, desk: AgentContext, name: str, task: str, caller: str | None = None) -> None:
        self.desk = desk
        self.task = task  # what a compaction keeps
        self.is_lead = name == "lead"
        self.answer = ""  # its last reply that was work on the task
        self.unread: str | None = None  # the output of its last command, until a message carries it
        self._caller = caller
        self._messages = list(desk.opening)
        self._steps = desk.progress.threads.setdefault(name, []) if desk.progress else []
        self._earlier, self._at = len(self._steps), 0

    @property
    def call_id(self) -> str | None:
        """Of its last reply."""
        return self._steps[self._at - 1].call_id

    async def ask(self, text: str, one_line: bool = False, talk: bool = False) -> str:
        """Raises `Overflow`, unless a compaction makes room."""
        done = [step for step in self._steps[: self._at] if step.reply is not None]
        prompts = [[*self._messages, ("user", text)]]
        if self.desk.progress and done:
            counts = dict.fromkeys(min(count, len(done)) for count in _RECAP_STEPS)
            prompts += [[*self.desk.opening, ("user", self._recap(done[len(done) - n :], text))] for n in counts]
        for messages in prompts:
            if (reply := await self._reply(messages, one_line, talk)) is not None:
                self._messages, self.unread = [*messages, ("assistant", reply)], None
                return reply
        raise Overflow

    async def run(self, command: Callable[[], Awaitable[str]]) -> str:
        """The command of its last reply. One from before a restart is never run again."""
        step = self._steps[self._at - 1]
        if self._at > self._earlier:
            step.output = await command()
            self._save()
        self.unread = INTERRUPTED if step.output is None else step.output
        return self.unread

    async def _reply(self, messages: Sequence[tuple[str, str]], one_line: bool, talk: bool) -> str | None:
        if self._at == len(self._steps):
            sent = [{"role": role, "content": text} for role, text in messages]
            said = await self.desk.endpoint.chat(sent, one_line, None if self._at else self._caller)
            self._steps.append(Step(said.text, said.call_id) if said else Step(None))
            self._save()
        self._at += 1
        if talk and self.call_id:
            self.desk.spoken.add(self.call_id)
        return self._steps[self._at - 1].reply

    def _recap(self, steps: Sequence[Step], latest: str) -> str:
        def short(text: str | None) -> str:
            return " ".join((text or "").split())[:_RECAP_CHARACTERS]

        lines = [f"- {short(step.reply)}" + (f" -> {short(step.output)}" if step.output else "") for step in steps]
        return RECAP.format(task=self.task, steps="\n".join(lines), latest=latest)

    def _save(self) -> None:
        if self.desk.progress:
            self.desk.progress.save()
