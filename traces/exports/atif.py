"""Harbor's Agent Trajectory Interchange Format: one trajectory for each episode, with its sub-agents' inside it.

Each step has its whole prompt's ids, so a trajectory grows with the square of its turns. It is written step by step.

The gateway does not know the agent's name, so it is `unknown`.
"""

import mimetypes
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from rolltap.traces.conversation import Chain, answered, conversation, offered, pieces, results_after, work_chains
from rolltap.traces.exports.base import Export, arguments, encode, openai_tools, present
from rolltap.traces.phases import Phase
from rolltap.traces.rewards import reward
from rolltap.traces.samples import by_id, token_ids
from rolltap.traces.types import Call, Image, Message, Trace

VERSION = "ATIF-v1.7"  # the first that embeds sub-agents
_IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp")


def write(export: Export, file: BinaryIO) -> None:
    for trace in export.traces(ids=True):
        chains = work_chains(trace)
        if not chains:
            export.leave_out_idle(trace)
            continue
        file.writelines(_Episode(trace, chains).trajectory(chains[0]))
        file.write(b"\n")
        export.rows += 1
        if sum(len(chain.calls) for chain in chains) < len(trace.calls):
            export.notes["left out side, graders' or undelivered calls from {}. --format otel has them"] += 1


def _list(name: str, items: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    """Stream a further member of an open JSON object: a list, whose items come as pieces of JSON."""
    yield b',"%s":[' % name.encode()
    for at, item in enumerate(items):
        if at:
            yield b","
        yield from item
    yield b"]"


class _Episode:
    def __init__(self, trace: Trace, chains: Sequence[Chain]) -> None:
        self._trace = trace
        self._chains = chains
        self._calls = by_id(trace)
        self._tools = offered(trace)
        self._started: dict[str, list[Chain]] = {}  # sub-agents, by the id of the call that started them
        for chain in chains:
            if chain.caller:
                self._started.setdefault(chain.caller.call_id, []).append(chain)

    def trajectory(self, first: Chain) -> Iterator[bytes]:
        """Stream the JSON of the agent whose first chain this is."""
        chains = [chain for chain in self._chains if chain.agent == first.agent]
        calls = [call for chain in chains for call in chain.calls]
        tools = openai_tools(self._tools[calls[0].call_id])
        head = {
            "schema_version": VERSION,
            "session_id": self._trace.episode.episode_id,
            "trajectory_id": self._name(first),
            "agent": present(
                name="unknown", version="unknown", model_name=calls[0].model, tool_definitions=tools or None
            ),
            "final_metrics": {
                "total_prompt_tokens": sum(call.prompt_tokens for call in calls),
                "total_completion_tokens": sum(call.completion_tokens for call in calls),
            },
        }
        if not first.caller:
            head["extra"] = self._outcome()
        yield encode(head).removesuffix(b"}")
        steps = (step for chain in chains for step in self._steps(chain))
        yield from _list("steps", ([encode({"step_id": number} | step)] for number, step in enumerate(steps, 1)))
        started = [chain for call in calls for chain in self._started.get(call.call_id, ())]
        if started:
            yield from _list("subagent_trajectories", map(self.trajectory, started))
        yield b"}"

    def _name(self, chain: Chain) -> str:
        return f"{self._trace.episode.episode_id}/{chain.number}"

    def _outcome(self) -> dict[str, Any]:
        trace = self._trace
        episode = trace.episode
        labels = present(
            task_id=episode.task_id,
            group_id=episode.group_id,
            phase=str(Phase.of(episode)) or None,
            status=episode.status,
            reward=reward(trace),
        )
        return labels | {"scores": trace.scores, "findings": trace.findings, "confessions": trace.confessions}

    def _steps(self, chain: Chain) -> Iterator[dict[str, Any]]:
        said = conversation(chain, self._calls)
        copied = 0
        if chain.kind in ("continuation", "alternative"):
            first = chain.calls[0]
            copied = first.shared_messages
            yield {"source": "system", "message": "", "extra": {"chain": chain.number, "new_chain": first.new_chain}}
        index = 0
        while index < len(said):
            message, call = said[index]
            results = results_after(said, index)
            step = self._step(message, call, results)
            if index < copied or (message.role == "assistant" and not call):
                step["is_copied_context"] = True
            yield step
            index += 1 + len(results)

    def _step(self, message: Message, call: Call | None, results: Sequence[Message]) -> dict[str, Any]:
        if message.role != "assistant":
            return {"source": "system" if message.role == "system" else "user", "message": _content(message)}
        seen = [
            present(source_call_id=asked and asked.id, content=_content(result))
            for asked, result in zip(answered(message, results), results, strict=True)
        ]
        if call and (started := self._started.get(call.call_id)):
            seen.append({"subagent_trajectory_ref": [{"trajectory_id": self._name(chain)} for chain in started]})
        actions = [
            {"tool_call_id": c.id, "function_name": c.name, "arguments": arguments(c)} for c in message.tool_calls
        ]
        return present(
            source="agent",
            message=_content(message),
            reasoning_content=message.reasoning or None,
            tool_calls=actions or None,
            observation={"results": seen} if seen else None,
            **(self._sampled(call) if call else {}),
        )

    def _sampled(self, call: Call) -> dict[str, Any]:
        metrics: dict[str, Any] = {"prompt_tokens": call.prompt_tokens, "completion_tokens": call.completion_tokens}
        if call.sampled_ids:
            prompt = token_ids(call, self._calls)
            del prompt[call.prompt_length :]
            metrics |= {"prompt_token_ids": prompt, "completion_token_ids": call.sampled_ids, "logprobs": call.logprobs}
        extra: dict[str, Any] = {
            "call_id": call.call_id,
            "weight_version": call.weight_version,
            "finish_reason": call.finish_reason,
        }
        if call.added:
            extra["added"] = call.added
        if call.memory:
            extra["memory"] = call.memory
        return {
            "timestamp": call.started_at,
            "model_name": call.model,
            "llm_call_count": 1,
            "metrics": metrics,
            "extra": extra,
        }


def _content(message: Message) -> object:
    return [_part(piece) for piece in pieces(message)] if message.images else message.content


def _part(piece: str | Image) -> dict[str, Any]:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    kind = mimetypes.guess_type(piece.url if piece.url.startswith("data:") else piece.url.partition("?")[0])[0]
    if kind not in _IMAGES:  # ATIF requires one of these
        return {"type": "text", "text": f"(image) {piece.url}"}
    return {"type": "image", "source": {"media_type": kind, "path": piece.url}}
