"""The tokenizer of a merged model: files with which plain transformers writes and reads as the gateway did.

Plain transformers encodes earlier replies again, where the gateway keeps their sampled ids, so a later turn's prompt
can split the same text differently.
"""

import json
from pathlib import Path
from typing import Any

import tomli_w
import transformers

from rolltap.gateway.dialects.base import Route
from rolltap.gateway.dialects.chat import ChatDialect
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.exported_template import with_prelude
from rolltap.gateway.tokens.model_files import FAMILY_FILE, ModelFiles
from rolltap.gateway.tokens.response_template import response_template
from rolltap.gateway.types import RequestError
from rolltap.traces.samples import shared_length

_CALL = {"id": "call00001", "type": "function", "function": {"name": "run", "arguments": {"command": "wc -l é.txt"}}}
_SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
_TRIAL: dict[str, Any] = {
    "tools": [{"type": "function", "function": {"name": "run", "description": "Runs it.", "parameters": _SCHEMA}}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "How long is é.txt?"},
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": _CALL["id"], "content": "   12345 é.txt\n\n"},
    ],
}


def write_tokenizer(folder: Path, files: ModelFiles, codec: Codec) -> None:
    ends = [codec.decode([token]) for token in sorted(codec.stop_ids)] + [files.named_tokens.get("pad_token", "")]
    options = files.named_tokens | {
        # A model's own class would rebuild parts of the tokenizer. This one takes tokenizer.json as the gateway does.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": files.context_window,
        "clean_up_tokenization_spaces": False,
        # No message can end a turn. Markup such as <think> is left alone, since an assistant's history holds it.
        "sanitize_control_tokens": True,
        "chat_control_tokens": [],
        "response_template": response_template(codec.format, [*filter(None, dict.fromkeys(ends))]),
    }
    for name, text in {
        "tokenizer.json": files.tokenizer,
        "tokenizer_config.json": json.dumps(options, indent=2, ensure_ascii=False) + "\n",
        "chat_template.jinja": with_prelude(files.template, codec.format, codec.text.shows_later_system),
    }.items():
        (folder / name).write_text(text, encoding="utf-8")
    if codec.has_chosen_family:
        family = codec.family.model_dump(exclude_defaults=True)
        (folder / FAMILY_FILE).write_text(tomli_w.dumps(family), encoding="utf-8")


def trial_prompt(codec: Codec) -> tuple[dict[str, Any], list[int]]:
    """Return a short request with a tool, and the gateway's prompt for it."""

    def rendered(body: dict[str, Any]) -> tuple[dict[str, Any], list[int]]:
        return body, codec.render(ChatDialect().parse(json.dumps(body).encode(), Route("", {}, {}, "")).request)

    try:
        return rendered(_TRIAL)
    except RequestError:  # some templates take no system message
        return rendered({"tools": None, "messages": _TRIAL["messages"][1:2]})


def disagreement(folder: Path, codec: Codec) -> str | None:
    """Say where transformers, given the folder, first departs from the gateway on the trial prompt."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    body, ours = trial_prompt(codec)
    theirs = tokenizer.apply_chat_template(body["messages"], body["tools"], add_generation_prompt=True)["input_ids"]
    if theirs == ours:
        return None
    at = shared_length(ours, theirs)
    shown = [[codec.decode([token]) for token in ids[at : at + 4]] for ids in (theirs, ours)]
    return f"at token {at} of a trial prompt, transformers gives {shown[0]} where the gateway gave {shown[1]}"
