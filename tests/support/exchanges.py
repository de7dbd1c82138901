"""What the tests of several dialects share: replies in each family's form, damaged bodies, and random replies."""

import copy

from hypothesis import strategies as st

from rolltap.gateway.types import Delta, Finished, Reasoning, RequestError, Started, Text
from rolltap.traces.samples import samples
from rolltap.traces.types import Call, Message, ToolCall

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


def call_text(name, path, template="smollm2"):
    """A tool call, spaced as no client would send it back."""
    if template == "qwen3_coder":
        return f"<tool_call>\n<function={name}>\n<parameter=path>\n{path}\n</parameter>\n</function>\n</tool_call>"
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"path":  "{path}"}}}}\n</tool_call>'


def assert_parsed_or_refused(exchange, body):
    try:
        request = exchange(**body).request
    except RequestError as refusal:
        assert refusal.status == 400
    else:
        assert request.messages and all(isinstance(message.content, str) for message in request.messages)


def tool_conversation(rig, template):
    """Scripts four replies: two calls at once, one call, an answer, and another for a further question."""
    think = "<think>\nLook first.\n</think>\n\n" if template == "qwen3" else ""
    both = f"{call_text('read', 'é.txt', template)}\n{call_text('stat', 'b.txt', template)}"
    split = rig.ids("he") + rig.ids("llo")
    assert split != rig.ids("hello")
    end = min(rig.gateway.codec.stop_ids)
    rig.engine.script = [f"{think}Both 🦩 files.\n{both}", think + call_text("read", "c.txt", template), [*split, end]]
    rig.engine.default = "Bye."


def assert_one_exact_chain(rig, calls):
    """Each prompt that the engine saw extends the last one and its reply, and just the replies carry loss."""
    assert [call.new_chain for call in rig.trace().calls] == ["first"] + [None] * (calls - 1)
    ids, mask = [], []
    for generation, given in rig.engine.seen:
        prompt = list(generation.prompt_ids)
        assert prompt[: len(ids)] == ids
        mask += [0] * (len(prompt) - len(ids)) + [1] * len(given)
        ids = prompt + given
    [sample] = samples(rig.trace())
    assert (list(sample.input_ids), list(sample.loss_mask)) == (ids, mask)


def _places(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key), item
            yield from _places(item, (*path, key))


def damaged(body):
    """A valid body with a few of its values removed, or swapped for junk or for values from elsewhere in it."""
    paths, values = zip(*_places(body), strict=True)
    junk = st.sampled_from([..., None, True, -1, 0, 2**70, 0.5, "", "x", "\ud83e", [], [[]], [None], {}, {"": {}}])

    def damage(edits):
        result = copy.deepcopy(body)
        for (*way, last), value in edits:
            try:
                holder = result
                for key in way:
                    holder = holder[key]
                if value is ...:
                    del holder[last]
                else:
                    holder[last] = copy.deepcopy(value)
            except (LookupError, TypeError):
                continue  # an earlier edit took the place away
        return result

    edit = st.tuples(st.sampled_from(paths), junk | st.sampled_from(values))
    return st.lists(edit, min_size=1, max_size=3).map(damage)


_TEXTS = st.text(min_size=1, max_size=6) | st.sampled_from(["\n\n", "\r\ndata: ", "%s", '"}]', "\u2028"])
_ARGUMENTS = st.sampled_from(["{}", "", '{"a":\n[1, "é"]}', "{", "[1]"])


@st.composite
def replies(draw, choices=1):
    """The events of a call, with parts of any kind in any order."""
    part = st.builds(Text, _TEXTS) | st.builds(Reasoning, _TEXTS) | st.builds(ToolCall, _TEXTS, _TEXTS, _ARGUMENTS)
    deltas = draw(st.lists(st.builds(Delta, st.integers(0, choices - 1), part), max_size=8))
    calls = []
    for choice in range(choices):
        parts = [delta.part for delta in deltas if delta.choice == choice]
        text, reasoning = ("".join(p.text for p in parts if isinstance(p, kind)) for kind in (Text, Reasoning))
        reply = Message("assistant", text, reasoning, tuple(p for p in parts if isinstance(p, ToolCall)))
        finish = draw(st.sampled_from(["length", "tool_calls" if reply.tool_calls else "stop"]))
        counts = {"prompt_tokens": 7, "completion_tokens": len(parts)}
        calls.append(Call(call_id=f"c{choice}", episode_id="e", reply=reply, finish_reason=finish, **counts))
    return [Started("e", "c0", draw(st.sampled_from([0, 7]))), *deltas, Finished(tuple(calls))]
