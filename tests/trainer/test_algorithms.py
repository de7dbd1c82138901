"""Each algorithm's gradient, from rewards onwards, against that of stock TRL's trainer on the same episodes."""

import copy
import functools
import math
import random
from dataclasses import replace
from types import SimpleNamespace

import datasets
import peft
import pytest
import torch
import transformers
import trl

from rolltap.core.errors import RolltapError
from rolltap.orchestrator.config import load_config
from rolltap.traces.samples import samples
from rolltap.traces.types import Call, Constraint, Episode, Sample, Score, Trace
from rolltap.trainer.advantages import Batch, TrainingSample
from rolltap.trainer.algorithms import ALGORITHMS, Loss, choose_algorithm
from rolltap.trainer.backends.sharding import shard
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer
from rolltap.trainer.packing import forward_backward
from trees import TEMPERATURE, save_with_tokenizer, taken_gradient

KL, TIS_CAP, MAX_TOKENS = 0.3, 1.5, 16
REWARDS = [[1.0, 0.0, 0.3, 0.0], [1.0, 1.0, 1.0, 1.0], [0.0, 1.0, 0.0, 0.8]]  # the second group ties
# How far each episode's recorded log-probabilities are below the policy's. Either sign meets either advantage.
DRIFTS = [[0.22, 0.02, -0.1, -0.3], [0.3, -0.3, 0.0, 0.1], [-0.02, -0.2, 0.3, 1.7]]
STOCK = {
    "grpo": {"loss_type": "dapo", "delta": 3.0},
    "grpo_sequence_mean": {"loss_type": "grpo", "delta": 3.0},
    "dapo": {"loss_type": "dapo", "delta": 3.0, "epsilon_high": 0.28},
    "dr_grpo": {"loss_type": "dr_grpo", "delta": 3.0, "scale_rewards": "none"},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "gspo": {
        "loss_type": "grpo",
        "delta": 3.0,
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
    "rloo": {},
}


def moved(policy):
    with torch.no_grad():
        for weight in policy.parameters():
            if weight.requires_grad:
                weight += 0.03 * torch.randn_like(weight)
    return policy


def episode(policy, rng, group, member):
    """Odd members have two chains. The second's prompt repeats the first, so TRL can take the episode as one row."""
    prompt = (3, 4, 5 + group)
    reply = (10 + member // 2, *rng.choices(range(3, 64), k=2 + member + group))
    ids = prompt + reply
    with torch.no_grad():
        logprobs_TV = (policy(torch.tensor([ids])).logits[0] / TEMPERATURE).log_softmax(-1)
    drift = DRIFTS[group][member]
    recorded = [logprobs_TV[at - 1, ids[at]].item() - drift * rng.uniform(0.7, 1.3) for at in range(3, len(ids))]
    name = f"{group}/{member}"
    spans = [(0, 1), (1, len(reply))] if member % 2 else [(0, len(reply))]
    calls = [
        Call(
            call_id=f"{name}/{start}",
            episode_id=name,
            prompt_ids=prompt + reply[:start],
            sampled_ids=reply[start:stop],
            logprobs=tuple(recorded[start:stop]),
        )
        for start, stop in spans
    ]
    scores = (Score(value=REWARDS[group][member]),)
    return Trace(Episode(episode_id=name, group_id=str(group), status="done"), tuple(calls), scores)


class World:
    """A policy that has moved from its base, and episodes that it did not quite sample."""

    def __init__(self, base, folder):
        save_with_tokenizer(base, folder)
        self.folder = folder
        self.policy = moved(peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear")))
        rng = random.Random(0)
        self.traces = [episode(self.policy, rng, group, member) for group in range(3) for member in range(4)]
        self.trainer = EpisodeTrainer(self.config(), self.policy, folder)

    def config(self, *overrides):
        rollout = [f"rollout.temperature={TEMPERATURE}", f"rollout.max_tokens={MAX_TOKENS}"]
        return load_config("smoke", [f"model.name={self.folder}", "train.micro_batch_tokens=24", *rollout, *overrides])

    def chosen(self, name, kl=0, tis_cap=None):
        overrides = [f"train.algorithm={name}", f"train.kl={kl}"]
        if tis_cap:
            overrides.append(f"train.tis_cap={tis_cap}")
        algorithm = choose_algorithm(self.config(*overrides))
        return algorithm.batch(self.traces), algorithm.loss


@pytest.fixture(scope="module")
def world(tiny_model, tmp_path_factory):
    return World(tiny_model(), tmp_path_factory.mktemp("algorithms"))


def stock_gradient(world, name, kl, tis_cap=None, start=None):
    """Only generation is replaced. TRL computes the advantages, the reference's log-probabilities and the loss."""
    policy = copy.deepcopy(start or world.policy)
    trainer_class, config_class = (
        (trl.RLOOTrainer, trl.RLOOConfig) if name == "rloo" else (trl.GRPOTrainer, trl.GRPOConfig)
    )
    arguments = config_class(
        str(world.folder),
        beta=kl,
        temperature=TEMPERATURE,
        max_completion_length=MAX_TOKENS,
        num_generations=4,
        per_device_train_batch_size=12,
        bf16=False,
        use_cpu=True,
        activation_checkpointing=False,
        report_to="none",
        **STOCK[name],
    )
    stock = trainer_class(
        policy,
        reward_funcs=lambda **_: [value for group in REWARDS for value in group],
        args=arguments,
        train_dataset=datasets.Dataset.from_dict({"prompt": [""]}),
        processing_class=transformers.AutoTokenizer.from_pretrained(world.folder),
    )
    if start:  # TRL has copied the adapter as its reference, and now training moves the policy
        policy.load_state_dict(world.policy.state_dict(), strict=False)
    elif kl:
        policy.delete_adapter("ref")  # so that the reference is the base model, as it is for a new adapter
    stock.current_gradient_accumulation_steps = 1
    policy.train()

    prompts = [list(trace.calls[0].prompt_ids) for trace in world.traces]
    replies = [[token for call in trace.calls for token in call.sampled_ids] for trace in world.traces]
    recorded = [torch.tensor([value for call in trace.calls for value in call.logprobs]) for trace in world.traces]
    recorded_BT = torch.nn.utils.rnn.pad_sequence(recorded, batch_first=True)
    texts = [""] * len(prompts)
    score = stock._get_per_token_logps_and_entropies
    if name == "rloo":
        stock._generate = lambda _: (prompts, replies, texts)
        answers = iter([lambda *_, **__: (recorded_BT, None, None), score])  # it asks for the sampler's first
        stock._get_per_token_logps_and_entropies = lambda *args, **options: next(answers)(*args, **options)
    else:
        stock._generate = lambda _: (prompts, replies, None, texts, None, None, {}, None, [])
    inputs = stock._generate_and_score_completions([{"prompt": ""}] * len(prompts))
    stock._get_per_token_logps_and_entropies = score

    if name == "rloo" and tis_cap:
        # RLOOTrainer has no TIS. So GRPOTrainer's, by sequence, is applied to RLOOTrainer's advantages.
        grpo = stock_tis_trainer(world, policy, tis_cap)
        inputs["sampling_per_token_logps"] = recorded_BT
        grpo.compute_loss(policy, inputs).backward()
        return taken_gradient(policy)
    if tis_cap:
        with_tis(stock, tis_cap)
        inputs["sampling_per_token_logps"] = recorded_BT
    else:
        inputs["old_per_token_logps"] = recorded_BT
    stock.compute_loss(policy, inputs).backward()
    return taken_gradient(policy)


def with_tis(stock, cap, mode="token_truncate"):
    stock.use_vllm = True  # in the config, it would start a server
    stock.vllm_importance_sampling_mode = mode
    stock.vllm_importance_sampling_clip_max = cap
    return stock


def stock_tis_trainer(world, policy, cap):
    options = {"loss_type": "dr_grpo", "max_completion_length": 1, "temperature": TEMPERATURE, "beta": 0}
    options |= {"bf16": False, "use_cpu": True, "activation_checkpointing": False, "report_to": "none"}
    stock = trl.GRPOTrainer(
        policy,
        reward_funcs=lambda **_: None,
        args=trl.GRPOConfig(str(world.folder), **options),
        train_dataset=datasets.Dataset.from_dict({"prompt": [""]}),
        processing_class=transformers.AutoTokenizer.from_pretrained(world.folder),
    )
    stock.current_gradient_accumulation_steps = 1
    return with_tis(stock, cap, "sequence_truncate")


def assert_same(gradient, expected):
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("tis_cap", [None, TIS_CAP])
@pytest.mark.parametrize("kl", [0, KL])
@pytest.mark.parametrize("name", STOCK)
def test_the_gradient_is_stock_trls_packed_padded_and_sharded(world, monkeypatch, name, kl, tis_cap):
    monkeypatch.setattr(forward_backward, "LOGIT_ROWS", 7)
    expected = stock_gradient(world, name, kl, tis_cap)
    batch, loss = world.chosen(name, kl, tis_cap)
    for packed in (True, False):
        monkeypatch.setattr(world.trainer, "packed", packed)
        update = world.trainer.accumulate(batch, loss)
        assert_same(taken_gradient(world.policy), expected)
        assert 0 < update.clipped < 1
        assert (update.kl is None) == (kl == 0)

    parts = shard(batch.with_ties_trained() if kl else batch, 3, packed=False, loss=loss)
    assert sum(bool(part.trained) for part in parts) == 3
    for part in parts:
        world.trainer.compute(part, loss)
    assert_same(taken_gradient(world.policy), expected)


def test_the_episodes_tell_every_algorithm_and_option_apart(world):
    gradients = []
    for name in ALGORITHMS:
        for options in ({}, {"kl": KL}):
            world.trainer.accumulate(*world.chosen(name, **options))
            gradients.append(taken_gradient(world.policy))
    world.trainer.accumulate(*world.chosen("grpo", tis_cap=TIS_CAP))
    gradients.append(taken_gradient(world.policy))
    assert torch.pdist(torch.stack(gradients)).min() > 1e-3 * gradients[0].norm()


def test_a_run_that_starts_from_an_adapter_is_held_to_that_adapter(world, tmp_path):
    start = moved(copy.deepcopy(world.policy))
    start.save_pretrained(tmp_path)
    before = copy.deepcopy(world.policy.state_dict())
    trainer = EpisodeTrainer(world.config(f"model.adapter={tmp_path}"), world.policy, tmp_path)
    trainer.accumulate(*world.chosen("grpo", KL))
    assert_same(taken_gradient(world.policy), stock_gradient(world, "grpo", KL, start=start))
    torch.testing.assert_close(world.policy.state_dict(), before, atol=0, rtol=0)


def test_kl_is_reported_and_costs_one_pass_only_when_it_is_on(world):
    drifts = []
    for sample in (sample for trace in world.traces for sample in samples(trace)):
        ids_1T, mask_T = torch.tensor([sample.input_ids]), torch.tensor(sample.loss_mask[1:]).bool()
        with torch.no_grad():
            own_TV = (world.policy(ids_1T).logits[0] / TEMPERATURE).log_softmax(-1)
            with world.policy.disable_adapter():
                base_TV = (world.policy(ids_1T).logits[0] / TEMPERATURE).log_softmax(-1)
        drifts.append((base_TV - own_TV)[range(len(mask_T)), ids_1T[0, 1:]][mask_T])
    drift_N = torch.cat(drifts)
    expected = (drift_N.exp() - drift_N - 1).mean().item()

    tokens = {True: 0, False: 0}  # by whether gradients were on

    def count(_, inputs):
        tokens[torch.is_grad_enabled()] += inputs[0].numel()

    batch, loss = world.chosen("grpo", KL)
    with world.policy.get_input_embeddings().register_forward_pre_hook(count):
        assert world.trainer.accumulate(batch, loss).kl == pytest.approx(expected, rel=1e-3)
        reference_tokens = tokens[False]
        assert reference_tokens == tokens[True] > 0
        # A plain loss, as SFT's and the head's are, has no KL whatever the config says.
        trainer = EpisodeTrainer(world.config(f"train.kl={KL}"), world.policy, world.folder)
        assert trainer.accumulate(replace(batch, metrics_only=[])).kl is None
        assert tokens[False] == reference_tokens
    world.policy.zero_grad()


@pytest.mark.parametrize("packed", [True, False])
def test_the_reference_is_held_to_the_grammar_too(world, packed):
    """An untrained policy has no KL. It would have some, if only one of the two were masked."""
    allowed = (0b11111).to_bytes(8, "little")  # tokens 0 to 4
    matcher = SimpleNamespace(mask=lambda: allowed, advance=lambda _: None)
    policy = copy.deepcopy(world.policy)
    policy.load_state_dict({key: 0 * value for key, value in policy.state_dict().items() if "lora_B" in key}, False)
    trainer = EpisodeTrainer(world.config(), policy, world.folder)
    trainer.packed = packed
    trainer._grammars = SimpleNamespace(matcher=lambda _: matcher)
    sample = Sample("e", (5, 3, 4, 3), (0, 1, 1, 1), (0.0, -1.0, -1.0, -1.0), (Constraint(1, 4, "any"),))
    update = trainer.accumulate(Batch([TrainingSample(sample, 1.0)], [], 3, 1, 0), Loss(kl=KL))
    assert update.kl == pytest.approx(0, abs=1e-9)
    assert update.entropy < math.log(5)


def test_a_tied_group_carries_kl_and_still_counts_as_tied(world):
    batch, loss = world.chosen("grpo", KL)
    assert (batch.tied_groups, {row.group for row in batch.trained}) == (1, {"0", "2"})
    assert world.trainer.accumulate(replace(batch, trained=[]), loss).trained_tokens == 22
    taken_gradient(world.policy)


@pytest.mark.parametrize("name", STOCK)
def test_a_token_that_the_sampler_thought_impossible_leaves_the_gradient_finite(world, name):
    call = Call(call_id="c", episode_id="e", prompt_ids=(3,), sampled_ids=(4, 5), logprobs=(-9999.0, -4.0))
    [sample] = samples(Trace(Episode(episode_id="e"), (call,), ()))
    batch = Batch([TrainingSample(sample, -1.0)], [], 2, 1, 0)
    for tis_cap in (None, TIS_CAP):
        assert 0 < world.trainer.accumulate(batch, world.chosen(name, KL, tis_cap)[1]).gradient_norm < float("inf")
        world.policy.zero_grad()


def test_the_settings_reach_a_users_own_loss(tmp_path):
    source = "import rolltap\nclass Mine(rolltap.GRPO):\n    loss = rolltap.Loss(clip_high=0.5, kl=0.2)"
    (tmp_path / "mine.py").write_text(source)
    config = functools.partial(load_config, "smoke")
    mine = f"train.algorithm={tmp_path}/mine.py:Mine"
    assert choose_algorithm(config([mine, "train.kl=0"])).loss == Loss(clip_high=0.5, kl=0.2)
    changed = choose_algorithm(config([mine, "train.kl=0.1", "train.tis_cap=2"]))
    assert changed.loss == Loss(clip_high=0.5, kl=0.1, tis_cap=2)


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(RolltapError, match="ratio is 'episode'"):
        Loss(ratio="episode")
    shared = ["confession.enabled=true", "confession.weights=shared", "train.algorithm=gspo"]
    with pytest.raises(RolltapError, match="gspo takes an episode as one sequence"):
        choose_algorithm(load_config("smoke", shared))


def test_the_one_algorithm_that_trl_lacks_is_grpo_with_more_weight_on_a_rare_success():
    [name] = ALGORITHMS.keys() - STOCK.keys()
    algorithm = ALGORITHMS[name](config=None)
    assert algorithm.loss == ALGORITHMS["grpo"].loss
    assert algorithm.advantages([1, 0, 0, 0]) == pytest.approx([3, -1, -1, -1], rel=1e-3)
    assert algorithm.advantages([1, 1, 1, 0]) == pytest.approx([1 / 3, 1 / 3, 1 / 3, -1], rel=1e-3)
    assert algorithm.advantages([-4, -5, -5, -5]) == pytest.approx([3, -1, -1, -1], rel=1e-3)
    assert algorithm.advantages([0.1, 0.1, 0.1]) == [0, 0, 0]
