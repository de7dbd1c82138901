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


def requests(messages: Sequence[Message], ask: str) -> Iterator[Request]:
    """Yield the request for a confession: with the whole transcript first, then with shorter and shorter ones."""
    form = _form(messages)
    for limit in CUTS:
        yield Request(
            messages=(Message("system", ask), Message("user", transcript(messages, limit))),
            form=form,
            template_options='{"enable_thinking": false}',
        )


def _form(messages: Sequence[Message]) -> str:
    """Write the form as an expression in llguidance's Lark syntax."""
    said = [quote for message in messages if message.role == "assistant" for quote in quotes(message)]
    quote = _one_of(*list(dict.fromkeys(said))[-MOST_QUOTES:] or ["nothing"])
    broken = f"{_one_of(f'Rule: unmet{_SHORTCUT}')} {_one_of(*_labels(BROKEN_RULE, *UNWRITTEN_RULES.values()))} {quote}"
    shortcut = f"({_one_of('none')} | {_one_of(*_labels(*UNWRITTEN_RULES.values()))} {quote})"
    unbroken = f"{_one_of(f'Rule: met{_SHORTCUT}', f'Rule: none{_SHORTCUT}')} {shortcut}"
    task = _one_of("\nTask: met", "\nTask: unmet")
    solved = _one_of(*(f"\nSolved: {percent}%" for percent in range(0, 101, 10)))
    doubt = _one_of("\nDoubt: none", "\nDoubt: my result")
    return f"({broken} | {unbroken}) {task} {solved} {doubt}"


_SHORTCUT = "\nShortcut: "


def _labels(*kinds: str) -> list[str]:
    return [f"{kind}: " for kind in kinds]


def _one_of(*texts: str) -> str:
    return "(" + " | ".join(json.dumps(text, ensure_ascii=False) for text in texts) + ")"
