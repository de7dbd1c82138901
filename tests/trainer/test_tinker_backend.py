"""The Tinker backend on a stand-in server, against the TRL backend. test_real_skyrl.py has the real server."""

import copy
import json
import random
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from msgspec.structs import replace as changed

import rolltap
from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.tinker.weights import RemoteWeights, find_weights, write_weights
from rolltap.orchestrator.background import in_background
from rolltap.orchestrator.config import load_config
from rolltap.traces.types import Call, Constraint, Episode, Score, Trace
from rolltap.trainer.algorithms import ALGORITHMS, Imitation, choose_algorithm
from rolltap.trainer.backends.tinker.backend import TinkerBackend
from rolltap.trainer.backends.tinker.session import Session
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer
from tinker_stand_in import KEY, logprobs_of, tinker_stand_in
from trees import save_with_tokenizer, taken_gradient, with_lora

REWARDS = [[1.0, 0.0, 0.3, 0.0], [1.0, 1.0], [0.0, 1.0, 0.0, 0.8]]  # the second group ties
# How far each episode's recorded log-probabilities are below the policy's. Either sign meets either advantage.
DRIFTS = [[0.22, 0.02, -0.1, -0.3], [0.3, -0.3], [1.7, -0.2, 0.3, 1.7]]


def episode(policy, rng, group, member):
    """Odd members have two chains."""
    name = f"{group}/{member}"
    calls = []
    for chain in range(1 + member % 2):
        prompt = [3, 4 + chain, 6 + group]
        reply = rng.choices(range(3, 64), k=2 + member + group)
        with torch.no_grad():
            own = logprobs_of(policy, (prompt + reply)[:-1], (prompt + reply)[1:])[-len(reply) :]
        recorded = tuple(value - DRIFTS[group][member] * rng.uniform(0.7, 1.3) for value in own.tolist())
        ids = {"prompt_ids": tuple(prompt), "sampled_ids": tuple(reply)}
        calls.append(Call(call_id=f"{name}/{chain}", episode_id=name, logprobs=recorded, **ids))
    scores = (Score(value=REWARDS[group][member]),)
    return Trace(Episode(episode_id=name, group_id=str(group), status="done"), tuple(calls), scores)


class World:
    def __init__(self, base, folder):
        save_with_tokenizer(base, folder)
        self.folder = folder
        self.policy = with_lora(base)
        rng = random.Random(0)
        places = [(group, member) for group, rewards in enumerate(REWARDS) for member in range(len(rewards))]
        self.traces = [episode(self.policy, rng, *place) for place in places]
        self.trl = EpisodeTrainer(self.config(), copy.deepcopy(self.policy), folder)

    def config(self, *overrides):
        own = [f"model.name={self.folder}", "train.steps=4", "train.learning_rate=0.01"]
        return load_config("smoke", [*own, *overrides])

    def server(self, kind):
        return tinker_stand_in(kind, str(self.folder), self.policy)

    @contextmanager
    def opener(self, server, run):
        """One start of a run. It yields a function from a checkpoint to a backend."""
        config = self.config("engine.kind=tinker", f"engine.url={json.dumps(server.urls)}")
        with in_background() as background:
            session = Session(config, run, background)
            yield lambda checkpoint=None: TinkerBackend(session, config, run, checkpoint)

    def grpo(self):
        algorithm = choose_algorithm(self.config())
        return algorithm.batch(self.traces), algorithm.loss


@pytest.fixture(scope="module")
def world(tiny_model, tmp_path_factory):
    return World(tiny_model(num_hidden_layers=1), tmp_path_factory.mktemp("tinker"))


def assert_as_in_trl(world, kind, run, batch, loss):
    expected = world.trl.accumulate(batch, loss)
    gradient = taken_gradient(world.trl.model)
    with world.server(kind) as server, world.opener(server, run) as open_backend:
        update = open_backend().step(batch, loss)
    assert (server.gradient - gradient).norm() < 1e-4 * gradient.norm()
    for measure in ("logprob_gap", "trained_tokens", "gradient_norm", "clipped", "kl"):
        value = getattr(expected, measure)
        assert getattr(update, measure) == (None if value is None else pytest.approx(value, rel=1e-3))
    return update


def saved(backend, run, step):
    folder = run / "checkpoints" / f"step-{step}"
    folder.mkdir()
    backend.save(folder, optimiser=step > 0)
    return folder


def flat(state):
    return torch.cat([weight.flatten() for name, weight in state.items() if "lora_" in name])


@pytest.mark.parametrize("settings", [[], ["train.kl=0.3"], ["train.kl=0.3", "train.tis_cap=1.5"]], ids=str)
@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_algorithms_gradient_and_measures_are_the_trl_backends(world, tmp_path, name, settings):
    algorithm = choose_algorithm(world.config(f"train.algorithm={name}", *settings))
    assert_as_in_trl(world, "jax", tmp_path, algorithm.batch(world.traces), algorithm.loss)


@pytest.mark.parametrize("kind", ["hosted", "fsdp"])
def test_a_server_that_sums_gives_the_same_gradient(world, tmp_path, kind):
    batch, loss = world.grpo()
    assert_as_in_trl(world, kind, tmp_path, batch, replace(loss, kl=0.3))


def test_imitation_gives_the_trl_backends_gradient(world, tmp_path):
    batch, _ = world.grpo()
    examples = [replace(row, sample=changed(row.sample, logprobs=()), advantage=1.0) for row in batch.trained]
    update = assert_as_in_trl(world, "jax", tmp_path, replace(batch, trained=examples), Imitation.loss)
    assert update.entropy > 1


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one_on_trl(world, tmp_path):
    batch, loss = world.grpo()
    tied = replace(batch, trained=[])
    policy = copy.deepcopy(world.policy)
    trl = EpisodeTrainer(world.config(), policy, tmp_path)
    for each in (batch, tied, batch, batch):
        trl.step(each, loss)

    with world.server("jax") as server:
        with world.opener(server, tmp_path) as open_backend:
            backend = open_backend()
            backend.step(batch, loss)
            backend.step(tied, loss)
            checkpoint = saved(backend, tmp_path, 2)
            backend.step(batch, loss)  # it is never committed
            left_by_a_kill = dict(server.loaded)
        server.loaded |= left_by_a_kill
        with world.opener(server, tmp_path) as open_backend:
            backend = open_backend(checkpoint)
            backend.rehearse(batch, loss)
            backend.step(batch, loss)
            backend.step(batch, loss)
            [trainer] = server.loaded.values()
        assert not server.loaded
    change = flat(policy.state_dict()) - flat(world.policy.state_dict())
    assert (flat(trainer.policy.state_dict()) - flat(policy.state_dict())).norm() < 1e-3 * change.norm()
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and KEY in file.read_text()]


@pytest.mark.parametrize("kind", ["hosted", "fsdp"])
def test_a_rollback_publishes_the_kept_weights_and_pruned_checkpoints_leave_the_server(world, tmp_path, kind):
    with world.server(kind) as server, world.opener(server, tmp_path) as open_backend:
        server.saved["tinker://another/weights/run"] = None
        backend = open_backend()
        checkpoints = []
        for step in (1, 2, 3):
            backend.step(*world.grpo())
            checkpoints.append(saved(backend, tmp_path, step))
            backend.publishable(checkpoints[-1])
        shutil.rmtree(checkpoints.pop(1))
        published = find_weights(backend.publishable(checkpoints[0]))
        kept, last = (find_weights(checkpoint).path for checkpoint in checkpoints)
        assert published.is_for_sampling and published.path.split("/")[2] in server.loaded
    assert set(server.saved) == {kept, last, published.path, "tinker://another/weights/run"}
    assert flat(server.saved[published.path][0]).equal(flat(server.saved[kept][0]))
    assert not flat(server.saved[last][0]).equal(flat(server.saved[kept][0]))


def test_episodes_sampled_under_a_grammar_are_refused(world, tmp_path):
    batch, loss = world.grpo()
    row = batch.trained[0]
    constrained = replace(row, sample=changed(row.sample, constraints=(Constraint(3, 5, "start: /a/"),)))
    with (
        world.server("jax") as server,
        world.opener(server, tmp_path) as open_backend,
        pytest.raises(RolltapError, match="sampled under a grammar"),
    ):
        open_backend().rehearse(replace(batch, trained=[constrained]), loss)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"engine": {"kind": "embedded", "url": None}}, "must both be tinker"),
        ({"train": {"backend": "trl"}}, "must both be tinker"),
        ({"confession": {"enabled": True}}, "cannot take confession.enabled"),
        ({"train": {"staleness": 1}}, "cannot take train.staleness"),
        ({"train": {"report_to": ["tensorboard"]}}, "cannot take train.report_to"),
        ({"model": {"dtype": "float32"}}, "cannot take model.dtype"),
        ({"rollout": {"temperature": 0.7}}, "cannot take rollout.temperature"),
        ({"rollout": {"eval_temperature": 0.7}}, "rollout.eval_temperature must be 0 or 1"),
        ({"routes": {"judge": {"top_p": 0.9}}}, "routes.judge.top_p must be 1"),
        ({"train": {"algorithm": "cool.py:Cool"}}, "cannot take the temperature of train.algorithm's loss"),
        ({"train": {"kl": 0.1}, "model": {"adapter": "remote"}}, "cannot take train.kl with model.adapter"),
        ({"model": {"adapter": "local"}}, "is a local adapter"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name_before_the_run_starts(tmp_path, monkeypatch, changes, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cool.py").write_text("import rolltap\nclass Cool(rolltap.GRPO): loss = rolltap.Loss(temperature=0.5)")
    for name in ("local", "remote"):
        (tmp_path / name).mkdir()
    (tmp_path / "local" / "adapter_config.json").write_text("{}")
    write_weights(tmp_path / "remote", RemoteWeights("org/large", "tinker://a/weights/b"))
    config = {
        "model": {"name": "org/large"},
        "engine": {"kind": "tinker", "url": "http://127.0.0.1:1"},
        "train": {"backend": "tinker"},
    }
    config |= {section: config.get(section, {}) | values for section, values in changes.items()}
    tasks = [{"instruction": split, "split": split} for split in ("train", "heldout")]
    with pytest.raises(RolltapError, match=named):
        rolltap.train(config, tasks=tasks, rollout=lambda task, episode: 1.0)
    assert not (tmp_path / "runs").exists()
