"""On-policy distillation, on tiny random models with a real tokenizer."""

import pytest
import torch
import transformers

from rolltap.core.errors import RolltapError
from rolltap.orchestrator.config import Config
from rolltap.traces.types import Call, Episode, Score, Trace
from rolltap.trainer.algorithms import choose_algorithm
from rolltap.trainer.backends.trl_lora import TrlBackend
from rolltap.trainer.credit.teacher import with_teacher
from scripted import MODEL

PROMPT = (11, 12, 13)
TEMPERATURE = 0.7


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    for name, layers in ("student", 1), ("teacher", 2):
        tokenizer.save_pretrained(folder / name)
        tiny_model(vocab_size=len(tokenizer), num_hidden_layers=layers).save_pretrained(folder / name)
    return folder


def config_of(models, teacher="teacher", **settings):
    return Config(
        name="taught",
        model={"name": str(models / "student")},
        teacher={"name": str(models / teacher), **settings},
        rollout={"temperature": TEMPERATURE},
        train={"learning_rate": 1e-3},
    )


@torch.no_grad()
def logprobs(model, reply):
    logits = model(torch.tensor([[*PROMPT, *reply]])).logits[0, len(PROMPT) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(-1)[range(len(reply)), reply]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def episode(student, name, reply, value, status="done"):
    sampled = {"sampled_ids": tuple(reply), "logprobs": tuple(logprobs(student, reply).tolist())}
    call = Call(call_id=name, episode_id=name, prompt_ids=PROMPT, **sampled)
    return Trace(Episode(episode_id=name, group_id="g", status=status), (call,), (Score(value=value),))


def batch_of(config, traces):
    return with_teacher(choose_algorithm(config), config).batch(traces)


def test_a_tokens_advantage_is_the_teachers_log_probability_less_the_samplers(models):
    student, teacher = load(models / "student"), load(models / "teacher")
    replies = {"won": [20, 21, 22], "lost": [20, 30], "unscored": [40]}
    traces = [
        episode(student, name, reply, value) for (name, reply), value in zip(replies.items(), (1, 0, None), strict=True)
    ]
    broken = episode(student, "broken", [50], 0, status="error")

    batch = batch_of(config_of(models, weight=0.5, reward_weight=2), [*traces, broken])

    gaps = {name: logprobs(teacher, reply) - logprobs(student, reply) for name, reply in replies.items()}
    assert {row.sample.episode_id: round(row.advantage, 2) for row in batch.trained} == {
        "won": 1.41,
        "lost": -1.41,
        "unscored": 0,
    }
    for row in batch.trained:
        expected = [0] * len(PROMPT) + (0.5 * gaps[row.sample.episode_id]).tolist()
        assert row.token_advantages == pytest.approx(expected, abs=1e-4)
    assert batch.tokens == 6
    assert batch.metrics["teacher_kl"] == pytest.approx(-torch.cat([*gaps.values()]).mean().item(), abs=1e-4)


def test_a_step_on_a_tied_group_moves_the_policy_towards_the_teacher(models, tmp_path):
    student, teacher = load(models / "student"), load(models / "teacher")
    replies = [[token, token + 1] for token in range(100, 108)]
    config = config_of(models)
    batch = batch_of(config, [episode(student, str(reply), reply, 0) for reply in replies])
    backend = TrlBackend(config, tmp_path, None)
    backend.step(batch, choose_algorithm(config).loss)

    def distance(model):
        return sum((logprobs(teacher, reply) - logprobs(model, reply)).square().sum() for reply in replies)

    assert distance(backend.model) < distance(student)


def test_a_teacher_with_another_tokenizer_is_refused(models):
    tokenizer = (models / "teacher" / "tokenizer.json").read_text()
    (models / "stranger").mkdir()
    for path in (models / "teacher").iterdir():
        (models / "stranger" / path.name).write_bytes(path.read_bytes())
    (models / "stranger" / "tokenizer.json").write_text(tokenizer.replace("<repo_name>", "<repository>"))
    with pytest.raises(RolltapError, match=r"teacher\.name: .*stranger has another tokenizer.*'<repo_name>'"):
        batch_of(config_of(models, teacher="stranger"), [])
