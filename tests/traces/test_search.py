"""A search finds text as people read it, says where it is, and takes turns with other searches."""

import json
import random
from itertools import count
from types import SimpleNamespace

from folders import command, played, write
from rolltap.traces.query import search
from rolltap.traces.query.dataset import Dataset
from rolltap.traces.query.filters import Filter
from rolltap.traces.query.matches import Match, first_match
from rolltap.traces.types import Message, Score, ToolCall


def calling(key, text, ensure_ascii=True):
    arguments = json.dumps({"command": text}, ensure_ascii=ensure_ascii)
    return played(key, said=["first", Message("assistant", tool_calls=(ToolCall("1", "bash", arguments),))])


def found(dataset, text):
    return [row["episode_id"] for row in dataset.query("SELECT episode_id FROM chosen ORDER BY 1", Filter(search=text))]


async def test_text_in_a_tool_call_is_found_with_its_place(tmp_path):
    await write(
        tmp_path,
        calling("quoted", 'grep "quoted phrase" notes'),
        calling("path", r"dir C:\dir\new"),
        [*played("scored"), Score(episode_id="scored", name="other", value=1, evidence='no "Quoted phrase" here')],
    )
    with Dataset(tmp_path) as dataset:
        matches = {}
        for text in ('"quoted phrase"', r"c:\dir"):
            dataset.prepare(Filter(search=text))
            for trace in dataset.traces(Filter(search=text)):
                matches[trace.episode.episode_id] = first_match(trace, text)
    assert matches == {
        "quoted": Match("calls", "reply", "quoted.1", before="grep ", text='"quoted phrase"', after=" notes"),
        "path": Match("calls", "reply", "path.1", before="dir ", text=r"C:\dir", after=r"\new"),
        "scored": Match("scores", "evidence", None, before="no ", text='"Quoted phrase"', after=" here"),
    }
    assert r"call path.1: dir C:\dir\new" in command("ls", tmp_path, "--search", r"C:\dir").stdout


async def test_any_part_of_any_argument_is_found_and_all_that_is_found_has_a_match(tmp_path):
    rng = random.Random(0)
    texts = {f"e{number}": "".join(rng.choices("ab\"\\/\n\t'<.*(|Ää語😀 ", k=12)) for number in range(12)}
    await write(tmp_path, *(calling(key, text, ensure_ascii=rng.random() < 0.5) for key, text in texts.items()))
    with Dataset(tmp_path) as dataset:
        for key, text in texts.items():
            sought = text[rng.randrange(5) :][:5].swapcase()
            dataset.prepare(Filter(search=sought))
            keys = found(dataset, sought)
            assert key in keys, sought
            assert keys == sorted(trace.episode.episode_id for trace in dataset.traces() if first_match(trace, sought))


async def test_two_searches_that_take_turns_both_end(tmp_path, monkeypatch):
    for number in range(3):
        await write(tmp_path, played(f"e{number}", said=["odd" if number % 2 else "even"]))
    with Dataset(tmp_path) as dataset:
        dataset.prepare()
        monkeypatch.setattr(search, "THREADS", 1)
        left = {}
        for text in ["odd", "even"] * 5:
            # A clock by which the time is up after one batch of files.
            readings = count(step=float("inf"))
            monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=readings.__next__))
            left.setdefault(text, []).append(dataset.prepare(Filter(search=text), seconds=1))
        assert all(shares[0] > 0 and shares[-1] == 0 for shares in left.values())
        assert (found(dataset, "odd"), found(dataset, "even")) == (["e1"], ["e0", "e2"])
