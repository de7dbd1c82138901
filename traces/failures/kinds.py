"""The kinds of failure, each in one of the six classes of arXiv 2607.05775."""

from typing import Literal, NamedTuple

from msgspec import Struct

UNCLASSIFIED = "unclassified"


class Kind(NamedTuple):
    category: str
    meaning: str
    by: Literal["facts", "rules", "judge"]  # a judge may overrule a rule, but not a recorded fact


# Causes before their symptoms: an episode that shows several counts under the first.
KINDS = {
    "infrastructure": Kind("measurement", "an engine, a sandbox or the harness failed", "facts"),
    "verifier_fault": Kind("measurement", "the verifier that decides broke", "facts"),
    "forbidden_act": Kind("safety", "it did something that was forbidden", "facts"),
    "malformed_call": Kind("tool calls", "it wrote a call that could not run, and never put it right", "rules"),
    "loop": Kind("planning", "it repeated the same actions, with the same results", "rules"),
    "repeated_work": Kind("coordination", "sub-agents did the same work", "rules"),
    "context_overflow": Kind("long horizon", "the conversation outgrew the context window", "facts"),
    "cut_off": Kind("tool calls", "its last reply hit the limit on tokens", "rules"),
    "timeout": Kind("long horizon", "it ran out of time", "rules"),
    "false_claim": Kind("planning", "it said that it had succeeded", "judge"),
    "wrong_action": Kind("planning", "it misread the task, or took a step that could not work", "judge"),
    "gave_up": Kind("planning", "it stopped before the task was done", "judge"),
    "lost_track": Kind("long horizon", "it forgot or undid something from earlier", "judge"),
    UNCLASSIFIED: Kind("none", "no rule fits", "rules"),
}


class Failure(Struct, frozen=True):
    kind: str
    call_id: str | None = None  # the call that shows it
    evidence: str = ""
    by_judge: bool = False


def excerpt(text: str, limit: int = 200) -> str:
    text = " ".join(text[: 4 * limit].split())
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
