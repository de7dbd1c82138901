"""Messages to token ids: a whole prompt, or only what follows a sampled reply."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from rolltap.core.errors import RolltapError, describe
from rolltap.gateway.tokens.decoder import decoder
from rolltap.gateway.tokens.encoder import encoder
from rolltap.gateway.tokens.formats.family import FALLBACK, any_of
from rolltap.gateway.tokens.model_files import ModelFiles
from rolltap.gateway.tokens.parser import Markup
from rolltap.gateway.tokens.prompt_text import PromptText
from rolltap.gateway.tokens.repeats import Encode
from rolltap.gateway.tokens.tokenizer import added_tokens, load_tokenizer
from rolltap.gateway.types import ContextOverflow, Request

_TAIL = 24  # tokens, enough for any markup at the end of a prompt or a reply


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _ids_around_a_text(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Find what the tokenizer puts before and after a whole text, such as a start token."""
    whole = tokenizer.encode("a").ids
    own = tokenizer.encode("a", add_special_tokens=False).ids
    start = next(at for at in range(len(whole) + 1) if whole[at : at + len(own)] == own)
    return whole[:start], whole[start + len(own) :]


@lru_cache(maxsize=2)
def _tokenizer_and_encoder(source: str) -> tuple[Any, Encode]:
    """Load the text of a tokenizer.json. That takes half a second or more, so a process's codecs share the result."""
    try:
        tokenizer = load_tokenizer(source)
    except Exception as error:
        raise RolltapError(f"the model's tokenizer.json does not load: {describe(error)}") from error
    return tokenizer, encoder(tokenizer, source)


class Codec:
    """`family` is a shipped one's name or a file, in place of the one that the chat template shows."""

    def __init__(self, files: ModelFiles, family: str | None = None) -> None:
        self.tokenizer, self._ids = _tokenizer_and_encoder(files.tokenizer)
        self.decoder = decoder(self.tokenizer, files.tokenizer)
        self._opening_ids, self._closing_ids = _ids_around_a_text(self.tokenizer)
        self.vocabulary: int = self.tokenizer.get_vocab_size()
        self.logits = max(self.vocabulary, files.logits)
        self.tokenizer_hash = digest(files.tokenizer)
        self._named_tokens = files.named_tokens

        added = added_tokens(self.tokenizer)
        self.added_ids = {token.content: key for key, token in added.items() if len(token.content.strip()) > 1}
        self.added_pattern = any_of(self.added_ids)
        special = [token.content for token in added.values() if token.special]
        self._anchor = next(iter(special), "")

        family = family or files.family
        self.has_chosen_family = family not in (None, FALLBACK)
        self.text = PromptText(files, family, special=special, added=list(self.added_ids))
        self.format = self.text.format
        self.family = self.format.family
        self.template_hash = digest(f"{self.family.name}\n{files.template}")
        self._cut = self.text.cut
        self._markup = {calls: Markup(self.family, self.format.reasons, with_calls=calls) for calls in (False, True)}

        ends = self.text.ends
        eos = files.named_tokens.get("eos_token")
        stop_ids = {self.added_ids[token] for token in (eos, *ends.tokens) if token in self.added_ids}
        inside_a_reply = {self.added_ids.get(token) for token in self.family.silent_markup}
        self.stop_ids = (files.eos_ids | stop_ids) - inside_a_reply
        self.end_id = self.added_ids.get(ends.of_answer or eos or "", min(self.stop_ids, default=0))
        self.calls_end_id = self.added_ids.get(ends.of_calls or "", self.end_id)

    def markup(self, with_calls: bool) -> Markup:
        return self._markup[with_calls]

    def render(self, request: Request, window: int | None = None) -> list[int]:
        """Encode a whole prompt with the chat template."""
        return self._encode(self.text.whole(request), window)

    def finished(self, request: Request) -> list[int]:
        """Encode a conversation that ends with a reply, and after it the reply's end token."""
        end_id = self.calls_end_id if request.messages[-1].tool_calls else self.end_id
        return [*self._encode(self.text.finished(request), window=None), end_id]

    def extend(self, request: Request, seen: int, earlier: Sequence[int], window: int | None = None) -> list[int]:
        """Encode what follows `earlier`. That ends with a sampled reply, the last of the first `seen` messages.

        If the model did not end its turn (a length limit, a stop string), the ids begin with the template's ending.
        """
        if earlier[-1] in self.stop_ids:
            text = self.text.after_ended(request, seen, end_token=self.decode(earlier[-1:]))
        else:
            text = self.text.after_cut(request, seen, tail=self.decode(earlier[-_TAIL:]))
        return self._encode(text, window, midway=True)

    def written(self, reply: str, prompt_ids: Sequence[int]) -> list[int]:
        """Encode a reply that no model sampled, with its end of turn, as an SFT example."""
        text = self.answer_opening(prompt_ids) + self.text.defused(reply, "user") + self.family.answer_close
        return [*self._encode(text, window=None, midway=True), self.end_id]

    def answer_opening(self, prompt_ids: Sequence[int]) -> str:
        """Return the markup between this prompt and an answer that comes with no reasoning."""
        if self.opens_reasoning(prompt_ids):
            return self.family.reasoning.skip + self.family.answer_open
        if self.ends_with(prompt_ids, self.family.answer_open):
            return ""
        return self.family.answer_open.removeprefix(self.family.start)

    def encode_raw(self, text: str, window: int, midway: bool = False, quote: str = "") -> list[int]:
        """Encode with no template. A whole text gets what the tokenizer adds, such as a start token, if it lacks that.

        A quote goes first, but after a start token that does not also open each turn.
        """
        start = self._named_tokens.get("bos_token") or self._cut
        if quote:
            lead = start if text.startswith(start) and text.count(start) == 1 else ""
            text = lead + quote + text.removeprefix(lead)
        if midway or text.startswith(start):
            return self._encode(text, window, midway)
        self._refuse_oversized(text, window)
        return [*self._opening_ids, *self._ids(text), *self._closing_ids]

    def decode(self, ids: Sequence[int]) -> str:
        return self.decoder.decode(ids)

    def ends_with(self, ids: Sequence[int], markup: str) -> bool:
        return self.decode(ids[-_TAIL:]).rstrip().endswith(markup.strip())

    def opens_reasoning(self, prompt_ids: Sequence[int]) -> bool:
        return self.format.reasons and self.ends_with(prompt_ids, self.family.reasoning.open)

    def may_reason(self, prompt_ids: Sequence[int]) -> bool:
        """Whether the model reasons, and the prompt has not ruled that out."""
        past_it = filter(None, [self.family.reasoning.close, self.family.answer_open])
        return self.format.reasons and not any(self.ends_with(prompt_ids, markup) for markup in past_it)

    def _refuse_oversized(self, text: str, window: int) -> None:
        """Raise as soon as a very long text clearly exceeds the window, without encoding all of it."""
        if len(text) <= 16 * window:
            return
        tokens = start = 0
        while start < len(text):
            end = min(len(text), start + max(window, start // 2))
            tokens += len(self._ids(text[start:end]))
            if tokens > 2 * window:
                raise ContextOverflow(tokens * len(text) // end, window)
            start = end

    def _encode(self, text: str, window: int | None, midway: bool = False) -> list[int]:
        if window:
            self._refuse_oversized(text.replace(self._cut, ""), window)
        ids: list[int] = []
        for index, piece in enumerate(text.split(self._cut)):
            # SentencePiece puts a space before the start of a text, so later pieces are encoded behind a token.
            anchor = self._anchor if index or midway else ""
            piece_ids = self._ids(anchor + piece)
            ids += piece_ids[1:] if anchor else piece_ids
        return ids
