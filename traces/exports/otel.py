"""OpenTelemetry spans by the GenAI conventions, as OTLP's JSON: each line is one request to `/v1/traces`."""

import hashlib
from collections.abc import Iterator, Sequence
from datetime import datetime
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
    episode, chains = trace.episode, chain_tree(trace)
    calls, tools = by_id(trace), offered(trace)
    common = {"gen_ai.provider.name": "rolltap", "gen_ai.conversation.id": episode.episode_id}

    def span(
        key: str, parent: str | None, name: str, times: Sequence[datetime], fields: dict[str, Any]
    ) -> dict[str, Any]:
        operation, error = name.partition(" ")[0], fields.pop("message", None)
        return present(
            traceId=_id(episode.episode_id, "", 32),
            spanId=_id(episode.episode_id, key, 16),
            parentSpanId=parent and _id(episode.episode_id, parent, 16),
            name=name.strip(),
            kind=CLIENT if operation in ("chat", "text_completion") else INTERNAL,
            startTimeUnixNano=_nanoseconds(min(times)),
            endTimeUnixNano=_nanoseconds(max(times)),
            attributes=_attributes(common | {"gen_ai.operation.name": operation} | fields),
            status=present(code=ERROR, message=error) if fields.get("error.type") else None,
        )

    labels = {"task_id": episode.task_id, "group_id": episode.group_id, "reward": reward(trace)}
    fields: dict[str, Any] = {f"rolltap.{name}": value for name, value in labels.items()}
    fields |= {"rolltap.findings": sorted({finding.kind for finding in trace.findings}), "message": episode.detail}
    fields["error.type"] = None if episode.status in ("open", "done") else episode.status
    times = [episode.started_at, episode.recorded_at, *(score.recorded_at for score in trace.scores)]
    times += [time for call in trace.calls for time in (call.started_at, call.recorded_at)]
    yield span("episode", None, "invoke_agent", times, fields) | {"events": list(map(_evaluation, trace.scores))}
    agents = {chain.agent: f"agent {chain.number}" for chain in chains if chain.caller}
    for chain in chains:
        parent = agents.get(chain.agent, "episode")
        if chain.caller and chain.parent:
            times = [
                t
                for own in chains
                if own.agent == chain.agent
                for c in own.calls
                for t in (c.started_at, c.recorded_at)
            ]
            yield span(parent, agents.get(chains[chain.parent - 1].agent, "episode"), "invoke_agent", times, {})
        defined = [{"type": "function"} | function(tool) for tool in tools[chain.calls[0].call_id]]
        earlier: list[bytes] = []
        for message, call in conversation(chain, calls):
            if call:
                own = _chat(call, chain) | {"gen_ai.input.messages": (b"[%s]" % b",".join(earlier)).decode()}
                own["gen_ai.tool.definitions"] = encode(defined).decode() if defined else None
                operation = "text_completion" if call.dialect == "completions" else "chat"
                name = f"{operation} {call.requested_model or call.model}"
                yield span(f"call {call.call_id}", parent, name, [call.started_at, call.recorded_at], own)
            earlier.append(encode(_message(message)))
        for call, after in zip(chain.calls, chain.calls[1:], strict=False):
            results = [message for message in after.messages if message.role == "tool"]
            for at, (asked, result) in enumerate(zip(answered(call.reply, results), results, strict=True)):
                if asked:
                    used = {
                        "name": asked.name,
                        "type": "function",
                        "call.id": asked.id,
                        "call.arguments": asked.arguments,
                    }
                    own = {
                        f"gen_ai.tool.{name}": value for name, value in (used | {"call.result": result.content}).items()
                    }
                    times = [call.recorded_at, after.started_at]  # the gateway sees no more of when a tool ran
                    yield span(f"tool {call.call_id} {at}", parent, f"execute_tool {asked.name}", times, own)


def _chat(call: Call, chain: Chain) -> dict[str, Any]:
    finish, sampling = (
        "tool_call" if call.finish_reason == "tool_calls" else call.finish_reason or "error",
        call.sampling,
    )
    return {
        "gen_ai.request.model": call.requested_model or call.model,
        "gen_ai.request.temperature": sampling.temperature,
        "gen_ai.request.top_p": sampling.top_p,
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
    fields = {"name": score.name, "score.value": score.value, "explanation": score.evidence or None}
    own: dict[str, Any] = {f"gen_ai.evaluation.{name}": value for name, value in fields.items()}
    own |= {"rolltap.tier": score.tier, "rolltap.audit": score.audit}
    own["error.type"] = "verifier_fault" if score.value is None else None
    time = _nanoseconds(score.recorded_at)
    return {"timeUnixNano": time, "name": "gen_ai.evaluation.result", "attributes": _attributes(own)}


def _message(message: Message) -> dict[str, Any]:
    parts = [_part(piece) for piece in pieces(message)]
    if message.role == "tool":
        response = {"type": "tool_call_response", "id": message.tool_call_id, "response": message.content}
        parts = [response, *map(_part, message.images)]
    parts[:0] = [{"type": "reasoning", "content": message.reasoning}] * bool(message.reasoning)
    parts += [{"type": "tool_call", "id": c.id, "name": c.name, "arguments": arguments(c)} for c in message.tool_calls]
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
    """The same in every export, so that sending one twice does not double it."""
    return hashlib.sha256(f"{episode_id}\n{key}".encode()).hexdigest()[:digits]


def _nanoseconds(time: datetime) -> str:
    return f"{int(time.replace(microsecond=0).timestamp())}{time.microsecond:06}000"
