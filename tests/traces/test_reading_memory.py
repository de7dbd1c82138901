"""What a reader holds at once follows the size of the rows, also when each call stores its whole prompt."""

import pytest
from msgspec.structs import replace

from folders import EXPORTS, command, played, write
from rolltap.traces.query.batching import BATCH_BYTES
from rolltap.traces.store.reader import TraceReader

CALLS, EPISODES = 6, 8


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, read = [], TraceReader.read

    def counting(self, episode_ids, ids=True):
        sizes.append(len(episode_ids))
        return read(self, episode_ids, ids)

    monkeypatch.setattr(TraceReader, "read", counting)
    return sizes


def forgetful(key, text, ids):
    """Make an episode whose calls share nothing with each other, and all send the same."""
    episode, call, score = played(key, reward=int(key) % 2, asked=text, group_id="group")
    call = replace(call, prompt_ids=ids, prompt_tokens=len(ids))
    return [episode, *(replace(call, call_id=f"{key}.{turn}") for turn in range(CALLS)), score]


async def test_large_episodes_are_read_a_few_at_a_time(tmp_path, batch_sizes):
    text = "x" * (BATCH_BYTES // 2 // CALLS)
    folder = await write(tmp_path / "t", *(forgetful(str(number), text, (1, 2)) for number in range(EPISODES)))
    for form in ("samples", "dpo", "csv"):  # each plans its own batches
        command("export", folder, "--format", form, "--out", tmp_path / f"out.{EXPORTS[form]}")
    command("check", folder)
    assert batch_sizes == [2] * (4 * EPISODES // 2)


async def test_repeated_ids_and_messages_are_held_once(tmp_path):
    ids = (70_000, -1, 2**31 - 1, 70_000)
    [trace] = TraceReader(await write(tmp_path, forgetful("1", "Do it again.", ids)))
    assert {call.prompt_ids for call in trace.calls} == {ids}
    assert len({id(token) for call in trace.calls for token in call.prompt_ids}) == len(set(ids))
    assert len({id(call.messages[0]) for call in trace.calls}) == 1
