"""The parsers of engines' answers, on any cutting of the bytes and on garbage."""

import asyncio
import json
import math
from contextlib import suppress
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from rolltap.gateway.engines.base import EngineError, Generation
from rolltap.gateway.engines.remote import stream
from rolltap.gateway.engines.remote.http1 import Chunks
from rolltap.gateway.engines.remote.llamacpp import LlamaCppEngine
from rolltap.gateway.engines.remote.nucleus import TOLERANCE, sampled_logprob
from rolltap.gateway.engines.remote.sglang import ServerInfo, SglangEngine
from rolltap.gateway.engines.remote.vllm import VllmEngine

PROMPT = [7, 8, 9]
TEXT = 'é\n\ndata: {"error": "\u2028", "prompt_token_ids":['
COMPACT = ",", ":"
KINDS = ["vllm", "sglang", "sglang-incremental", "sglang-ahead"]


class Canned:
    """In place of a transport: once it is written to, it gives these reads, and then its end."""

    def __init__(self, protocol, reads):
        self.protocol, self.reads = protocol, reads
        protocol.connection_made(self)

    def is_closing(self):
        return False

    def write(self, _):
        asyncio.get_running_loop().call_soon(self.deliver)

    def deliver(self):
        if self.reads:
            self.protocol.data_received(self.reads.pop(0))
            asyncio.get_running_loop().call_soon(self.deliver)
        else:
            self.protocol.connection_lost(None)

    def abort(self):
        pass


def cut(data, cuts):
    return [data[a:b] for a, b in pairwise(sorted({0, len(data), *(at % (len(data) + 1) for at in cuts)}))]


def framed(body, framing, cuts=()):
    if framing != "chunks":
        return b"HTTP/1.1 200 OK\r\n%b\r\n%b" % (b"Content-Length: %d\r\n" % len(body) * (framing == "length"), body)
    chunks = [b"%X%b\r\n%b\r\n" % (len(part), b";x=y" * (len(part) % 2), part) for part in cut(body, cuts)]
    return b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%b0\r\nTrailer: 1\r\n\r\n" % b"".join(chunks)


def parse(kind, answer, cuts=(), streamed=True, limit=100):
    """The reply that an engine makes of an HTTP answer, which arrives in reads cut at `cuts`."""

    async def connect(loop, make_protocol, *_, **__):
        protocol = make_protocol()
        return Canned(protocol, cut(answer, cuts)), protocol

    async def run():
        if kind == "llamacpp":
            engine = LlamaCppEngine("", SimpleNamespace(encode=lambda *_, **__: SimpleNamespace(ids=[1])))
        else:
            engine = VllmEngine("") if kind == "vllm" else SglangEngine("")
        engine._info = ServerInfo(100, kind == "sglang-incremental")
        return [tokens async for tokens in engine.generate(Generation(PROMPT, limit, frozenset(), stream=streamed))]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(asyncio.BaseEventLoop, "create_connection", connect)
        pieces = asyncio.run(run())
    return [pair for piece in pieces for pair in zip(piece.ids, piece.logprobs, strict=True)], pieces[-1].finish


def events(kind, steps):
    """A valid stream's events, for steps of (id, log-probability) pairs."""
    whole, done = [pair for step in steps for pair in step], 0
    if kind == "llamacpp":
        scored = [{"id": token, "prob": math.exp(value), "top_probs": [{"id": 1}]} for token, value in whole]
        counts = {"tokens_evaluated": len(PROMPT), "tokens_predicted": len(whole), "stop_type": "eos"}
        yield counts | {"tokens": [token for token, _ in whole], "completion_probabilities": scored}
        return
    for at, step in enumerate(steps):
        done, last = done + len(step), at == len(steps) - 1
        counts = {"prompt_tokens": len(PROMPT), "completion_tokens": done}
        if kind == "vllm":
            choice = {
                "text": TEXT,
                "token_ids": [token for token, _ in step],
                "finish_reason": "stop" if last else None,
            }
            choice |= {"logprobs": {"token_logprobs": [value for _, value in step]}, "prompt_token_ids": PROMPT}
            yield {"choices": [choice], "usage": counts}
        else:
            shown = {"sglang": whole[:done], "sglang-incremental": step, "sglang-ahead": whole[: done + 1]}[kind]
            meta = counts | {"output_token_logprobs": [[value, token, None] for token, value in shown]}
            meta["finish_reason"] = {"type": "stop"} if last else None
            yield {"text": TEXT, "output_ids": [token for token, _ in shown], "meta_info": meta}
    if kind == "vllm":
        yield {"choices": [], "usage": counts}


def wire(items, newline="\n"):
    lines = [
        ": ping",
        *(f"data: {json.dumps(item, ensure_ascii=False, separators=COMPACT)}" for item in items),
        "data: [DONE]",
    ]
    return "".join(line + newline * 2 for line in lines).encode()


STEPS = st.lists(
    st.lists(st.tuples(st.integers(0, 200_000), st.floats(-30, 0)), min_size=1, max_size=3), min_size=1, max_size=6
)
CUTS = st.lists(st.integers(0, 5000), max_size=30)
FRAMINGS = st.sampled_from(["chunks", "length", "close"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(["stop", "limit"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["error", "type", "id"]), inner),
    max_leaves=4,
)


def damaged(value, draw):
    """With one part, at any depth, replaced or removed."""
    if not isinstance(value, dict | list) or not value or not draw(st.integers(0, 9)):
        return draw(VALUES)
    value = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 5)):
        value[key] = damaged(value[key], draw)
    else:
        del value[key]
    return value


@given(st.sampled_from(KINDS), STEPS, FRAMINGS, CUTS, CUTS, st.sampled_from(["\n", "\r\n"]))
def test_any_cutting_gives_the_same_tokens(kind, steps, framing, chunk_cuts, cuts, newline):
    answer, expected = framed(wire(events(kind, steps), newline), framing, chunk_cuts), [p for s in steps for p in s]
    assert parse(kind, answer, cuts) == parse(kind, answer, range(len(answer))) == (expected, "stop")


@given(st.sampled_from(KINDS), STEPS, FRAMINGS, CUTS, st.data())
def test_a_stream_that_lost_an_event_or_its_end_is_never_a_short_reply(kind, steps, framing, cuts, data):
    items = list(events(kind, steps))
    whole = framed(wire(items), framing, cuts)
    del items[data.draw(st.integers(0, len(items) - 1))]
    for broken in (framed(wire(items), framing), whole[: data.draw(st.integers(0, len(whole)))]):
        with suppress(EngineError):
            assert parse(kind, broken, cuts) == ([pair for step in steps for pair in step], "stop")


@pytest.mark.parametrize("kind", ["vllm", "sglang", "sglang-incremental", "llamacpp"])
@given(STEPS, FRAMINGS, CUTS, st.data())
def test_garbage_is_an_engine_error_or_a_well_formed_reply(kind, steps, framing, cuts, data):
    def spoiled(sent):
        start, junk = data.draw(st.integers(0, len(sent))), data.draw(st.binary(max_size=3) | st.just(b"[" * 5000))
        return sent[:start] + junk + sent[start + data.draw(st.integers(0, 3)) :]

    streamed, layer = (
        kind != "llamacpp" and data.draw(st.booleans()),
        data.draw(st.sampled_from(["json", "body", "http"])),
    )
    items = list(events(kind, steps if streamed else steps[:1]))
    if layer == "json":
        at = data.draw(st.integers(0, len(items) - 1)) if streamed else 0
        items[at] = damaged(items[at], data.draw)
    body = wire(items) if streamed else json.dumps(items[0]).encode()
    answer = framed(spoiled(body) if layer == "body" else body, framing, cuts)
    with suppress(EngineError):
        pairs, finish = parse(kind, spoiled(answer) if layer == "http" else answer, cuts, streamed, limit=20)
        assert finish and len(pairs) <= 20 and all(0 <= token < 2**31 and math.isfinite(v) for token, v in pairs)


@given(st.lists(st.sampled_from([b"\r\n", b"0", b"5", b"x"])).map(b"".join), CUTS, CUTS)
def test_a_chunks_content_is_never_taken_for_a_chunks_head(body, chunk_cuts, cuts):
    chunks, reads = Chunks(), cut(framed(body, "chunks", chunk_cuts).partition(b"\r\n\r\n")[2], cuts)
    content, ended = zip(*((chunks.feed(read), chunks.ended) for read in reads), strict=True)
    assert (b"".join(content), ended.index(True)) == (body, len(reads) - 1)


def test_a_line_without_end_is_an_error(monkeypatch):
    monkeypatch.setattr(stream, "MAX_LINE", 100)
    with pytest.raises(EngineError, match="line of over 100"):
        parse("vllm", framed(b"x" * 200, "length"), [60, 120])


@given(
    st.lists(st.floats(-15, 15), min_size=2, max_size=40, unique=True),
    st.sampled_from([0.01, 0.6, 1.0, 2.0]),
    st.sampled_from([0.0, 0.55, 0.93, 1.0]),
    st.data(),
)
def test_a_log_probability_from_the_likeliest_tokens_is_right_or_withheld(logits, temperature, top_p, data):
    logits.sort(reverse=True)
    own = [value - math.log(sum(map(math.exp, logits))) for value in logits]
    weights = [math.exp((value - logits[0]) / temperature) for value in logits]
    shares = [sum(weights[:size]) / sum(weights) for size in range(1, len(logits) + 1)]
    assume(min(a - b for a, b in pairwise(logits)) > 1e-6)
    assume(top_p in (0, 1) or all(abs(share - top_p) > TOLERANCE for share in shares))  # or either cut is fair
    size = len(logits) if top_p == 1 else next(at + 1 for at, share in enumerate(shares) if share >= top_p)
    token, listed = data.draw(st.integers(0, size - 1)), data.draw(st.integers(1, len(logits)))
    expected = (logits[token] - logits[0]) / temperature - math.log(sum(weights[:size]))
    assert sampled_logprob(dict(enumerate(own)), len(own), token, temperature, top_p) == pytest.approx(
        expected, abs=1e-6
    )
    partial = sampled_logprob(dict(enumerate(own[:listed])), len(own), token, temperature, top_p)
    assert partial is None or partial == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"min_p": 0.3}], ids=str)
def test_a_log_probability_after_a_cut_is_withheld_until_the_list_passes_it(cut):
    own = [math.log(share) for share in (0.4, 0.25, 0.15, 0.1, 0.06, 0.04)]
    found = [sampled_logprob(dict(enumerate(own[:listed])), 6, 1, 1.0, 1.0, **cut) for listed in (2, 4, 6)]
    assert found == pytest.approx([None, math.log(0.25 / 0.8), math.log(0.25 / 0.8)])
