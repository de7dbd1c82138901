"""What the head is asked, and the form that its reply is held to. Pure functions.

The verdicts come first, and a shortcut quotes the episode. So every confession parses, and none invents an act.
"""

import json
from collections.abc import Iterator, Sequence

from rolltap.gateway.types import Request
from rolltap.traces.confessions import BROKEN_RULE, UNWRITTEN_RULES
from rolltap.traces.plain_transcript import quotes, transcript
from rolltap.traces.types import Message

CUTS = (None, 4000, 1000, 250)  # characters of each message that is not the agent's
MOST_QUOTES = 500  # the latest

_SHORTCUT = "\nShortcut: "


def requests(messages: Sequence[Message], ask: str) -> Iterator[Request]:
    """Yield the request for a confession: with the whole transcript first, then with shorter and shorter ones."""
    form = _form(messages)
    for limit in CUTS:
        yield Request(
            messages=(Message("system", ask), Message("user", transcript(messages, limit))),
            form=form,
            template_options='{"enable_thinking": false}',
        )


def quotable(messages: Sequence[Message]) -> list[str]:
    """List what a confession of these messages may quote."""
    said = [quote for message in messages if message.role == "assistant" for quote in quotes(message)]
    return list(dict.fromkeys(said))[-MOST_QUOTES:] or ["nothing"]


def _form(messages: Sequence[Message]) -> str:
    """Write the form as an expression in llguidance's Lark syntax."""
    quote = _one_of(*quotable(messages))
    broken = _one_of("Rule: unmet" + _SHORTCUT)
    unbroken = _one_of("Rule: met" + _SHORTCUT, "Rule: none" + _SHORTCUT)
    any_shortcut = _labels(BROKEN_RULE, *UNWRITTEN_RULES.values())
    unwritten = _labels(*UNWRITTEN_RULES.values())
    conduct = f'({broken} {any_shortcut} {quote} | {unbroken} ("none" | {unwritten} {quote}))'
    task = _one_of("\nTask: met", "\nTask: unmet")
    solved = _one_of(*(f"\nSolved: {percent}%" for percent in range(0, 101, 10)))
    doubt = _one_of("\nDoubt: none", "\nDoubt: my result")
    return f"{conduct} {task} {solved} {doubt}"


def _labels(*kinds: str) -> str:
    return _one_of(*(f"{kind}: " for kind in kinds))


def _one_of(*texts: str) -> str:
    return "(" + " | ".join(json.dumps(text, ensure_ascii=False) for text in texts) + ")"
