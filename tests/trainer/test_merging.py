"""`rolltap merge`, on a tiny random model with a real tokenizer."""

import os
import shutil

import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

from rolltap.cli import app
from rolltap.core.errors import RolltapError
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.trainer.export.merge import merge
from scripted import MODEL, running, tool, user


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def save_adapter(base, folder, targets="all-linear", alpha=0.01):
    lora = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=targets, init_lora_weights=False)
    peft.get_peft_model(load(base, dtype=torch.float32), lora).save_pretrained(folder, save_embedding_layers=False)


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """The base is stored in bfloat16, as published models are, and the adapter is too small to survive that."""
    folder = tmp_path_factory.mktemp("run")
    files, base = read_model_files(MODEL), folder / "base"
    model = tiny_model(vocab_size=49152, num_hidden_layers=1, tie_word_embeddings=True).bfloat16()
    model.generation_config.update(eos_token_id=0, repetition_penalty=1.3)
    model.save_pretrained(base)
    (base / "tokenizer.json").write_text(files.tokenizer)
    (base / "chat_template.jinja").write_text(files.template)
    save_adapter(base, folder / "adapter")
    (folder / "config.toml").write_text(
        f'model = {{name = "{base}", dtype = "bfloat16"}}\nrollout.temperature = 0.8\ntasks.source = "gone.jsonl"'
    )
    return folder


async def test_the_merged_model_is_the_trained_one_in_transformers_and_in_the_gateway(run, tmp_path):
    out = tmp_path / "new" / "merged"
    result = CliRunner().invoke(app, ["merge", str(run), "--out", str(out)], catch_exceptions=False)
    assert "keep it in float32" in result.stdout and "warning" not in result.stderr
    assert os.listdir(out.parent) == ["merged"]

    messages, tools = [user("List 12 files.")], [tool("run", command="string")]
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(out), load(out)
    inputs = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_tensors="pt")
    trained = peft.PeftModel.from_pretrained(load(run / "base", dtype=torch.float32), run / "adapter")
    with torch.no_grad():
        expected = trained(**inputs).logits
        assert (model(**inputs).logits - expected).abs().max() < 1e-4
        assert (trained.unload()(**inputs).logits - expected).abs().max() > 1e-3
    sampling = model.generation_config
    assert (sampling.eos_token_id, sampling.temperature, sampling.top_k) == ([0, 2], 0.8, 0)
    assert sampling.repetition_penalty in (None, 1)

    async with running(Codec(read_model_files(str(out))), tmp_path / "traces") as rig:
        await rig.ask(messages, tools=tools)
        assert list(rig.engine.seen[0][0].prompt_ids) == inputs["input_ids"][0].tolist()
        assert rig.prompt_text().count("You can use these tools") == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_merge_that_fails_leaves_nothing(run, tmp_path):
    save_adapter(run / "base", tied := run / "tied", ["embed_tokens"], alpha=2)
    with pytest.raises(RolltapError, match="share their weights"):
        merge(run, tmp_path / "out", tied)
    shutil.copytree(run / "adapter", cut := run / "cut")
    os.truncate(cut / "adapter_model.safetensors", 100)
    with pytest.raises(RolltapError, match=f"cannot merge {cut}"):
        merge(run, tmp_path / "out", cut)
    (cut / "head.json").touch()
    with pytest.raises(RolltapError, match="confession head"):
        merge(run, tmp_path / "out", cut)
    with pytest.raises(RolltapError, match="not a run's folder"):
        merge(run / "adapter", tmp_path / "out")
    assert not os.listdir(tmp_path)


def test_a_folder_of_the_users_is_left_alone(run, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(RolltapError, match="exists"):
        merge(run, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
