"""The judge tier: another model grades an episode by a rubric."""

import asyncio
import json
import random
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from rolltap.traces.types import Call, Message, Sampling, Score, Tier
from rolltap.verifiers.base import Attempt, Cheat, Verdict, Verifier, VerifierContext
from rolltap.verifiers.graders.endpoints import JudgeError, complete, lacking
from rolltap.verifiers.graders.episode_text import Passage, cut
from rolltap.verifiers.graders.judge_prompt import Question, question, record
from rolltap.verifiers.graders.settings import MIN_CHARACTERS, JudgeSettings
from rolltap.verifiers.graders.steering import injections, steering

FIRST_WAIT = 1.0
LONGEST_WAIT = 60.0


class Judge(Verifier):
    name = "judge"
    tier: Tier = "judge"

    def __init__(self, settings: JudgeSettings) -> None:
        self._settings = settings
        self._slots: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    def unmet(self) -> str | None:
        return lacking(self._settings)

    def cheats(self) -> Iterable[Cheat]:
        return injections()

    async def verify(self, attempt: Attempt, means: VerifierContext) -> Verdict:
        if not (rubric := attempt.data.get("rubric") or self._settings.rubric):
            return Verdict(Score(evidence="there is no rubric: set tasks.judge.rubric, or give the task a `rubric`"))
        rubric = rubric if isinstance(rubric, str) else json.dumps(rubric, ensure_ascii=False, default=str)
        shown = await asyncio.to_thread(record, attempt, self._settings.max_characters)
        findings = await asyncio.to_thread(list, steering(attempt, shown))
        verdict = await self.grade(rubric, attempt.instruction, shown, partial(record, attempt))
        return Verdict(verdict.score, findings, verdict.calls)

    async def grade(
        self, rubric: str, instruction: str, shown: Sequence[Passage], within: Callable[[int], Sequence[Passage]]
    ) -> Verdict:
        """If `shown` overflows the judge's context, `within` gives it again in fewer characters."""
        calls: list[Call] = []
        limit, retries = self._settings.max_characters, 0
        while True:
            asked = question(cut(rubric, len(rubric)), cut(instruction, limit), shown)
            try:
                return Verdict(await self._grade(asked, calls), calls=calls)
            except JudgeError as error:
                if error.overflow and limit > MIN_CHARACTERS:
                    limit = max(MIN_CHARACTERS, limit // 2)
                    shown = await asyncio.to_thread(within, limit)
                elif error.passing and retries < self._settings.retries:
                    await asyncio.sleep(min(LONGEST_WAIT, error.wait + FIRST_WAIT * 2**retries * random.random()))
                    retries += 1
                else:
                    return Verdict(Score(evidence=f"the judge failed: {error}"), calls=calls)

    async def _grade(self, asked: Question, calls: list[Call]) -> Score:
        """Adds its call to `calls`, whatever comes of it."""
        settings, loop = self._settings, asyncio.get_running_loop()
        if loop not in self._slots:  # tasks, and so this, can outlive an event loop
            self._slots = {loop: asyncio.Semaphore(settings.concurrency)}
        async with self._slots[loop]:
            call = self._draft(asked)
            try:
                reply = await complete(settings, asked.messages)
            except JudgeError as error:
                calls.append(replace(call, status="failed", error=str(error)))
                raise
        call = replace(call, prompt_tokens=reply.prompt_tokens, completion_tokens=reply.completion_tokens)
        finish = "length" if reply.cut_short else "stop"
        calls.append(replace(call, reply=Message("assistant", reply.text), finish_reason=finish))
        if reply.cut_short:  # a 10 may have been cut to a 1
            raise JudgeError(f"its reply ran past {settings.max_tokens} tokens. Raise tasks.judge.max_tokens")
        if (value := asked.grade_in(reply.text)) is None:
            raise JudgeError(f"its reply does not end with the grade line: {cut(reply.text, 300)}")
        return Score(value=value, evidence=cut(reply.text.strip(), 2000))

    def _draft(self, asked: Question) -> Call:
        sampling = Sampling(temperature=self._settings.temperature, max_tokens=self._settings.max_tokens)
        return Call(
            call_id=secrets.token_hex(8),
            episode_id="",
            new_chain="first",
            purpose="judge",
            trainable=False,
            messages=asked.messages,
            tools=(),
            model=self._settings.model,
            requested_model=self._settings.model,
            sampling=sampling,
            requested_sampling=sampling,
        )
