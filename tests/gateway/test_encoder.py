"""The quick encoder gives the ids that `tokenizers` gives."""

import functools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors

from rolltap.gateway.tokens.decoder import decoder
from rolltap.gateway.tokens.encoder import encoder
from rolltap.gateway.tokens.repeats import encode_with_repeats
from scripted import files_with_template

SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = [
    "<|im_end|>",
    "<think>",
    "<|im_",
    " ",
    "\n",
    "\r\n",
    "    ",
    "'S",
    "'ll",
    "12345",
    "e\u0301",
    "word",
    "\u00a0",
]


@functools.cache
def built(shape):
    """SmolLM2's vocabulary, with the splitting rules of other families."""
    tokenizer = Tokenizer.from_str(files_with_template("qwen3").tokenizer)
    if shape in ("qwen", "llama"):
        split = pre_tokenizers.Split(Regex(SPLIT % ("{1,3}" if shape == "llama" else "")), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    if shape == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    if shape == "llama":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    if shape == "lower":
        tokenizer.normalizer = normalizers.Lowercase()
    if shape == "stripping":
        tokenizer.add_special_tokens([AddedToken("<|im_end|>", lstrip=True, rstrip=True)])
    if shape == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("Ġ", prepend_scheme="first")
    return tokenizer, encoder(tokenizer, tokenizer.to_str())


@pytest.mark.parametrize("shape", ["smollm2", "qwen", "llama", "lower", "stripping", "metaspace"])
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=6), max_size=20).map("".join))
def test_any_text(shape, text):
    tokenizer, encode = built(shape)
    assert encode(text) == tokenizer.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("shape", ["smollm2", "qwen", "llama"])
@pytest.mark.parametrize("piece", ["a", " ", "\n", " \n", "7", "你", "some words, 42\n\n  and more "])
def test_long_runs_which_it_splits_between_threads(shape, piece):
    tokenizer, encode = built(shape)
    assert encode.keywords["encode"].__name__ == "quick"
    text = piece * (70_000 // len(piece)) + "x"
    assert encode(text) == tokenizer.encode(text, add_special_tokens=False).ids


RUNS = [" ", "\n", "\t", "\r\n", " \n", "a", "7", "=", "-=", "QUFB", "你", "😀", "e\u0301", " " * 79 + "\n", "<think>"]


@pytest.mark.parametrize("shape", ["smollm2", "qwen", "llama", "lower", "stripping", "metaspace"])
def test_long_repeats_get_the_tokenizer_s_own_ids(shape):
    tokenizer, encode = built(shape)
    rng, edges = random.Random(shape), ["", "\n", " ", "x", "12", "\n\n  ", "<|im_end|>"]
    for piece in rng.sample(RUNS, 6):
        runs = [unit * (rng.randrange(26_000, 28_000) // len(unit)) for unit in (piece, rng.choice([piece, " "]))]
        text = "".join(rng.choice(edges) + run for run in runs) + rng.choice(edges)
        assert encode(text) == tokenizer.encode(text, add_special_tokens=False).ids, repr(piece)


@pytest.mark.parametrize("piece", RUNS)
def test_of_a_megabyte_of_repeats_little_is_encoded(piece):
    lengths = []

    def counted(text):
        lengths.append(len(text))
        return built("qwen")[1].keywords["encode"](text)

    encode_with_repeats("The output:\n" + piece * (1_000_000 // len(piece)) + "\nThe end.", counted)
    assert sum(lengths) < 40_000


@given(st.lists(st.integers(0, 300) | st.integers(0, 49_170) | st.integers(49_150, 49_170), max_size=12))
def test_any_ids_decode_as_the_tokenizer_decodes_them(ids):
    """The low ids are special tokens and single bytes. The high ones are added tokens, and then no tokens."""
    tokenizer, _ = built("smollm2")
    text = tokenizer.decode(ids, skip_special_tokens=False)
    assert table_decoder().decode(ids) == text
    step = table_decoder().stream()
    streamed = "".join(step([token]) for token in ids)
    assert text.startswith(streamed) and not text[len(streamed) :].strip("\ufffd")


@functools.cache
def table_decoder():
    tokenizer, _ = built("smollm2")
    return decoder(tokenizer, tokenizer.to_str())
