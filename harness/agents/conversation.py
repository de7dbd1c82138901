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
    def __init__(self, context: AgentContext, name: str, task: str, caller: str | None = None) -> None:
        self.context = context
        self.task = task  # what a compaction keeps
        self.is_lead = name == "lead"
        self.answer = ""  # its last reply that was work on the task
        self.unread: str | None = None  # the output of its last command, until a message carries it
        self._caller = caller
        self._messages = list(context.opening)
        self._steps = context.progress.threads.setdefault(name, []) if context.progress else []
        self._restored = len(self._steps)  # steps from before a restart, which are replayed
        self._position = 0  # steps taken in this process, replayed or new

    @property
    def call_id(self) -> str | None:
        """The id of the call that gave its last reply."""
        return self._steps[self._position - 1].call_id

    async def ask(self, text: str, one_line: bool = False, talk: bool = False) -> str:
        """Return the reply to a message. If the context is full, try ever shorter recaps, then raise `Overflow`."""
        done = [step for step in self._steps[: self._position] if step.reply is not None]
        prompts = [[*self._messages, ("user", text)]]
        if self.context.progress and done:
            for count in dict.fromkeys(min(count, len(done)) for count in _RECAP_STEPS):
                recap = self._recap(done[len(done) - count :], text)
                prompts.append([*self.context.opening, ("user", recap)])
        for messages in prompts:
            reply = await self._reply(messages, one_line, talk)
            if reply is not None:
                self._messages = [*messages, ("assistant", reply)]
                self.unread = None
                return reply
        raise Overflow

    async def run(self, command: Callable[[], Awaitable[str]]) -> str:
        """Run the command of its last reply, and return the output. One from before a restart is never run again."""
        step = self._steps[self._position - 1]
        if self._position > self._restored:
            step.output = await command()
            self._save()
        self.unread = INTERRUPTED if step.output is None else step.output
        return self.unread

    async def _reply(self, messages: Sequence[tuple[str, str]], one_line: bool, talk: bool) -> str | None:
        if self._position == len(self._steps):
            sent = [{"role": role, "content": text} for role, text in messages]
            caller = self._caller if self._position == 0 else None
            said = await self.context.endpoint.chat(sent, one_line, caller)
            self._steps.append(Step(said.text, said.call_id) if said else Step(None))
            self._save()
        self._position += 1
        if talk and self.call_id:
            self.context.spoken.add(self.call_id)
        return self._steps[self._position - 1].reply

    def _recap(self, steps: Sequence[Step], latest: str) -> str:
        def short(text: str | None) -> str:
            return " ".join((text or "").split())[:_RECAP_CHARACTERS]

        lines = [f"- {short(step.reply)}" + (f" -> {short(step.output)}" if step.output else "") for step in steps]
        return RECAP.format(task=self.task, steps="\n".join(lines), latest=latest)

    def _save(self) -> None:
        if self.context.progress:
            self.context.progress.save()
