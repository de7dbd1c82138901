"""Turn an episode into samples to imitate, whichever model produced it. Pure functions."""

from collections.abc import Iterator

from msgspec.structs import replace

from rolltap.gateway.episodes.history import History
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.types import Request, RequestError
from rolltap.traces.samples import by_id, chains, sample_of, shared_length, task_calls
from rolltap.traces.types import Call, Sample, Trace


class Unusable(Exception):
    """An episode cannot be trained on. The message finishes the phrase "episodes that ..."."""


def has_own_ids(trace: Trace, codec: Codec) -> bool:
    """Tell whether every call was recorded as ids of this model's tokenizer and template."""
    return all(
        call.sampled_ids
        and call.tokenizer_hash == codec.tokenizer_hash
        and call.template_hash in (codec.template_hash, "")
        for call in task_calls(trace)
    )


def examples(trace: Trace, codec: Codec) -> list[Sample]:
    """Build an episode's samples: from its ids if they are this model's, or else by this model's chat template."""
    if has_own_ids(trace, codec):
        calls = by_id(trace)
        whole = ([call for call in chain if _worth_imitating(call)] for chain in chains(trace))
        return [replace(sample_of(chain, calls), logprobs=()) for chain in whole if chain]
    found: list[Sample] = []
    for ids, start in _rendered(trace, codec):
        mask: tuple[int, ...] = ()
        if found:
            earlier = found[-1].input_ids
            if len(earlier) <= start and ids[: len(earlier)] == earlier:  # this call extends it, so one sample has both
                mask = found.pop().loss_mask
        mask += (0,) * (start - len(mask))
        mask += (1,) * (len(ids) - start)
        found.append(Sample(trace.episode.episode_id, ids, mask, logprobs=()))
    return found


def _worth_imitating(call: Call) -> bool:
    """Reject a reply that would teach the model to stop in mid-sentence, or to write a broken tool call."""
    return call.finish_reason != "length" and not call.malformed


def _rendered(trace: Trace, codec: Codec) -> Iterator[tuple[tuple[int, ...], int]]:
    """Yield the ids of each whole reply with its prompt, and where in them the reply starts."""
    history = History(trace.calls)
    for call in task_calls(trace):
        if not _worth_imitating(call) or call.call_id not in history.calls:
            continue
        messages = tuple(history.messages_of(call))
        if any(message.images for message in messages):
            raise Unusable("hold an image")
        if len(messages[-1].tool_calls) > 1 and not codec.format.writes_several:
            raise Unusable("make several calls at once, which this model's chat template cannot write")
        request = Request(messages=messages, tools=history.tools_of(call), template_options=call.template_options)
        try:
            prompt = codec.render(replace(request, messages=messages[:-1]))
            ids = codec.finished(request)
        except RequestError:
            raise Unusable("this model's chat template refuses") from None
        start = shared_length(prompt, ids)
        ends = [at for at in range(start, len(ids)) if ids[at] in codec.stop_ids]
        if not ends or codec.stop_ids.intersection(prompt[start:]):
            raise Unusable("this model's chat template writes differently once they are answered")
        yield tuple(ids[: ends[0] + 1]), start
