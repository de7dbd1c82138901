"""Compare our reply parser with those of the `renderers` package, on replies that each model's chat template writes.

    make build/templates
    pip install --no-deps --target build/parser_peers -r benchmarks/families/peers.txt
    PYTHONPATH=build/parser_peers python benchmarks/families/renderers_parse.py

A whole reply has a right answer, which is what the template was given. Each reply with plain arguments is also broken
in one place. The two sides then agree if they run the same calls, and they mark the reply wherever we do. A difference
that none of the kinds in differences.py explains is printed, and the exit status is then 1.
"""

import argparse
import inspect
import random
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import renderers
from differences import Case, kind_of, kind_when_broken
from parses import Call, Parse, Table
from replies import THOUGHT, Arguments, Model, expected_calls, is_plain, random_arguments, tools_for

# For each renderer, a published chat template of its models.
TEMPLATES = {
    "qwen3": "qwen3",
    "qwen3-vl": "qwen3_vl",
    "qwen3.5": "qwen3_5_think",
    "qwen3.6": "qwen3_6",
    "qwen3.8": "qwen3_8",
    "nemotron-3": "nemotron_3_nano",
    "nemotron-3-ultra": "nemotron_3_ultra",
    "nemotron-3.5": "nemotron_3_5_lightning",
    "glm-4.5": "glm4moe",
    "glm-5": "glm5",
    "glm-5.1": "glm5_1",
    "glm-5.3": "glm5_3",
    "laguna-xs.2": "poolside-Laguna-XS.2",
    "laguna-xs-2.1": "poolside-Laguna-XS-2.1",
    "laguna-s-2.1": "poolside-Laguna-S-2.1",
    "deepseek-v3": "deepseekv3",
    "deepseek-v4": "deepseek-ai-DeepSeek-V4",
    "gemma4": "gemma4_v10",
    "gpt-oss": "gptoss",
    "inkling": "inkling",
    "kimi-k2": "moonshotai-Kimi-K2",
    "llama-3": "llama3_1",
    "minimax-m2": "MiniMax-M2",
}
# Markup that is one token in a model's own tokenizer. A renderer looks up such tokens, also those that no reply has.
TOKEN = re.compile(
    r"<\|\w+\|?>|<\w+\|>|<\uff5c[\w▁]+\uff5c>|〈\|EOS\|〉|\]~!?b[\[\]]|\[gMASK\]|\[e~\[|<sop>|<[be]os>"
    r"|</?(?:think|assistant|arg_key|arg_value|tool_call|tool_response|minimax:tool_call)>"
)
TAG = re.compile(r"</[^<>\s]+>|<\|\w+_end\|>|<\w+\|>|<\uff5c[\w▁]+end\uff5c>|[}\]]")


@dataclass(frozen=True)
class Written:
    text: str
    end: str
    calls: list[Arguments]
    expected: Parse | None  # None: the reply is broken


def looked_up_tokens() -> list[str]:
    folder = Path(inspect.getfile(renderers)).parent
    return sorted({token for path in folder.glob("*.py") for token in TOKEN.findall(path.read_text())})


def whole_replies(model: Model, drawn: list[Arguments], rng: random.Random) -> Iterator[Written]:
    for arguments in drawn:
        count = rng.choice([0, 1, 1, 1, 2] if model.codec.format.writes_several else [0, 1, 1, 1])
        calls = [arguments, rng.choice(drawn)][:count]
        content = rng.choice(["It is 7 < 8.", "One line.\n\nAnd é 😀."]) if not calls or rng.random() < 0.3 else ""
        if calls and not model.codec.format.text_with_reasoning:
            content = ""
        text, end = model.write(calls, content)
        # Some templates leave out the reasoning, or the text beside calls.
        expected = Parse(THOUGHT if THOUGHT in text else "", content if content in text else "", expected_calls(calls))
        yield Written(text, end, calls, expected)


def broken(written: Written, rng: random.Random) -> Written:
    """Cut the reply off inside its calls, or take one closing tag or bracket out of them."""
    text = written.text
    start = text.index("tool_0")
    tags = list(TAG.finditer(text, start))
    if not tags or rng.random() < 0.5:
        return replace(written, text=text[: rng.randrange(start, len(text))], expected=None)
    tag = rng.choice(tags)
    return replace(written, text=text[: tag.start()] + text[tag.end() :], expected=None)


def their_parse(renderer: Any, model: Model, written: Written) -> Parse:
    """Take the calls whose status is ok. Any other is their mark of a malformed call."""
    # Their gpt-oss parser takes a reply from the start of its first header, with which the chat template's prompt ends.
    header = model.codec.family.start if model.codec.family.name == "gpt_oss" else ""
    ids = model.ids(header + written.text + written.end)
    read = renderer.parse_response(ids, tools=tools_for(written.calls or [{}]), prompt_ids=model.ids(model.prompt))
    calls = tuple(Call.of(call.name, call.arguments) for call in read.tool_calls if call.status == "ok")
    return Parse(read.reasoning_content or "", read.content, calls, malformed=len(calls) < len(read.tool_calls))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200, help="whole replies for each renderer")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", help="print the samples of each kind that has this text in its name")
    args = parser.parse_args()
    drawn = random_arguments(args.count, args.seed)
    tables = {"whole": Table(args.show), "broken": Table(args.show)}
    for name, template in TEMPLATES.items():
        rng = random.Random(args.seed)
        model = Model(template, looked_up_tokens())
        renderer = renderers.create_renderer(model.tokenizer, renderers.config_from_name(name))
        whole = list(whole_replies(model, drawn, rng))
        for written in [
            *whole,
            *(broken(written, rng) for written in whole if written.calls and is_plain(written.calls)),
        ]:
            ours = model.our_parse(written.text, written.calls)
            theirs = their_parse(renderer, model, written)
            case = Case(model.codec.family, written.text, model.tools(written.calls), ours, theirs, written.expected)
            kind = kind_of(case) if written.expected else kind_when_broken(case, expected_calls(written.calls))
            table = tables["whole" if written.expected else "broken"]
            table.add(f"{name} ({model.codec.family.name})", kind, template, written.text, ours, theirs)
    status = 0
    for title, table in tables.items():
        print(f"\n{title.capitalize()} replies")
        status |= table.finish()
    return status


if __name__ == "__main__":
    sys.exit(main())
