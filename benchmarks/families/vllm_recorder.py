"""vLLM's side of vllm_samples.py: a pytest plugin that records each text that a test gives to one of vLLM's parsers.

After the tests, a new parser of the same class and settings reads the whole text. That is the answer to compare with,
also where the test streamed the text. Tokenizers from the Hub are replaced by stand-ins.
"""

import copy
import functools
import inspect
import json
import os
import random
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import pytest
import vllm.tokenizers
from mistral_common.tokens.tokenizers.base import SpecialTokens
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
from vllm.parser.abstract_parser import Parser
from vllm.parser.harmony import HarmonyParser
from vllm.reasoning import ReasoningParser, ReasoningParserManager
from vllm.reasoning.olmo3_reasoning_parser import Olmo3ReasoningParser
from vllm.tokenizers.mistral import MistralTokenizer
from vllm.tool_parsers import ToolParser, ToolParserManager

WHOLE = (
    "parse",
    "extract_tool_calls",
    "extract_tool_calls_from_content",
    "extract_reasoning",
    "extract_reasoning_content",
)
STREAMED = ("parse_delta", "extract_tool_calls_streaming", "extract_reasoning_streaming", "process_chunk")
TOKEN = re.compile(
    r"<\|[\w\"/]+\|>|<\uff5c[\w▁]+\uff5c>|<\|\w+>|<\w+\|>|\[/?(?:TOOL_CALLS|ARGS|THINK)\]"
    r"|</?(?:think|mm:think|tool_call|minimax:tool_call|arg_key|arg_value)>"
)

load_mistral = MistralTokenizer.from_pretrained


@dataclass
class Given:
    """A text that a test gave to a parser."""

    test: str
    parser: Any
    make: Callable[[], Any]  # another like it
    request: Any
    text: str = ""
    ids: list[int] = field(default_factory=list)


class Recorder:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.test = ""
        self.inside = False  # parsers call each other, and only the test's own call counts
        self.given: list[Given] = []
        self.streams: dict[tuple[int, str], Given] = {}
        self.makers: dict[int, Callable[[], Any]] = {}
        self.watched: set[type] = set()

    def pytest_collection_finish(self) -> None:
        for base in (Parser, ToolParser, ReasoningParser):
            self.watch(base)

    def watch(self, cls: type) -> None:
        if cls not in self.watched:
            self.watched.add(cls)
            for name in ("__init__", *WHOLE, *STREAMED):
                if inspect.isfunction(vars(cls).get(name)):
                    setattr(cls, name, self.recording(vars(cls)[name]))
        for subclass in cls.__subclasses__():
            self.watch(subclass)

    def recording(self, method: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(method)

        @functools.wraps(method)
        def recorded(parser: Any, *args: Any, **kwargs: Any) -> Any:
            if self.inside:
                return method(parser, *args, **kwargs)
            if method.__name__ == "__init__":
                self.makers[id(parser)] = functools.partial(type(parser), *args, **kwargs)
            else:
                self.note(parser, method.__name__, signature.bind(parser, *args, **kwargs).arguments)
            self.inside = True
            try:
                return method(parser, *args, **kwargs)
            finally:
                self.inside = False

        return recorded

    def note(self, parser: Any, method: str, arguments: dict[str, Any]) -> None:
        given = Given(self.test, parser, self.makers.get(id(parser), lambda: parser), arguments.get("request"))
        if method in WHOLE:
            self.given.append(given)
        elif (id(parser), method) in self.streams and arguments.get("previous_text") != "":
            given = self.streams[id(parser), method]
        else:
            self.streams[id(parser), method] = given
            self.given.append(given)
            given.text = arguments.get("previous_text", "")
        given.text += next(
            (arguments[key] for key in ("model_output", "content", "delta_text") if key in arguments), ""
        )
        for key in ("model_output_token_ids", "delta_token_ids", "token_ids"):
            given.ids += arguments.get(key, ())

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        random.seed(nodeid)  # some tests draw their samples
        self.test = nodeid
        self.streams.clear()

    def pytest_sessionfinish(self) -> None:
        self.inside = True
        samples = [sample for given in self.given if (sample := sample_of(given))]
        self.out.write_text(json.dumps(samples))


def sample_of(given: Given) -> dict[str, Any] | None:
    parser = given.parser
    text = get_encoding().decode(given.ids) if isinstance(parser, HarmonyParser) else given.text
    if not text:
        return None
    tools = tools_of(given)
    request = ChatCompletionRequest(messages=[], model="any", tools=tools or None)
    request.tool_choice = "auto"
    options = getattr(given.request, "chat_template_kwargs", None)
    request.chat_template_kwargs = options if isinstance(options, dict) else None
    return {
        "test": given.test,
        "text": text,
        "tools": tools,
        "parser": type(getattr(parser, "_parser_engine", parser)).__name__,
        "reads_calls": reads(parser, ToolParser, "tool_parser"),
        "reads_reasoning": reads(parser, ReasoningParser, "reasoning_parser"),
        "opens_reasoning": "probe" in read(given.make(), "probe", request)["reasoning"],
        "theirs": read(given.make(), text, request),
    }


def reads(parser: Any, kind: type, part: str) -> bool:
    if hasattr(parser, "parser_engine_config"):
        return True
    return isinstance(parser, kind) or getattr(parser, part, None) is not None


def tools_of(given: Given) -> list[dict[str, Any]]:
    """Return the tools of the request, or else those that the parser was made with, in the form of Chat Completions."""
    offered = [
        getattr(given.request, "tools", None),
        *(getattr(given.parser, key, None) for key in ("tools", "_tools")),
    ]
    tools = []
    for tool in next((own for own in offered if isinstance(own, list) and own), []):
        function = tool["function"] if isinstance(tool, dict) else getattr(tool, "function", tool)
        fields = function if isinstance(function, dict) else vars(function)
        if isinstance(fields.get("name"), str):
            described = {"name": fields["name"], "parameters": fields.get("parameters") or {}}
            tools.append({"type": "function", "function": described})
    return tools


def read(parser: Any, text: str, request: ChatCompletionRequest) -> dict[str, Any]:
    reasoning, calls = None, []
    if isinstance(parser, ToolParser):
        extracted = parser.extract_tool_calls(text, request)
        content, calls = extracted.content, [call.function for call in extracted.tool_calls]
    elif isinstance(parser, ReasoningParser):
        reasoning, content = parser.extract_reasoning(text, request)
    else:
        ids = get_encoding().encode(text, allowed_special="all") if isinstance(parser, HarmonyParser) else ()
        reasoning, content, calls = parser.parse(text, request, enable_auto_tools=True, model_output_token_ids=ids)
    named = [[call.name, call.arguments] for call in calls or ()]
    return {"reasoning": reasoning or "", "content": content or "", "calls": named}


@functools.cache
def sources() -> str:
    return "".join(path.read_text() for path in sorted(Path("tests").rglob("*.py")))


def stand_in(*args: Any, **kwargs: Any) -> Any:
    asked = f"{args}{kwargs}"
    if kwargs.get("tokenizer_mode") == "mistral":
        return tekken("v11")
    tokenizer = by_character(with_args_token="Mistral-7B" not in asked)
    if "gpt-oss" in asked:  # its tests take their ids from the harmony package
        tokenizer = copy.copy(tokenizer)
        tokenizer.decode = get_encoding().decode
    return tokenizer


@functools.cache
def by_character(with_args_token: bool) -> PreTrainedTokenizerFast:
    """vLLM tells Mistral's older format by the lack of [ARGS], and looks up the pieces of </think> for OLMo."""
    pieces = [*Olmo3ReasoningParser.think_end_first_split, *Olmo3ReasoningParser.think_end_rest_split]
    vocabulary = sorted({*sources(), *map(chr, range(256)), "\u200d", *pieces})
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(vocabulary)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_tokens(
        sorted(token for token in set(TOKEN.findall(sources())) if with_args_token or token != "[ARGS]")
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@functools.cache
def tekken(version: str) -> MistralTokenizer:
    """Give the tokenizer that comes with mistral-common the special tokens of a later version."""
    described = json.loads((files("mistral_common") / "data" / "tekken_240718.json").read_text())
    names = [token.value for token in SpecialTokens if version != "v11" or "THINK" not in token.value]
    names = [name for name in names if "AUDIO" not in name]
    described["special_tokens"] = [{"rank": at, "token_str": name, "is_control": True} for at, name in enumerate(names)]
    described["config"]["version"] = version
    folder = Path(version)
    folder.mkdir(exist_ok=True)
    (folder / "tekken.json").write_text(json.dumps(described))
    return load_mistral(folder)


def registered_parsers() -> Iterator[type]:
    for name in ToolParserManager.list_registered():
        with suppress(ImportError):
            yield ToolParserManager.get_tool_parser(name)
    for name in ReasoningParserManager.list_registered():
        with suppress(ImportError):
            yield ReasoningParserManager.get_reasoning_parser(name)


def pytest_configure(config: pytest.Config) -> None:
    list(registered_parsers())  # vLLM imports them on first use, which would be too late to watch them
    AutoTokenizer.from_pretrained = stand_in
    vllm.tokenizers.get_tokenizer = stand_in
    MistralTokenizer.from_pretrained = lambda name: tekken("v11" if name.endswith("2506") else "v13")
    config.pluginmanager.register(Recorder(Path(os.environ["RECORDED_SAMPLES"])))
