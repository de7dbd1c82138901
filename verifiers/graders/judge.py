"""The judge tier: another model grades an episode by a rubric."""

import asyncio
import json
import random
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from rolltap.core.chat_client import NoReply
from rolltap.traces.types import Call, Finding, Message, Sampling, Score, Tier
from rolltap.verifiers.base import Attempt, Cheat, Verdict, Verifier, VerifierContext
from rolltap.verifiers.graders.endpoints import JudgeModel
from rolltap.verifiers.graders.episode_text import Passage, cut
from rolltap.verifiers.graders.judge_prompt import Question, build_question, episode_record
from rolltap.verifiers.graders.settings import MIN_CHARACTERS, JudgeSettings
from rolltap.verifiers.graders.steering import injections, steering_findings

FIRST_WAIT = 1.0
LONGEST_WAIT = 60.0


class Judge(Verifier):
    name = "judge"
    tier: Tier = "judge"

    def __init__(self, settings: JudgeSettings, section: str = "tasks.judge") -> None:
        """`section` is where the config holds `settings`, for errors to point at."""
        self._settings = settings
        self._section = section
        self._model = JudgeModel.from_section(settings, section)
        self._slots: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    def missing_requirements(self) -> str | None:
        return self._model.missing_requirements()

    def cheats(self) -> Iterable[Cheat]:
        return injections()

    async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
        rubric = self._rubric(attempt.data)
        if not rubric:
            evidence = f"there is no rubric: set {self._section}.rubric, or give the task a `rubric`"
            return Verdict(Score(evidence=evidence))
        shown, findings = await self.examine(attempt)
        verdict = await self.grade(rubric, attempt.instruction, shown, shorten=partial(episode_record, attempt))
        return Verdict(verdict.score, findings, verdict.calls)

    def _rubric(self, row: Mapping[str, Any]) -> str:
        """Give the task's own rubric, or else the config's, as text. Empty if there is none."""
        rubric = row.get("rubric") or self._settings.rubric or ""
        return rubric if isinstance(rubric, str) else json.dumps(rubric, ensure_ascii=False, default=str)

    async def examine(self, attempt: Attempt) -> tuple[list[Passage], list[Finding]]:
        """Give what the judge is shown of an attempt, and any text in it that is meant to steer a judge."""
        shown = await asyncio.to_thread(episode_record, attempt, self._settings.max_characters)
        return shown, await asyncio.to_thread(list, steering_findings(attempt, shown))

    async def grade(
        self, rubric: str, instruction: str, shown: Sequence[Passage], shorten: Callable[[int], Sequence[Passage]]
    ) -> Verdict:
        """Ask the judge for a grade by the rubric.

        If `shown` overflows the judge's context, `shorten` gives it again in a smaller number of characters.
        """
        rubric = cut(rubric, len(rubric))  # whole, but as valid UTF-8

        def question(limit: int) -> Question:
            fitting = shown if limit == self._settings.max_characters else shorten(limit)
            return build_question(rubric, cut(instruction, limit), fitting)

        [score], calls = await self.ask(question, count=1)
        return Verdict(score, calls=calls)

    async def ask(self, question_in: Callable[[int], Question], count: int) -> tuple[list[Score], list[Call]]:
        """Ask the judge to grade `count` attempts, with retries. If it gives no grades, the scores have no value.

        `question_in` builds the question in a number of characters, which is halved if the judge's context overflows.
        """
        calls: list[Call] = []
        limit = self._settings.max_characters
        retries = 0
        while True:
            question = await asyncio.to_thread(question_in, limit)
            try:
                return await self._ask_once(question, calls), calls
            except NoReply as error:
                if error.overflow and limit > MIN_CHARACTERS:
                    limit = max(MIN_CHARACTERS, limit // 2)
                elif error.retryable and retries < self._settings.retries:
                    backoff = FIRST_WAIT * 2**retries * random.random()
                    await asyncio.sleep(min(LONGEST_WAIT, error.retry_after + backoff))
                    retries += 1
                else:
                    return [Score(evidence=f"the judge failed: {error}")] * count, calls

    async def _ask_once(self, question: Question, calls: list[Call]) -> list[Score]:
        """Make one call to the judge, and add it to `calls` whatever comes of it."""
        loop = asyncio.get_running_loop()
        if loop not in self._slots:  # tasks, and so this verifier, can outlive an event loop
            self._slots = {loop: asyncio.Semaphore(self._settings.concurrency)}
        async with self._slots[loop]:
            call = self._new_call(question)
            try:
                reply = await self._model.complete(question.messages, **question.options)
            except NoReply as error:
                calls.append(replace(call, status="failed", error=str(error)))
                raise
        calls.append(
            replace(
                call,
                reply=Message("assistant", reply.text),
                finish_reason="length" if reply.cut_short else "stop",
                prompt_tokens=reply.prompt_tokens,
                completion_tokens=reply.completion_tokens,
            )
        )
        if reply.cut_short:  # a 10 may have been cut to a 1
            raise NoReply(f"its reply ran past {self._settings.max_tokens} tokens. Raise {self._section}.max_tokens")
        grades = question.grades_in(reply.text)
        if grades is None:
            raise NoReply(f"its reply {question.missing}: {cut(reply.text, 300)}")
        return [Score(value=grade, evidence=cut(reply.text.strip(), 2000)) for grade in grades]

    def _new_call(self, question: Question) -> Call:
        sampling = Sampling(temperature=self._settings.temperature, max_tokens=self._settings.max_tokens)
        return Call(
            call_id=secrets.token_hex(8),
            episode_id="",
            new_chain="first",
            purpose="judge",
            trainable=False,
            messages=question.messages,
            tools=(),
            model=self._settings.model,
            requested_model=self._settings.model,
            sampling=sampling,
            requested_sampling=sampling,
        )
