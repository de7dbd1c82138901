"""What the gateway needs of `tokenizers`. It uses nothing else of that library, so it runs on any version."""

import json
from dataclasses import replace

from rolltap.gateway.engines.base import Tokens
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.gateway.tokens.reply import Reply
from rolltap.gateway.types import Request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Hello, 你好 👩‍💻!"


def test_a_tokenizer_saved_with_truncation_and_padding_encodes_whole_texts_and_streams_split_characters():
    files = read_model_files(MODEL)
    saved = json.loads(files.tokenizer)
    saved["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    saved["padding"] = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 2, "pad_type_id": 0, "pad_token": ""}
    codec = Codec(replace(files, tokenizer=json.dumps(saved)))

    ids = codec.encode_raw(TEXT, window=4096)
    assert codec.decode(ids) == TEXT
    assert codec.encode_raw(TEXT, window=4096, midway=True) == ids

    reply = Reply(codec, Request(dialect="chat", model="any", messages=()), opening="answer")
    parts = [part for token in ids for part in reply.feed(Tokens([token], [-1.0], 0, None))]
    assert "".join(part.text for part in parts) == TEXT
