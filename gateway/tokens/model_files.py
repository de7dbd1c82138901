"""Read a model's tokenizer, chat template and limits from its files.

Not through transformers: importing that takes seconds, and a gateway in front of an outside engine needs none of it.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rolltap.core.errors import RolltapError, describe
from rolltap.gateway.tokens.exported_template import without_prelude
from rolltap.gateway.tokens.formats.family import FALLBACK

FAMILY_FILE = "family.toml"

_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    FAMILY_FILE,
]


@dataclass(frozen=True)
class ModelFiles:
    tokenizer: str  # the text of tokenizer.json
    template: str
    named_tokens: dict[str, str]  # bos_token and the like, which templates refer to
    eos_ids: frozenset[int]
    context_window: int | None
    family: str | None = None  # in place of the template's: the fallback, or the family.toml beside the model
    logits: int = 0  # many models have more outputs than their tokenizer has tokens


def _download(name: str) -> Path:
    # The hub's client takes 0.2 s to import, which is a third of what a gateway's imports take.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:
        cause = describe(error)[:160]
        raise RolltapError(f"model {name!r} is not a folder, and the model hub did not give it ({cause})") from error


def read_model_files(name: str) -> ModelFiles:
    folder = Path(name) if Path(name).is_dir() else _download(name)

    def text(file: str) -> str:
        return (folder / file).read_text(encoding="utf-8-sig") if (folder / file).is_file() else ""

    def data(file: str) -> Any:
        try:
            return json.loads(text(file) or "{}")
        except ValueError as error:
            raise RolltapError(f"{folder / file}: not valid JSON: {error}") from error

    if not (tokenizer := text("tokenizer.json")):
        raise RolltapError(f"model {name!r} has no tokenizer.json. Saving its tokenizer with transformers writes one.")
    options = data("special_tokens_map.json") | data("tokenizer_config.json")
    template = text("chat_template.jinja") or (options | data("chat_template.json")).get("chat_template")
    tool_use = text("additional_chat_templates/tool_use.jinja")
    if isinstance(template, list):
        named = {entry["name"]: entry["template"] for entry in template}
        template, tool_use = named.get("default"), named.get("tool_use", "")
    if not template:
        raise RolltapError(f"model {name!r} has no chat template. Use its instruction-tuned form.")
    if tool_use:  # transformers takes that one for a request with tools
        with_tools, without = (source.removesuffix("\n") for source in (tool_use, template))
        template = "{% if tools %}" + with_tools + "{% else %}" + without + "{% endif %}"
    template, trained_in = without_prelude(template)
    family = FALLBACK if trained_in == FALLBACK else None  # the template itself shows any other
    if (folder / FAMILY_FILE).is_file():
        family = str(folder / FAMILY_FILE)
    config = data("config.json")
    config |= config.get("text_config") or {}
    stated = data("generation_config.json").get("eos_token_id"), config.get("eos_token_id")
    eos: Any = next((ids for ids in stated if ids or ids == 0), [])
    return ModelFiles(
        tokenizer=tokenizer,
        template=template,
        named_tokens={
            key: value["content"] if isinstance(value, dict) else value
            for key, value in options.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        },
        eos_ids=frozenset([eos] if isinstance(eos, int) else eos),
        context_window=config.get("max_position_embeddings"),
        family=family,
        logits=config.get("vocab_size") or 0,
    )
