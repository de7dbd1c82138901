"""Seeded random replies, written by a published chat template as in tests/gateway/test_families.py."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import hypothesis
from hypothesis import strategies as st
from parses import Call, Parse, our_parse
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from rolltap.gateway.tokens.codec import Codec
from rolltap.traces.types import Tool

TESTS = Path(__file__).resolve().parents[2] / "tests"
sys.path += [str(TESTS / "support"), str(TESTS / "gateway")]

import test_families  # noqa: E402

import templates  # noqa: E402

Arguments = dict[str, Any]

ROUND_TRIP: list[str] = templates.ROUND_TRIP
THOUGHT: str = test_families.THOUGHT
QUESTION = {"role": "user", "content": "Go."}


def random_arguments(count: int, seed: int) -> list[Arguments]:
    """Draw from the round trip's own strategy, less what a template could write in the same way for other arguments."""
    drawn: dict[str, Arguments] = {}

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=4 * count, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(st.dictionaries(test_families.KEYS, test_families.VALUES | st.none(), max_size=4))
    def draw(arguments: Arguments) -> None:
        if not test_families.is_ambiguous("", arguments):
            drawn[json.dumps(arguments)] = arguments

    draw()
    return list(drawn.values())[:count]


def is_plain(value: Any) -> bool:
    """Whether its keys are identifiers, and its strings have no tags, brackets, escapes or white space at an end."""
    if isinstance(value, str):
        return value == value.strip() and value.isprintable() and not set(value) & set("<>{}[]()\"'\\")
    if isinstance(value, dict):
        return all(key.isidentifier() and is_plain(own) for key, own in value.items())
    return not isinstance(value, list) or all(map(is_plain, value))


def tools_for(calls: Sequence[Arguments]) -> list[dict[str, Any]]:
    """Return one tool for each call, whose schema gives the type of every value."""
    functions = [
        {"name": f"tool_{at}", "description": "A tool.", "parameters": test_families.schema_of(arguments)}
        for at, arguments in enumerate(calls)
    ]
    return [{"type": "function", "function": function} for function in functions]


def expected_calls(calls: Sequence[Arguments]) -> tuple[Call, ...]:
    return tuple(Call.of(f"tool_{at}", arguments) for at, arguments in enumerate(calls))


class Model:
    """A chat template on a byte-level tokenizer, which has `tokens` beside the template's own markup."""

    def __init__(self, name: str, tokens: Iterable[str] = ()) -> None:
        path = templates.published().get(name, templates.LLAMA_CPP / f"{name}.jinja")
        self.template = templates.Template(name, path.read_text())
        self.template.tools = templates.FORECAST
        files = self.template.files()
        self.codec = Codec(files)
        self.prompt: str = self.template.render([QUESTION])
        self.opens_reasoning = self.codec.opens_reasoning(self.codec.tokenizer.encode(self.prompt).ids)
        backend = Tokenizer.from_str(files.tokenizer)
        backend.add_tokens([AddedToken(token, normalized=False) for token in tokens])
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="</s>", chat_template=files.template
        )

    def ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def write(self, calls: Sequence[Arguments], content: str = "") -> tuple[str, str]:
        """Return a reply's text, and the token that ends it."""
        reply: dict[str, Any] = {"role": "assistant", "content": content}
        results = []
        for at, arguments in enumerate(calls):
            call_id = f"functions.tool_{at}:{at}" if "Kimi-K2" in self.template.name else f"abcdefgh{at}"
            reply.setdefault("tool_calls", []).extend(templates.calling(f"tool_{at}", arguments, call_id)["tool_calls"])
            results.append({"role": "tool", "tool_call_id": call_id, "content": "ok"})
        said = self.template.said([QUESTION], reply, THOUGHT, results)
        end = templates.END.search(said)
        return said[: end.start()], end[0]

    def tools(self, calls: Sequence[Arguments]) -> tuple[Tool, ...]:
        functions = [tool["function"] for tool in tools_for(calls or [{}])]
        return tuple(Tool(function["name"], None, json.dumps(function["parameters"])) for function in functions)

    def our_parse(self, text: str, calls: Sequence[Arguments]) -> Parse:
        opening = "reasoning" if self.opens_reasoning else "answer"
        return our_parse(self.codec.markup(with_calls=True), self.tools(calls), opening, text)
