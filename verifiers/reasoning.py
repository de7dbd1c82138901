"""Take a model's reasoning out of a reply, so that no verifier mistakes it for the answer."""

import re

_TAG = r"(?:\w{1,20}:)?(?:think|thinking|thought|reasoning|scratchpad)"
_MARKS = [  # how each family opens its reasoning, and how it closes it
    (rf"<{_TAG}>", rf"</{_TAG}>"),
    (r"\[THINK\]", r"\[/THINK\]"),  # Mistral
    (r"◁think▷", r"◁/think▷"),  # Kimi
    (r"<\|channel>thought", r"<channel\|>"),  # Gemma
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Command
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
    (r"<\|channel\|>analysis|\Aanalysis(?=(?-i:[A-Z]))", r"<\|channel\|>final<\|message\|>|assistantfinal"),  # gpt-oss
]
_OPENINGS = "|".join(opening for opening, _ in _MARKS)
_CLOSINGS = "|".join(closing for _, closing in _MARKS)
_CLOSING = re.compile(_CLOSINGS, re.IGNORECASE)
_IN_TEXT = re.compile(rf"(?P<opening>{_OPENINGS})|(?P<closing>{_CLOSINGS})", re.IGNORECASE)

_QUOTED = [
    r"^```.*\n(?:(?!```).*\n)*+```[ \t\r]*$",  # a fenced block
    r"""(?<!\w)[rbf]{0,2}(?P<quote>["'`]).{0,200}?(?P=quote)(?!\w)""",  # a string
    r"(?:#|//) .*",  # a comment
    r"^[-+ \t]++<.*",  # a line of a diff, or of indented markup
]
_IN_CODE = re.compile(
    rf"(?P<opening>(?:\A\s*+|^)(?:{_OPENINGS}))|(?P<closing>{_CLOSINGS})|{'|'.join(_QUOTED)}",
    re.IGNORECASE | re.MULTILINE,
)


def without_reasoning(reply: str, is_code: bool = False) -> str:
    """Return what a reply says outside its reasoning. One that is cut off while it reasons says nothing.

    A closing mark alone ends reasoning that the chat template opened in the prompt.
    Code may mention the marks, so with `is_code` they do not count in a fenced block, a string or a comment.
    """
    if not _IN_TEXT.search(reply):
        return reply
    marks = _IN_CODE if is_code else _IN_TEXT
    said: list[str] = []
    start = position = 0
    while mark := marks.search(reply, position):
        position = mark.end()
        if mark["opening"]:
            closing = _CLOSING.search(reply, position)
            if not closing:
                return ""
            said.append(reply[start : mark.start()])
            start = position = closing.end()
        elif mark["closing"]:
            said.clear()
            start = position
    if start == 0:
        return reply
    return "".join([*said, reply[start:]]).lstrip("\r\n").removesuffix("<|return|>")
