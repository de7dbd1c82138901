"""No file of a trace folder holds a secret."""

import base64
import json

import openai
import pytest

from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.base import EngineError
from rolltap.gateway.masking import IDS_DROPPED, Mask
from rolltap.traces.samples import by_id, samples, token_ids
from rolltap.traces.store.check import check
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Episode, Image, Message
from scripted import assistant, user
from served import served

SECRET, LABEL = 'zebra/"quartz"-é9', "[secret:SHOP_KEY]"


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", SECRET)
    async with served(tmp_path, secrets=["SHOP_KEY"]) as rig:
        rig.engine.default = "ok"
        yield rig


def everything(rig, episode="e1"):
    """All that is recorded, with the token ids decoded."""
    trace = rig.trace(episode)
    return repr(trace) + "".join(rig.gateway.codec.decode(token_ids(call, by_id(trace))) for call in trace.calls)


async def test_a_prompt_is_masked_before_it_is_tokenised_and_its_chain_holds(rig):
    history = [user(f"Use {SECRET}.")]
    await rig.ask(history)
    await rig.ask([*history, assistant("ok"), user(json.dumps({"result": json.dumps({"key": SECRET})}))])
    await rig.ask([user(f"Grade {SECRET}")], extra_headers={"X-Rolltap-Purpose": "self"})
    assert "quartz" not in everything(rig)
    assert (len(samples(rig.trace())), rig.prompt_text(1).count(LABEL)) == (1, 2)
    with pytest.raises(openai.BadRequestError, match="spell a secret"):
        await rig.client().completions.create(model="any", prompt=rig.ids(SECRET))


async def test_metadata_errors_details_evidence_and_kept_files_are_masked(rig):
    episode = (await rig.post("/episodes", {"metadata": {"note": SECRET}}))[1]["episode_id"]
    rig.engine.script = [[EngineError(f"broke on {SECRET}")]]
    with pytest.raises(openai.InternalServerError):
        await rig.ask([user("Hi")], episode)
    await rig.ask([user("Hi")], episode)
    _, ended = await rig.post(f"/episodes/{episode}/end", {"status": "crashed", "detail": f"KeyError: {SECRET!r}"})
    binary = base64.b64encode(b"\xff" + SECRET.encode() + b"\x00").decode()
    changes = [{"path": "a", "kind": "file", "content": SECRET}, {"path": "b", "kind": "file", "content": binary}]
    changes[1]["base64"] = True
    score = {"value": 1, "evidence": SECRET, "checks": [{"name": "a", "outcome": "failed", "detail": SECRET}]}
    await rig.post(
        f"/episodes/{episode}/assessment", {"scores": [score], "attempt": {"answer": SECRET, "changes": changes}}
    )

    trace = rig.trace(episode)
    assert "quartz" not in everything(rig, episode)
    assert (ended["detail"], json.loads(trace.episode.metadata)) == (f"KeyError: '{LABEL}'", {"note": LABEL})
    assert (trace.calls[0].error, trace.scores[0].evidence) == (f"broke on {LABEL}", LABEL)
    assert base64.b64decode(trace.attempt.changes[1].content) == b"\xff" + LABEL.encode() + b"\x00"


async def test_a_reply_that_spells_a_secret_is_delivered_but_neither_kept_nor_trained_on(rig):
    rig.engine.script = [f"It is {SECRET}"]
    said = (await rig.ask([user("Guess.")])).message.content
    await rig.ask([user("Guess."), assistant(said), user("More.")])
    trace = rig.trace()
    assert (said, trace.calls[0].error) == (f"It is {SECRET}", IDS_DROPPED)
    assert "quartz" not in everything(rig)
    assert [sum(sample.loss_mask) for sample in samples(trace)] == [len(trace.calls[1].sampled_ids)]
    assert check(TraceReader(rig.folder)).problems == []


def test_masking_keeps_a_row_readable_and_an_image_in_its_place():
    mask = Mask({"WORD": "prompted", "SELF": "secret:WORD"})
    row = mask.apply(Episode(episode_id="e", origin="prompted", cue="prompted"))
    assert (row.origin, row.cue, mask.apply(row)) == ("prompted", "[secret:WORD]", row)
    message = mask.apply(Message("user", "prompted after", images=(Image("data:,", at=8),)))
    assert message.content[message.images[0].at :] == " after"
    assert Mask().apply(row) is row


@pytest.mark.parametrize(("value", "message"), [("", "is not set"), ("abc", "fewer than 8"), ("123456789", "a number")])
def test_a_secret_that_cannot_be_masked_is_refused_by_name(monkeypatch, value, message):
    monkeypatch.setenv("SHOP_KEY", value)
    with pytest.raises(RolltapError, match=f"SHOP_KEY .*{message}"):
        Mask.from_environment(["SHOP_KEY"])
    assert not Mask.from_environment([], keys=["SHOP_KEY"])
