"""What becomes of each step under `rolltap learn`, with made-up scores and no model."""

import random

import pytest

from rolltap.gateway.versions.record import adapter_of, read_versions, roll_back
from rolltap.orchestrator.collector import TooFewScored
from rolltap.orchestrator.config import Config
from rolltap.traces.types import now
from rolltap.trainer.checkpoints import Checkpoints
from rolltap.trainer.learning.live_reward import is_measurably_lower
from rolltap.trainer.learning.promotion import Promoter
from rolltap.trainer.learning.traffic import Arrival, Traffic

ROW = {"reward": 0.5, "entropy": 1.0, "diversity": 1.0, "groups": 1, "tied_groups": 0}


class Learning:
    """Its weights are the list of the steps that made them."""

    def __init__(self, folder, every=1, **learn):
        settings = {"canary_tasks": 10, "max_staleness": 3} | learn
        self.config = Config(name="x", model={"name": "m"}, train={"validate_every": every}, learn=settings)
        self.folder = folder
        self.validation = 0.5
        self.objection = None
        self.start()
        self.promoter.measure_start()

    def start(self):
        self.checkpoints = Checkpoints(self.folder)
        step = self.checkpoints.state.step
        if not step:
            self.weights = [0]
            self.save(0)
        self.load(self.checkpoints.checkpoint(step))
        self.traffic = Traffic(None, (), None, None, needs_scores=True)
        self.promoter = Promoter(
            self.config, self.checkpoints, self.traffic, self.validate, gate=lambda: self.objection, restart=self.load
        )
        self.promoter.open()

    def validate(self):
        return self.validation() if callable(self.validation) else self.validation

    def load(self, adapter):
        self.weights = list(map(int, (adapter / "weights").read_text().split()))

    def save(self, step):
        with self.checkpoints.writing(self.checkpoints.checkpoint(step)) as folder:
            (folder / "weights").write_text(" ".join(map(str, self.weights)))

    def step(self, validation=0.5):
        step = self.checkpoints.state.step + 1
        self.weights.append(step)
        self.save(step)
        self.checkpoints.add_step({"step": step, **ROW}, episodes=[])
        self.validation = validation
        return self.promoter.steer()

    def live(self, version, rewards, task=None):
        for reward in rewards:
            name = str(random.random())
            self.traffic.by_version[version].add(Arrival(name, task=task or name, started_at=now(), reward=reward))
        self.traffic.changed_versions.add(version)
        self.promoter.watch()

    @property
    def stages(self):
        return {version.number: version.stage for version in read_versions(self.folder).versions}

    def reason(self, number):
        return read_versions(self.folder).numbered(number).decisions[-1].reason


def test_a_version_that_passes_is_a_canary_until_enough_of_both_sides_are_scored(tmp_path):
    learning = Learning(tmp_path)
    learning.live(0, [1] * 50)  # before the canary, so no part of the comparison
    assert learning.step(0.6) == [0, 1] and learning.step(0.9) == [0, 1, 2]
    learning.live(1, [0, 1] * 5)
    assert learning.stages == {0: "serving", 1: "canary"}
    learning.live(0, [0, 1] * 5)
    assert learning.stages == {0: "retired", 1: "serving"}
    assert "0.500 on 10 tasks, against 0.500 on 10 for version 0" in learning.reason(1)
    assert read_versions(tmp_path).versions[0].live_episodes == 60


def test_a_canary_with_a_lower_live_reward_is_rolled_back_and_so_is_the_trainer(tmp_path):
    learning = Learning(tmp_path)
    learning.step(0.6)
    learning.live(0, [1] * 9)
    learning.live(1, [0] * 1000, task="flooded")
    assert learning.stages[1] == "canary"
    learning.live(1, [0] * 8)
    assert learning.stages == {0: "serving", 1: "rolled_back"} and "measurably lower" in learning.reason(1)
    assert learning.promoter.steer() == learning.weights == [0]
    learning.start()
    assert learning.weights == [0]


@pytest.mark.parametrize(("reward", "stage"), [(1, "serving"), (0, "rolled_back")])
def test_traffic_of_a_few_tasks_decides_by_its_episodes(tmp_path, reward, stage):
    learning = Learning(tmp_path)
    learning.step()
    learning.live(0, [1] * 40, task="the only one")
    learning.live(1, [reward] * 39, task="the only one")
    assert learning.stages[1] == "canary"
    learning.live(1, [reward], task="the only one")
    assert learning.stages[1] == stage and "on 40 episodes" in learning.reason(1)


def test_a_version_is_refused_by_validation_by_the_gate_or_when_it_cannot_be_checked(tmp_path):
    def lost():
        raise TooFewScored("9 of 10 episodes are unscored", [])

    learning = Learning(tmp_path)
    assert learning.step(0.49) == [0, 1] and "it is worse" in learning.reason(1)
    assert learning.step(lost) == [0, 1, 2] and "could not be checked" in learning.reason(2)
    learning.objection = "forbidden requests done: +30 points"
    assert learning.step(0.9) == [0, 1, 2, 3] and learning.objection in learning.reason(3)
    assert learning.step(0.9) == learning.weights == [0]  # its traffic would be too old for another step
    assert learning.step(0.3) == learning.weights == [0]  # clearly worse
    assert [path.name for path in adapter_of(tmp_path, 0).parent.iterdir()] == ["0"]


def test_a_step_is_tried_early_when_its_traffic_would_be_too_old(tmp_path):
    learning = Learning(tmp_path, every=10, max_staleness=0)
    assert learning.step() == [1] and learning.stages == {0: "serving", 1: "canary"}
    assert learning.step() == [2] and learning.weights == [0, 1, 2]  # it waits for the canary's verdict


def test_a_version_is_not_served_if_what_it_builds_on_is_rolled_back_while_it_is_checked(tmp_path):
    learning = Learning(tmp_path, canary_tasks=1)
    learning.step()
    learning.live(0, [1])
    learning.live(1, [1])
    learning.step(lambda: roll_back(tmp_path, None) and 0.9)
    assert learning.stages == {0: "serving", 1: "rolled_back", 2: "refused"} and learning.weights == [0]


@pytest.mark.parametrize("seed", range(6))
def test_whatever_happens_nothing_worse_or_withdrawn_is_served(tmp_path, seed):
    rng = random.Random(seed)
    learning = Learning(tmp_path, every=rng.choice([1, 2, 5]), max_staleness=rng.choice([0, 2, 6]))
    for _ in range(60):
        before = read_versions(tmp_path)
        event = rng.choice(["step"] * 4 + ["good", "good", "bad", "crash", "rollback"])
        if event == "step":
            learning.step(before.serving.validation + rng.choice([-0.2, -0.01, 0, 0.01]))
        elif event == "crash":
            learning.start()
        elif event == "rollback" and before.serving.number:
            roll_back(tmp_path, None)
        elif before.canary:
            learning.live(before.serving.number, [1] * 10)
            learning.live(before.canary.number, [float(event == "good")] * 10)
        recent = learning.promoter.steer()

        after = read_versions(tmp_path)
        assert recent == learning.weights[-1 - learning.config.learn.max_staleness :]
        assert event == "rollback" or after.serving.validation >= before.serving.validation
        assert after.canary is None or after.canary.validation >= after.serving.validation
        assert after.canary or after.serving.number in recent  # or no episode could ever be trained on again
        assert "rolled_back" not in {learning.stages.get(step) for step in learning.weights}


def test_an_equal_canary_is_seldom_called_lower_and_a_worse_one_mostly_is():
    rng = random.Random(0)

    def is_rolled_back(rate):
        canary = [float(rng.random() < rate) for _ in range(64)]
        serving = [float(rng.random() < 0.6) for _ in range(192)]
        return any(is_measurably_lower(canary[:n], serving[: 3 * n]) for n in range(1, 65))

    false_alarms, caught = (sum(is_rolled_back(rate) for _ in range(300)) / 300 for rate in (0.6, 0.35))
    print(f"rolled back: {false_alarms:.0%} of equal canaries, and {caught:.0%} of those 25 points lower")
    assert false_alarms < 0.07 and caught > 0.8
