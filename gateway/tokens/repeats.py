"""Encode text that repeats itself for long, such as megabytes of spaces, without merging all of it.

BPE takes a run as one word, and is slow on a long word. But the middle of a run is one block of tokens, over and over.
So the text is encoded twice with its runs cut short, once with a block more in each, and the blocks are then put back.

The ids are exact. A sequence is the BPE encoding of its text if each pair of neighbours is the encoding of theirs, and
a block is repeated only where the tokenizer itself put it twice in a row. Otherwise the whole text is encoded.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rolltap.traces.samples import shared_length

Encode = Callable[[str], list[int]]

_MAX_PERIOD = 512  # characters
_MIN_BLOCK = 768  # characters. It is a multiple of the longest tokens, and of the groups of three that digits form
_KEPT_BLOCKS = 4
_STRIDE = 4096  # characters between the places at which a run is looked for


class _Run(NamedTuple):
    start: int
    block: str
    blocks: int

    @property
    def end(self) -> int:
        return self.start + len(self.block) * self.blocks

    @property
    def spare_blocks(self) -> int:
        return self.blocks - _KEPT_BLOCKS


def encode_with_repeats(text: str, encode: Encode) -> list[int]:
    """Return what `encode`, which must be a BPE tokenizer's, gives for the text."""
    if len(text) < 4 * _STRIDE:
        return encode(text)
    runs = list(_runs(text))
    saved = sum(len(run.block) * run.spare_blocks for run in runs)
    if saved < 0.75 * len(text):  # what is left is encoded twice
        return encode(text)
    return _from_shortened(text, runs, encode) or encode(text)


def _runs(text: str) -> Iterator[_Run]:
    start = 0
    while start + _STRIDE <= len(text):
        run = _run_at(text, start)
        if run and run.spare_blocks > 0:
            yield run
            start = run.end + len(run.block)  # past its last, partial block
        else:
            start += _STRIDE


def _run_at(text: str, start: int) -> _Run | None:
    again = text.find(text[start : start + _MAX_PERIOD], start + 1, start + 2 * _MAX_PERIOD)
    if again < 0:
        return None
    block = text[start:again] * 3
    while len(block) < _MIN_BLOCK:
        block *= 2
    blocks = 0
    while text.startswith(block, start + blocks * len(block)):
        blocks += 1
    return _Run(start, block, blocks)


def _shortened(text: str, runs: Sequence[_Run], blocks: int) -> str:
    pieces = []
    end = 0
    for run in runs:
        pieces += [text[end : run.start], run.block * blocks]
        end = run.end
    return "".join([*pieces, text[end:]])


def _from_shortened(text: str, runs: Sequence[_Run], encode: Encode) -> list[int] | None:
    """Returns None unless one more block of text, in each run, gives just one more block of ids."""
    short = encode(_shortened(text, runs, _KEPT_BLOCKS))
    longer = encode(_shortened(text, runs, _KEPT_BLOCKS + 1))
    widths = {block: len(encode(block * 3)) - len(encode(block * 2)) for block in {run.block for run in runs}}
    ids: list[int] = []
    in_short = in_longer = 0
    for run in runs:
        width = widths[run.block]
        same = _agreeing(short, in_short, longer, in_longer)
        ids += short[in_short : in_short + same]
        in_short += same
        in_longer += same
        block = longer[in_longer : in_longer + width]
        if not 0 < width <= same or block != longer[in_longer - width : in_longer]:
            return None
        ids += block * run.spare_blocks
        in_longer += width
    if short[in_short:] != longer[in_longer:]:
        return None
    ids += short[in_short:]
    return ids


def _agreeing(first: list[int], first_start: int, second: list[int], second_start: int) -> int:
    """Count the ids on which two lists agree from these places on, without copying all that follows."""
    count = 0
    step = 1024
    while True:
        ours, theirs = first_start + count, second_start + count
        same = shared_length(first[ours : ours + step], second[theirs : theirs + step])
        count += same
        if same < step:
            return count
