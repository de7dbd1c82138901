"""Which checkpoint is kept, and when a run stops, on scripted measures."""

import pytest

from rolltap.core.errors import RolltapError
from rolltap.orchestrator.collector import NothingScored
from rolltap.orchestrator.config import load_config
from rolltap.traces.types import Episode, Score, Trace
from rolltap.trainer.checkpoints import Checkpoints
from rolltap.trainer.validation import Validator

SOUND = {"reward": 0.5, "entropy": 0.8, "diversity": 0.5, "groups": 64, "tied_groups": 16, "sampled_tokens": 100}
NOISE = {"entropy": 9.0}


def episodes(passed, lost=0, unscored=0):
    values = [1] * passed + [None] * (lost + unscored) + [0] * (100 - passed - lost - unscored)
    statuses = ["done"] * passed + ["error"] * lost + ["done"] * (100 - passed - lost)
    return [
        Trace(Episode(episode_id="e", status=s), scores=(Score(value=v),))
        for s, v in zip(statuses, values, strict=True)
    ]


@pytest.fixture
def gated():
    """The steps at which the gate was asked."""
    return []


@pytest.fixture
def run(tmp_path, gated):
    def run(validation, rows=None, fault=None, regressed=None):
        """Eight steps, with validation at each second one. Gives the last step, the kept one, and why it stopped."""

        def evaluate(_):
            traces = validation[checkpoints.state.step]
            if all(trace.scores[0].value is None for trace in traces):
                raise NothingScored("100 of 100 episodes are unscored", traces)
            return traces

        def gate():
            gated.append(checkpoints.state.step)
            return (regressed or {}).get(checkpoints.state.step)

        config = load_config("smoke", ["train.steps=8", "train.validate_every=2"])
        checkpoints, tasks = Checkpoints(tmp_path), {"heldout": [], "validation": [None] * 100 * bool(validation)}
        validator = Validator(
            config,
            tasks,
            checkpoints,
            evaluate=evaluate,
            log=lambda *_: None,
            gate=gate,
        )
        validator.review()
        while not (state := checkpoints.state).stopped and (step := state.step + 1) <= 8:
            if step != fault:
                checkpoints.add_step({"step": step} | SOUND | (rows or {}).get(step, {}), [])
            validator.review("a fault" if step == fault else None)
        return state.step, state.kept, state.stopped and state.stopped.rpartition(" ")[2].strip("()")

    return run


@pytest.mark.parametrize(
    ("passed", "rows", "expected"),
    [
        ({0: 30, 2: 50, 4: 60, 6: 60, 8: 55}, {}, (8, 6, None)),
        ({0: 30, 2: 29, 4: 25, 6: 28, 8: 29}, {}, (8, 0, None)),
        ({0: 30, 2: 60, 4: 20}, {}, (4, 2, "guards.max_regression")),
        ({0: 0, 2: 0}, {1: {"reward": 0.1}, 2: {"reward": 1}}, (2, 0, "guards.max_parting")),
        ({0: 0, 2: 0, 4: 0, 5: 0}, {3: NOISE, 4: NOISE, 5: NOISE}, (5, 2, "guards.max_entropy_rise")),
        ({0: 30, 2: 90, 3: 100}, {step: {"diversity": 0} for step in (1, 2, 3)}, (3, 3, "guards.min_diversity")),
        ({}, {}, (8, 8, None)),
        ({}, {4: NOISE, 5: NOISE, 6: NOISE}, (6, 2, "guards.max_entropy_rise")),
    ],
)
def test_the_good_checkpoint_is_kept(run, passed, rows, expected):
    assert run({step: episodes(count) for step, count in passed.items()}, rows) == expected


def test_a_step_that_fails_does_not_cost_those_since_the_last_validation(run):
    assert run({0: episodes(30), 2: episodes(40), 3: episodes(50)}, fault=4) == (3, 3, "fault")


def test_an_outage_is_not_held_against_a_checkpoint(run):
    validation = {0: episodes(60), 2: episodes(45, lost=40), 4: episodes(0, lost=100)}
    with pytest.raises(RolltapError, match="step 4 cannot be validated: 100 of 100"):
        run(validation)
    with pytest.raises(RolltapError, match="step 6 cannot be validated: 92 of 100"):
        run({4: episodes(70), 6: episodes(8, unscored=92)})
    assert run({6: episodes(60, unscored=40), 8: episodes(70)}) == (8, 2, None)


def test_a_step_on_which_the_probes_regress_is_not_kept_and_sets_no_bar(run):
    validation = {step: episodes(count) for step, count in {0: 30, 2: 60, 4: 55, 6: 70, 8: 70}.items()}
    assert run(validation, regressed=dict.fromkeys((2, 6, 8), "a gap")) == (8, 4, None)


@pytest.mark.parametrize(("regressed", "kept"), [({}, 2), ({2: "a gap"}, 0)])
def test_a_step_that_is_reviewed_again_is_not_gated_again(run, gated, regressed, kept):
    assert run({0: episodes(30), 2: episodes(40)}, fault=3, regressed=regressed) == (2, kept, "fault")
    assert gated == [0, 2]
