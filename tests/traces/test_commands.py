import pandas as pd
import pytest
from msgspec.structs import replace

from rolltap.traces.store.reader import TraceReader
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Call, Episode, Image, Message, Score, SideRule

PICTURES = Image("data:image/png;base64," + "A" * 5000, 5, "low"), Image("https://example.com/b.png", 9)
HOSTED = Call(
    call_id="h1",
    episode_id="hosted",
    new_chain="first",
    trainable=False,
    model="provider/model",
    prompt_tokens=70,
    completion_tokens=9,
    messages=(Message("user", "Look: and then", images=PICTURES),),
    response_schema='{"type":"object"}',
)
OWN = Call(
    call_id="o1",
    episode_id="own",
    new_chain="first",
    prompt_ids=(1, 2),
    sampled_ids=(3,),
    logprobs=(-0.5,),
    prompt_tokens=2,
    completion_tokens=1,
    finish_reason="stop",
    stop_string="\n\n",
)
ROWS = [
    HOSTED,
    replace(HOSTED, call_id="h2", parent_id="h1", new_chain=None, shared_messages=2, messages=()),
    Score(episode_id="hosted", value=0.5),
    Episode(episode_id="own", side_calls=(SideRule("small", "a title"),)),
    OWN,
    replace(OWN, call_id="o2", purpose="side", new_chain="history_changed"),
    replace(HOSTED, call_id="o3", episode_id="own"),
    replace(OWN, call_id="f1", episode_id="failed", status="failed"),
    Episode(episode_id="idle-1"),
    Episode(episode_id="idle-2"),
]


@pytest.fixture(autouse=True)
async def folder(tmp_path):
    writer = TraceWriter(tmp_path / "t")
    await writer.append(ROWS)
    await writer.close()
    return tmp_path / "t"


def test_images_and_side_rules_come_back_from_parquet(folder):
    hosted, own = TraceReader(folder).read(["hosted", "own"])
    assert hosted.calls[0].messages == HOSTED.messages and own.episode.side_calls == ROWS[3].side_calls


def test_hosted_episodes_are_listed_and_scored_and_pass_the_check(cli):
    rows = {line.split()[0]: line.split()[3:] for line in cli("traces", "ls", "t").stdout.splitlines()}
    assert rows["episode"] == ["calls", "side", "chains", "prompt", "sampled", "reward", "signs"]
    assert (rows["hosted"], rows["own"]) == (["2", "0", "hosted", "140", "18", "0.5"], ["3", "1", "1", "74", "11", "-"])
    assert cli("traces", "check", "t").stdout == "5 episodes, 6 calls, 0 problems\n"


def test_show_puts_images_in_their_places_and_tells_how_a_call_differs(cli):
    shown = " ".join(cli("traces", "show", "t", "hosted").stdout.split())
    assert "Look: (image) data:image/png;base64, 5,022 characters and (image) https://example.com/b.png then" in shown
    assert "hosted provider/model 70 prompt + 9 completion" in shown and 'schema: {"type":"object"}' in shown
    shown = cli("traces", "show", "t", "own").stdout
    assert "side calls: any that asks for small and that says 'a title'" in shown
    assert shown.count("purpose: side") == 1 and r"reply (stop at '\n\n')" in shown


def test_an_export_counts_what_it_left_out(cli, tmp_path):
    assert cli("traces", "export", "t", "--out", "out.parquet").stderr.splitlines() == [
        "warning: left out 2 episodes: no call was made",
        "warning: left out 1 episode: a hosted model answered, and it gives no token ids",
        "warning: left out 1 episode: no task call was delivered",
        "warning: left out a hosted model's calls from 1 episode: they have no token ids",
    ]
    assert pd.read_parquet(tmp_path / "out.parquet").episode_id.tolist() == ["own"]
