"""The README and the pages of docs/, cut into their code blocks."""

import re
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"(?:^<!-- (file|not run): ([^\n]*?) -->\n+)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    file: str | None  # a block after `<!-- file: NAME -->` is that file's content
    runs: bool  # false after `<!-- not run: REASON -->`


def blocks(page):
    return [
        Block(language, text, file=note if mark == "file" else None, runs=not mark and language in ("sh", "python"))
        for mark, note, language, text in _BLOCK.findall(page.read_text())
    ]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def shell_lines(text):
    """Each command on one line, with no comment."""
    lines = (re.sub(r"(^|\s)#\s.*", "", line).strip() for line in text.replace("\\\n", " ").splitlines())
    return [line for line in lines if line]
