"""Turn a conversation that no model sampled into an episode's calls."""

from collections.abc import Sequence

from rolltap.traces.types import Call, Message


def scripted_calls(episode_id: str, messages: Sequence[Message]) -> tuple[Call, ...]:
    """Make one chain, with a call for each of the assistant's messages. What follows the last is left out."""
    calls: list[Call] = []
    shared = 0
    for index, message in enumerate(messages):
        if message.role != "assistant":
            continue
        call = Call(
            call_id=f"{episode_id}-{len(calls)}",
            episode_id=episode_id,
            parent_id=calls[-1].call_id if calls else None,
            new_chain=None if calls else "first",
            trainable=False,
            shared_messages=shared,
            messages=tuple(messages[shared:index]),
            tools=None if calls else (),
            reply=message,
            finish_reason="tool_calls" if message.tool_calls else "stop",
        )
        calls.append(call)
        shared = index + 1
    return tuple(calls)
