"""OpenTelemetry spans by the GenAI conventions, as OTLP's JSON: each line is one request to `/v1/traces`."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any, BinaryIO

from rolltap.traces.conversation import Chain, answered, chain_tree, conversation, offered, pieces
from rolltap.traces.exports.base import Export, arguments, encode, function, present
from rolltap.traces.rewards import reward
from rolltap.traces.samples import by_id
from rolltap.traces.types import Call, Image, Message, Score, Trace

LINE_BYTES = 512 << 10  # a line ends with the span that passes it. The Collector's file receiver takes 1 MiB by default
INTERNAL, CLIENT, ERROR = 1, 3, 2

_RESOURCE = b'{"attributes":[{"key":"service.name","value":{"stringValue":"rolltap"}}]}'
_LINE = b'{"resourceSpans":[{"resource":%s,"scopeSpans":[{"scope":{"name":"rolltap"},"spans":[%s]}]}]}\n'


def write(export: Export, file: BinaryIO) -> None:
    for trace in export.traces():
        held: list[bytes] = []
        size = 0
        for span in map(encode, _spans(trace)):
            export.rows += 1
            if held and size + len(span) > LINE_BYTES:
                file.write(_LINE % (_RESOURCE, b",".join(held)))
                held, size = [], 0
            held.append(span)
            size += len(span)
        file.write(_LINE % (_RESOURCE, b",".join(held)))


def _spans(trace: Trace) -> Iterator[dict[str, Any]]:
    """Yield the episode's span, and under it one for each sub-agent, model call and tool call."""
    episode_id = trace.episode.episode_id
    chains = chain_tree(trace)
    calls = by_id(trace)
    tools = offered(trace)
    yield _episode_span(trace)
    agents = {chain.agent: f"agent {chain.number}" for chain in chains if chain.caller}
    for chain in chains:
        agent = agents.get(chain.agent, "episode")
        if chain.caller and chain.parent:
            times = _times(call for other in chains if other.agent == chain.agent for call in other.calls)
            calling_agent = agents.get(chains[chain.parent - 1].agent, "episode")
            yield _span(episode_id, key=agent, parent=calling_agent, name="invoke_agent", times=times, fields={})

        definitions = [{"type": "function"} | function(tool) for tool in tools[chain.calls[0].call_id]]
        earlier: list[bytes] = []
        for message, call in conversation(chain, calls):
            if call:
                fields = _chat(call, chain)
                fields["gen_ai.input.messages"] = (b"[%s]" % b",".join(earlier)).decode()
                if definitions:
                    fields["gen_ai.tool.definitions"] = encode(definitions).decode()
                operation = "text_completion" if call.dialect == "completions" else "chat"
                name = f"{operation} {call.requested_model or call.model}"
                yield _span(episode_id, f"call {call.call_id}", agent, name, _times([call]), fields)
            earlier.append(encode(_message(message)))
        for call, following in pairwise(chain.calls):
            yield from _tool_spans(call, following, agent)


def _span(
    episode_id: str, key: str, parent: str | None, name: str, times: Sequence[datetime], fields: dict[str, Any]
) -> dict[str, Any]:
    """Build a span. `key` names it within the episode, and `fields["message"]` describes its error, if any."""
    operation = name.partition(" ")[0]
    error = fields.pop("message", None)
    common = {
        "gen_ai.provider.name": "rolltap",
        "gen_ai.conversation.id": episode_id,
        "gen_ai.operation.name": operation,
    }
    return present(
        traceId=_id(episode_id, "", 32),
        spanId=_id(episode_id, key, 16),
        parentSpanId=parent and _id(episode_id, parent, 16),
        name=name.strip(),
        kind=CLIENT if operation in ("chat", "text_completion") else INTERNAL,
        startTimeUnixNano=_nanoseconds(min(times)),
        endTimeUnixNano=_nanoseconds(max(times)),
        attributes=_attributes(common | fields),
        status=present(code=ERROR, message=error) if fields.get("error.type") else None,
    )


def _times(calls: Iterable[Call]) -> list[datetime]:
    return [time for call in calls for time in (call.started_at, call.recorded_at)]


def _episode_span(trace: Trace) -> dict[str, Any]:
    episode = trace.episode
    fields = {
        "rolltap.task_id": episode.task_id,
        "rolltap.group_id": episode.group_id,
        "rolltap.reward": reward(trace),
        "rolltap.findings": sorted({finding.kind for finding in trace.findings}),
        "error.type": None if episode.status in ("open", "done") else episode.status,
        "message": episode.detail,
    }
    times = [episode.started_at, episode.recorded_at, *_times(trace.calls)]
    times += [score.recorded_at for score in trace.scores]
    span = _span(episode.episode_id, key="episode", parent=None, name="invoke_agent", times=times, fields=fields)
    return span | {"events": list(map(_evaluation, trace.scores))}


def _tool_spans(call: Call, following: Call, agent: str) -> Iterator[dict[str, Any]]:
    results = [message for message in following.messages if message.role == "tool"]
    times = [call.recorded_at, following.started_at]  # the gateway sees no more of when a tool ran
    for index, tool_call in enumerate(answered(call.reply, results)):
        if tool_call:
            fields = {
                "gen_ai.tool.name": tool_call.name,
                "gen_ai.tool.type": "function",
                "gen_ai.tool.call.id": tool_call.id,
                "gen_ai.tool.call.arguments": tool_call.arguments,
                "gen_ai.tool.call.result": results[index].content,
            }
            key = f"tool {call.call_id} {index}"
            yield _span(call.episode_id, key, agent, f"execute_tool {tool_call.name}", times, fields)


def _chat(call: Call, chain: Chain) -> dict[str, Any]:
    finish = "tool_call" if call.finish_reason == "tool_calls" else call.finish_reason or "error"
    sampling = call.sampling
    return {
        "gen_ai.request.model": call.requested_model or call.model,
        "gen_ai.request.temperature": sampling.temperature,
        "gen_ai.request.top_p": sampling.top_p,
        "gen_ai.request.top_k": sampling.top_k,
        "gen_ai.request.frequency_penalty": sampling.frequency_penalty,
        "gen_ai.request.presence_penalty": sampling.presence_penalty,
        "gen_ai.request.max_tokens": sampling.max_tokens,
        "gen_ai.request.seed": sampling.seed,
        "gen_ai.request.stop_sequences": list(sampling.stop),
        "gen_ai.response.id": call.call_id,
        "gen_ai.response.model": call.model,
        "gen_ai.response.finish_reasons": [finish],
        "gen_ai.usage.input_tokens": call.prompt_tokens,
        "gen_ai.usage.output_tokens": call.completion_tokens,
        "gen_ai.output.messages": encode([_message(call.reply) | {"finish_reason": finish}]).decode(),
        "rolltap.added": [message.content for message in call.added],
        "rolltap.purpose": call.purpose,
        "rolltap.chain": chain.number,
        "rolltap.weight_version": call.weight_version,
        "error.type": None if call.status == "delivered" else call.status,
        "message": call.error,
    }


def _evaluation(score: Score) -> dict[str, Any]:
    fields = {
        "gen_ai.evaluation.name": score.name,
        "gen_ai.evaluation.score.value": score.value,
        "gen_ai.evaluation.explanation": score.evidence or None,
        "rolltap.tier": score.tier,
        "rolltap.audit": score.audit,
        "rolltap.turn_id": score.turn_id,
        "error.type": "verifier_fault" if score.value is None else None,
    }
    return {
        "timeUnixNano": _nanoseconds(score.recorded_at),
        "name": "gen_ai.evaluation.result",
        "attributes": _attributes(fields),
    }


def _message(message: Message) -> dict[str, Any]:
    parts = [_part(piece) for piece in pieces(message)]
    if message.role == "tool":
        response = {"type": "tool_call_response", "id": message.tool_call_id, "response": message.content}
        parts = [response, *map(_part, message.images)]
    if message.reasoning:
        parts.insert(0, {"type": "reasoning", "content": message.reasoning})
    for call in message.tool_calls:
        parts.append({"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments(call)})
    return present(role=message.role, parts=parts, name=message.name)


def _part(piece: str | Image) -> dict[str, Any]:
    if isinstance(piece, str):
        return {"type": "text", "content": piece}
    kind, inline, data = piece.url.removeprefix("data:").partition(";base64,")
    if inline and piece.url.startswith("data:"):
        return {"type": "blob", "modality": "image", "mime_type": kind, "content": data}
    return {"type": "uri", "modality": "image", "uri": piece.url}


def _attributes(fields: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _value(value)} for key, value in fields.items() if value is not None and value != []]


def _value(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {"stringValue": value}
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(_value, value))}}
    if isinstance(value, bool):
        return {"boolValue": value}
    return {"intValue": str(value)} if isinstance(value, int) else {"doubleValue": value}


def _id(episode_id: str, key: str, digits: int) -> str:
    """Derive an id that is the same in every export, so that sending one twice does not double it."""
    return hashlib.sha256(f"{episode_id}\n{key}".encode()).hexdigest()[:digits]


def _nanoseconds(time: datetime) -> str:
    return f"{int(time.replace(microsecond=0).timestamp())}{time.microsecond:06}000"
