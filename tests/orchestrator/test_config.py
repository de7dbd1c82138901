import codecs
import subprocess
import sys

import pytest

from rolltap.core.errors import RolltapError
from rolltap.orchestrator.config import find_config, load_config
from rolltap.orchestrator.run import open_run
from scripted import MODEL

GOOD = f'[model]\nname = "{MODEL}"\n'
# Runs the command line, and fails in another way if that imported torch.
WITHOUT_TORCH = """
import sys
from rolltap.cli import main
try:
    main()
finally:
    assert "torch" not in sys.modules
"""


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (GOOD + "[train]\nstepz = 3", "my.toml: train.stepz: unknown key. Did you mean steps?"),
        (GOOD + "[train]\nsteps = 0", "train.steps: 0 trains nothing"),
        (GOOD + "[train]\nsteps = -1", "train.steps: Input should be greater than or equal to 0"),
        (GOOD + "[train\n", "line 3"),
        ("", "model: Field required"),
        (GOOD + "[rollout]\ngroup_size = 1", "rollout.group_size"),
        (GOOD + "[engine]\nkind = 'other'", "engine.kind: 'other' is not one of"),
        (GOOD + "[tasks]\nsource = 'gone.jsonl'", "gone.jsonl: No such file"),
        (GOOD + "[tasks]\nsource = 'my.toml'", "my.toml:1: not valid JSON"),
        (GOOD + "[tasks]\nreward = 'gone.py:f'", "tasks.reward: cannot load"),
        (GOOD + "[agent]\ncommand = ['no-such-agent']", "agent.command: there is no program 'no-such-agent'"),
        ("[model]\nname = './no/such/model'", "'./no/such/model' is not a folder"),
    ],
)
def test_bad_input_gets_one_line_before_any_model_loads_or_folder_changes(tmp_path, text, said):
    (tmp_path / "my.toml").write_text(text)
    command = [sys.executable, "-c", WITHOUT_TORCH, "train", "my.toml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert (result.returncode, said in line) == (1, True), line
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("name", ["cpu", "gpu", "smoke"])
def test_a_shipped_config_loads_as_windows_saves_it(tmp_path, name):
    saved = tmp_path / f"{name}.toml"
    saved.write_bytes(codecs.BOM_UTF8 + find_config(name).read_bytes().replace(b"\n", b"\r\n"))
    assert load_config(str(saved)) == load_config(f"configs/{name}.toml")


def test_overrides_take_the_type_of_their_setting():
    config = load_config("cpu", ["name=007", "train.learning_rate=1e-3", "agent.one_line=false", "agent.env={A='b=c'}"])
    assert (config.name, config.train.learning_rate, config.agent.one_line) == ("007", 0.001, False)
    assert config.agent.env == {"A": "b=c"}


@pytest.mark.parametrize(
    "override", ["seed", "model.name.x=1", "agent.command=[", "name=../up", "train.learning_rate=nan"]
)
def test_a_bad_override_is_named(override):
    with pytest.raises(RolltapError, match=override.partition("=")[0]):
        load_config("cpu", [override])


def test_a_run_never_overwrites_another_or_a_folder_that_is_not_a_run(tmp_path):
    config = load_config("smoke", [f"runs={tmp_path}"])
    with open_run(config, "", []) as first:
        (first.folder / "kept").touch()
        assert load_config(str(first.folder / "config.toml")) == config
        with pytest.raises(RolltapError, match="another run is using"), open_run(config, "", []):
            pass
    with open_run(config, "", []):
        assert (tmp_path / "smoke.1" / "kept").exists()
    (tmp_path / "smoke" / "config.toml").write_text("mine")
    with pytest.raises(RolltapError, match="not a run's folder"), open_run(config, "", []):
        pass
