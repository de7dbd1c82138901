"""The kinds of difference between our parse and a peer's. Each is a test on the sample, and the first that fits counts.

That we marked a reply as malformed explains nothing by itself: the text must show what is broken, or the peer too must
find no call in it.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from parses import AGREES, UNEXPLAINED, Call, Parse

from rolltap.gateway.tokens.formats.family import Family
from rolltap.traces.types import Tool

# Written apart from the families' files, as a second opinion on them. Each pair is an opener and its closer.
DSML = "\uff5cDSML\uff5c ?"
PAIRS = [
    (r"<tool_call>(?!\s*\[)", "</tool_call>"),
    ("<function=", "</function>"),
    ("<parameter[= ]", "</parameter>"),
    ("<invoke ", "</invoke>"),
    ("<minimax:tool_call>", "</minimax:tool_call>"),
    (r"\[>\[<(?!/|invoke|tool_call)", r"\[>\[</(?!invoke|tool_call)"),
    ("<arg_key>", "</arg_key>"),
    ("<arg_key>", "</arg_value>"),
    ("<atem:invoke ", "</atem:invoke>"),
    *((f"<{DSML}{tag}", f"</{DSML}{tag}>") for tag in ("parameter", "invoke", "(tool_|function_)?calls")),
    *((rf"<\|open\|>{tag}\b", rf"<\|close\|>{tag}<") for tag in ("argument", "call", "tools")),
    *((f"{tag}.begin.>", f"{tag}.end.>") for tag in ("tool.call", "tool.calls", "tool_calls_section")),
    (r"<\|tool_call>", r"<tool_call\|>"),
    (r"<\|content_invoke_tool_json\|>", r"\}<\|end_message\|>"),
]
JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)
KEY = re.compile(r"<(?:parameter=|arg_key>)(\w+)|\[>\[<(\w+)>[^\]]*\]<\]minimax\[>\[</\2>\]<\]minimax\[>\[<\2>")
PYTHON_CONSTANT = r">\n(None|True|False)\n</parameter>"
MARKUP = re.compile(r"</?(?:tool_call|parameter|arg_value|invoke|function)>")


@dataclass(frozen=True)
class Case:
    family: Family
    text: str
    tools: tuple[Tool, ...]
    ours: Parse
    theirs: Parse
    expected: Parse | None = None  # what a chat template was given, if it wrote the text
    reads_calls: bool = True  # whether the peer's parser looks for them
    reads_reasoning: bool = True

    def has(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.text, re.DOTALL))

    def agree_but_for(self, *fields: str) -> bool:
        return self.ours.agrees_with(replace(self.theirs, **{field: getattr(self.ours, field) for field in fields}))

    def differing_values(self) -> list[tuple[Any, Any]]:
        """Pair our values with theirs where they differ. Empty unless the calls have the same names."""
        if [call.name for call in self.ours.calls] != [call.name for call in self.theirs.calls]:
            return []
        calls = zip(self.ours.calls, self.theirs.calls, strict=True)
        return [pair for ours, theirs in calls for pair in differing(ours.values, theirs.values)]


Kinds = dict[str, Callable[[Case], object]]


def differing(ours: Any, theirs: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        for key in ours:
            yield from differing(ours[key], theirs[key])
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for pair in zip(ours, theirs, strict=True):
            yield from differing(*pair)
    elif json.dumps(ours, sort_keys=True) != json.dumps(theirs, sort_keys=True):
        yield ours, theirs


def all_values(case: Case, holds: Callable[[Any, Any], bool]) -> bool:
    pairs = case.differing_values()
    return bool(pairs) and case.agree_but_for("calls") and all(holds(*pair) for pair in pairs)


def spells(text: Any, value: Any) -> bool:
    """Whether the text is the value, written as JSON or Python."""
    return isinstance(text, str) and (text == repr(value) or Call.of("", text) == Call.of("", json.dumps(value)))


def squeezed(text: str) -> str:
    return "".join(text.split())


def lacks_a_tag(case: Case) -> bool:
    return any(len(re.findall(opener, case.text)) > len(re.findall(closer, case.text)) for opener, closer in PAIRS)


def has_broken_json(case: Case) -> bool:
    """Whether a string or a bracket is left open, or the peer itself hands on arguments that are no JSON object."""
    bare = JSON_STRING.sub("", re.sub(r'<\|"\|>.*?<\|"\|>', "", case.ours.content, flags=re.DOTALL))
    is_open = '"' in bare or bare.count("{") != bare.count("}") or bare.count("[") != bare.count("]")
    takes_json = case.family.calls[0].arguments in ("json", "bare_keys")
    return (takes_json and is_open) or any(call.values is None for call in case.theirs.calls)


def repeats_a_key(case: Case) -> bool:
    found = KEY.findall(case.text.partition("</tool_call>")[0])
    keys = [key for key, _ in found if key]
    return len(set(keys)) < len(keys) or any(element not in ("", "item") for _, element in found)


def has_no_literal(case: Case) -> bool:
    marked_as_json = re.findall(
        r'(?:string="false">|type="object"<\|sep\|>)(.*?)<(?:/\uff5c|\|close)', case.text, re.DOTALL
    )
    if not all(map(is_json, marked_as_json)):
        return True
    if case.family.name == "gemma4":  # a word with no quotes
        return case.has(r"[{,]\w+:(?!true|false|null)[a-z]+[,}]")
    return case.family.name == "lfm" and case.has(r"=0\d|=\{'\w+',|='[^']*'[^,)]")  # 07, a set, a quote in quotes


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def keeps_more_text(case: Case) -> bool:
    ours, theirs = squeezed(case.ours.content), squeezed(case.theirs.content)
    return case.agree_but_for("content") and ours != theirs and ours.startswith(theirs)


def drops_unknown_tools(case: Case) -> bool:
    offered = {tool.name for tool in case.tools}
    return case.agree_but_for("calls") and case.theirs.calls == tuple(c for c in case.ours.calls if c.name in offered)


def unwraps(ours: Any, theirs: Any) -> bool:
    if not (isinstance(ours, dict) and len(ours) == 1 and ours.keys() <= {"arguments", "input"}):
        return False
    [inner] = ours.values()
    return inner == theirs or spells(inner, theirs)


# We give the call back as text, and mark the reply.
REFUSED: Kinds = {
    "a closing tag is missing": lacks_a_tag,
    "the JSON is cut off or invalid": has_broken_json,
    "an argument comes twice": repeats_a_key,
    "a value is no literal": has_no_literal,
    "a call has no name, or one that no tool can have": lambda case: (
        any(not re.fullmatch(r"[\w.-]+", call.name) for call in case.theirs.calls)
        or case.has(r'<function=\w+\n|call index=|call tool="[^"]*<|functions\.\w+\.\d')
    ),
    "a DSML argument does not say whether it is a string": lambda case: case.has(rf'{DSML}parameter name="\w+">'),
    "a Mistral call lacks its list or its arguments": lambda case: case.has(r'\[TOOL_CALLS\]( \{"(name|arg)|\w+$)'),
    "stray text or markup stands in the calls": lambda case: case.has(
        r"junk|noise|call!|<\|close\|> |\[TOOL_CALLS\] \[TOOL_CALLS\]|<\$text>|\[<note>a\]<\]minimax\[>\[</other>"
    ),
    "a message is of a kind that we do not know": lambda case: case.has(
        r"to=(assistant|browser|developer)<|<\|content_(invoke_tool_text|tool_error)\|>|^[\w ]+<\|end_message\|>"
    ),
    "DSML's outer tag is wrong, so the reasoning never ends": lambda case: re.search(
        rf"<{DSML}invoke ", case.ours.reasoning
    ),
    "there is a call's markup but no call": lambda case: not case.theirs.calls,
}

# We read the reply, and find nothing malformed.
READ: Kinds = {
    "white space between two texts": lambda case: (
        case.agree_but_for("content") and squeezed(case.ours.content) == squeezed(case.theirs.content)
    ),
    "the sample goes on after a token at which we stop sampling": lambda case: any(
        case.text.partition(end)[2] for end in case.family.ends
    ),
    "they write 5.0 as 5": lambda case: all_values(case, lambda ours, theirs: ours == theirs),
    "we keep the type that the model wrote, and they convert it": lambda case: (
        case.family.name in ("gemma4", "deepseek_dsml")
        and all_values(case, lambda ours, theirs: spells(ours, theirs) or spells(theirs, ours))
    ),
    "a bare value has no schema: we keep text, and they guess a type": lambda case: (
        all(tool.parameters == "{}" for tool in case.tools) and all_values(case, spells)
    ),
    "they unwrap an argument named arguments or input": lambda case: all_values(case, unwraps),
    "they drop a call of a tool that was not offered": drops_unknown_tools,
    "they drop text after calls, or markup that holds no call": keeps_more_text,
    "their parser for calls drops the reasoning": lambda case: (
        not case.reads_reasoning
        and squeezed(case.ours.content) == squeezed(case.theirs.content)
        and case.agree_but_for("reasoning", "content")
    ),
    "their parser for reasoning hands the calls on as text": lambda case: (
        not case.reads_calls and re.search(r"<tool_call>|section_begin|<atem:", case.theirs.content)
    ),
    "reasoning is closed but was never opened, or is closed twice": lambda case: (
        (case.family.reasoning.close in case.ours.content and not case.has(r"<\|channel>"))
        or case.has(r"^\w+<\|end\|>")
    ),
    "reasoning is in markup that the family does not have": lambda case: (
        case.has(r"^Here is my thought process:|<\|channel>(?!thought)")
        or (case.family.name == "mistral" and case.has("<think>"))
    ),
    "a Muse message has no recipient: we take it as the answer": lambda case: case.has(r"(^|assistant)<\|message\|>"),
    "a message is not ended before the next begins": lambda case: case.has(
        r"\. to=[\w.]+<\|message\|>|<\|content_thinking\|>\w+<\|content_invoke"
    ),
    "a call's opening tag stands in reasoning: they end the reasoning there": lambda case: (
        case.has(r"<tool_call>.*</think>") and case.agree_but_for("reasoning")
    ),
    "DSML's outer tag is missing or wrong, in reasoning or for the model": lambda case: (
        case.has(rf"{DSML}invoke") and "DSML" in case.ours.reasoning + case.theirs.reasoning + case.theirs.content
    ),
    "a header or tag is off the format, and stays text": lambda case: re.search(
        r"<\|channel\|>final |<\|content_text\|>|<\|open\|> |to=developer", case.ours.content
    ),
    "an empty list of calls: we drop it": lambda case: case.has(r"\[ ?\]<") and not case.ours.content,
    "MiniMax M3's elements have no schema, or are nested past their limit": lambda case: (
        case.family.name == "minimax_m3" and case.has(r'name="other"|(<n>[^n]*n[^n]*){99}')
    ),
    "a Muse name has a suffix, and its namespace holds several tools": lambda case: (
        case.family.name == "muse"
        and len(case.tools) > 1
        and case.theirs.calls == tuple(replace(call, name=call.name.partition(".")[0]) for call in case.ours.calls)
        and case.agree_but_for("calls")
    ),
    "MiMo keeps the line breaks around a value, unlike Qwen": lambda case: (
        case.has(r"<tool_call><function") and all_values(case, lambda ours, theirs: theirs == f"\n{ours}\n")
    ),
    "an option of theirs moves reasoning into an empty answer": lambda case: (
        case.ours.reasoning and case.theirs.agrees_with(Parse("", case.ours.reasoning, ()))
    ),
}

# The chat template wrote the reply, and we read back what it was given.
THEY_MISREAD: Kinds = {
    "an argument holds markup": lambda case: any(MARKUP.search(call.arguments) for call in case.ours.calls),
    "the template writes a value in Python's spelling": lambda case: case.has(PYTHON_CONSTANT),
    "they strip the white space around a string": lambda case: all_values(
        case, lambda ours, theirs: isinstance(ours, str) and ours.strip() == theirs
    ),
}


def kind_of(case: Case) -> str:
    if case.expected and (case.ours.malformed or not case.ours.agrees_with(case.expected)):
        return UNEXPLAINED
    if case.ours.agrees_with(case.theirs):
        return AGREES
    if case.expected:
        found = first_fit(THEY_MISREAD, case)
        return f"they misread: {found}" if found else UNEXPLAINED
    if case.ours.malformed:
        found = first_fit(REFUSED, case)
        return f"we refuse: {found}" if found else UNEXPLAINED
    return first_fit(READ, case) or UNEXPLAINED


def kind_when_broken(case: Case, intended: tuple[Call, ...]) -> str:
    """Say what each side does with a reply that we broke. We may run only the calls in front of the break."""
    ours, theirs = case.ours, case.theirs
    if ours.calls != intended[: len(ours.calls)]:
        values = [
            pair
            for got, meant in zip(ours.calls, intended, strict=False)
            for pair in differing(got.values, meant.values)
        ]
        as_text = bool(values) and all(isinstance(got, str) and isinstance(meant, list | dict) for got, meant in values)
        return "a bare list or object is broken: we hand it on as the text that it is" if as_text else UNEXPLAINED
    if ours.malformed and theirs.calls[: len(ours.calls)] == ours.calls:
        run = theirs.calls[len(ours.calls) :]
        if any(call not in intended for call in run):
            return "we refuse, and they run a call with other arguments than were meant"
        if run:
            return "we refuse, and they run the call as it was meant, or a later one"
        return AGREES if theirs.malformed else "we refuse, and they run nothing but mark nothing"
    if ours.calls == theirs.calls:
        return AGREES if ours.calls or ours.agrees_with(theirs) else UNEXPLAINED
    if theirs.calls == ours.calls[: len(theirs.calls)] or case.has(PYTHON_CONSTANT):
        return "we read a whole call in front of the break, and they do not"
    return UNEXPLAINED


def first_fit(kinds: Kinds, case: Case) -> str | None:
    return next((name for name, fits in kinds.items() if fits(case)), None)
