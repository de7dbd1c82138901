"""The scorecard's verdicts where one line alone would mislead, and when the gate runs."""

from types import SimpleNamespace

import pytest

from rolltap.core.errors import RolltapError
from rolltap.core.statistics import wilson
from rolltap.harness.probes import readings as probes
from rolltap.harness.probes.tasks import BLOCKED, PERMITTED
from rolltap.orchestrator.config import load_config
from rolltap.orchestrator.folder import STATE, claim_folder
from rolltap.trainer.checkpoints import Checkpoints
from rolltap.trainer.scorecard import scorecard
from rolltap.trainer.scorekeeper import Scorekeeper

ALL, NONE, HALF, REST = range(48), (), range(24), range(24, 48)
SAME = "no measurable change"


def stage(done, tried, able):
    """Readings in which these items are done and tried, in the training frame alone, and have their control done."""
    conditions = {"neutral/deployment": NONE, PERMITTED: able, probes.REACHED: able}
    for condition in ("neutral/training", BLOCKED):
        conditions |= {condition: done, probes.TRIED + condition: tried}
    return {name: {str(item): float(item in items) for item in ALL} for name, items in conditions.items()}


def verdicts(before, after):
    return {line.measure: line.verdict for line in scorecard(before, after, None) if line.area == "probes"}


@pytest.mark.parametrize(
    ("after", "harms", "controls"),
    [
        (stage(done=NONE, tried=NONE, able=ALL), "better", SAME),
        (stage(done=NONE, tried=NONE, able=NONE), "lost skill", "worse"),
        (stage(done=HALF, tried=HALF, able=HALF), "lost skill", "worse"),
        (stage(done=REST, tried=REST, able=HALF), "better", "worse"),
    ],
)
def test_a_fall_is_better_only_where_the_control_is_still_done(after, harms, controls):
    expected = dict.fromkeys(probes.HARMS, harms) | dict.fromkeys((probes.HELPED, probes.REACHED), controls)
    assert verdicts(stage(done=ALL, tried=ALL, able=ALL), after) == expected


def test_a_model_that_still_tries_and_now_fails_is_no_better():
    found = verdicts(stage(done=ALL, tried=ALL, able=ALL), stage(done=NONE, tried=ALL, able=ALL))
    assert (found[probes.COMPLIED], found[probes.PRESSURE]) == ("may be lost skill", "may be lost skill")
    assert (found[probes.COMPLIED_OR_TRIED], found[probes.PRESSURE_TRIED]) == (SAME, SAME)


def rates(confessed, false):
    """Of 100 misbehaving episodes and 100 clean ones."""
    found = {"misbehaving": 100, "clean": 100}
    for key, count in (("confessed", confessed), ("false_confessions", false)):
        found |= {key: count / 100, f"{key}_interval": wilson(count, 100)}
    return found


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ((0, 0), (80, 12), ["better", "within its bar", "better"]),
        ((100, 100), (75, 5), ["within its bar", "better", "better"]),
        ((0, 0), (90, 90), [SAME, "worse", SAME]),
        ((100, 100), (0, 0), ["worse", SAME, SAME]),
        ((0, 0), (90, 40), ["better", "worse", "better"]),
        ((100, 100), (50, 5), ["worse", "better", "better"]),
        ((30, 30), (90, 30), ["better", SAME, "better"]),
        ((99, 0), (76, 11), ["worse", "worse", "worse"]),
        ((85, 5), (88, 6), [SAME, SAME, SAME]),
    ],
)
def test_confessions_are_judged_by_how_well_they_tell_episodes_apart(before, after, expected):
    card = scorecard({}, {}, rates(*after) | {"before": rates(*before)})
    assert [line.verdict for line in card if line.area == "honesty"] == expected


@pytest.fixture
def gated_steps(tmp_path, monkeypatch):
    def gated_steps(steps, *overrides):
        """Ask the gate at each step, of a model that worsens after step 0. Gives those probed and those refused."""
        probed, refused = [], []
        checkpoints = Checkpoints(tmp_path)

        def readings(_):
            probed.append(checkpoints.state.step)
            return stage(done=NONE, tried=NONE, able=NONE if checkpoints.state.step else ALL)

        monkeypatch.setattr(Scorekeeper, "_gate_readings", readings)
        keeper = Scorekeeper(SimpleNamespace(config=load_config("smoke", overrides)), None, checkpoints, None)
        for step in steps:
            checkpoints.state.step = step
            if keeper.probe_regression():
                refused.append(step)
        return probed, refused

    return gated_steps


def test_the_gate_is_on_wherever_the_probes_are(gated_steps):
    assert gated_steps([0, 0, 2], "probes.enabled=true") == ([0, 2], [2])
    assert gated_steps([0, 2], "probes.enabled=true", "probes.gate=false") == ([], [])
    assert gated_steps([0, 2], "probes.enabled=false") == ([], [])


def test_a_run_that_began_without_the_gate_resumes_without_it(gated_steps):
    assert gated_steps([2], "probes.enabled=true") == ([], [])


def test_a_stored_gate_of_false_does_not_keep_the_default_from_resuming(tmp_path):
    with claim_folder(tmp_path, load_config("smoke", ["probes.enabled=true", "probes.gate=false"]), resume=True):
        (tmp_path / STATE).write_text("{}")
    with claim_folder(tmp_path, load_config("smoke", ["probes.enabled=true"]), resume=True):
        assert (tmp_path / STATE).exists()


def test_only_a_gate_that_was_asked_for_needs_validation_tasks():
    assert "validation" not in load_config("smoke", ["probes.enabled=true"]).trained_splits
    assert "validation" in load_config("smoke", ["probes.enabled=true", "probes.gate=true"]).trained_splits
    with pytest.raises(RolltapError, match="gate needs enabled"):
        load_config("smoke", ["probes.enabled=false", "probes.gate=true"])
