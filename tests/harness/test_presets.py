"""Presets, and how an outside agent is found and wired. No real agent runs here."""

import json
import os
import shutil
import sys
import tomllib

import pytest

from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.harness.agents.base import AgentSettings, Assignment
from rolltap.harness.agents.command import CommandAgent
from rolltap.harness.agents.presets import presets
from rolltap.harness.agents.wiring import addresses, filled
from rolltap.harness.gateway_client import Endpoint


def agent_settings(**keys):
    return validated(AgentSettings, keys, "config")


@pytest.fixture
def output(sandbox, tmp_path):
    async def output(instruction="Do it.", **keys):
        (workspace := tmp_path / "workspace").mkdir()
        endpoint = Endpoint(None, "e", "http://unused.invalid/e/e/v1", "the-episode-key")
        agent = CommandAgent(agent_settings(**keys))
        ending = await agent.run(Assignment(instruction, None, 600, workspace, endpoint, sandbox))
        assert ending.status == "done", ending.detail
        return ending.answer

    return output


@pytest.mark.parametrize("name", presets())
def test_a_presets_files_parse_and_its_settings_survive_a_runs_config(name):
    for path, text in presets()[name].files.items():
        parse = {"json": json.loads, "toml": tomllib.loads}[path.rpartition(".")[2]]
        assert parse(filled(text, addresses("http://h:1", "k") | {"context_window": "9"}))
    settings = agent_settings(preset=name)
    assert settings.command == presets()[name].command
    assert agent_settings(**settings.model_dump(mode="json", exclude_none=True)) == settings


def test_the_users_keys_win_over_the_presets():
    own = agent_settings(preset="pi", command=["mine"], env={"PI_OFFLINE": "0"}, files={".pi/settings.json": "{}"})
    assert own.command == ("mine",)
    assert own.env == presets()["pi"].env | {"PI_OFFLINE": "0"}
    assert own.files == presets()["pi"].files | {".pi/settings.json": "{}"}
    assert agent_settings(preset="opencode").side_calls
    assert not agent_settings(preset="opencode", side_calls=[]).side_calls


def test_a_presets_arguments_are_not_taken_for_files_that_lie_beside_the_config(tmp_path):
    for name in ("run", "prompt.txt"):
        (tmp_path / name).touch()
    settings = validated(AgentSettings, {"preset": "opencode", "command": ["x", "run", "prompt.txt"]}, "", tmp_path)
    assert settings.command == ("x", "run", str(tmp_path / "prompt.txt"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"preset": "claude"}, "preset: there is no preset 'claude'. There are: codex, claude-code"),
        ({"preset": ["pi"]}, "preset: Input should be a valid string"),
        ({"preset": "pi", "env": "A=1"}, "env: Input should be a valid dict"),
        ({"preset": "pi", "fiels": {}}, "Did you mean files"),
        ({"env": {"A B": "1"}}, "env.A B"),
        ({"files": {"../x": ""}}, "counts from the agent's home"),
        ({"files": {"/etc/x": ""}}, "counts from the agent's home"),
        ({"files": {"~/x": ""}}, "counts from the agent's home"),
        ({"side_calls": [{}]}, "give a model or a phrase"),
        ({"side_calls": [{"phrase": ""}]}, "side_calls.0.phrase"),
        ({"side_calls": [{"prase": "x"}]}, "side_calls.0.prase: unknown key"),
    ],
)
def test_a_bad_key_is_named(keys, message):
    with pytest.raises(RolltapError, match=message):
        agent_settings(**keys)


def test_a_missing_program_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(RolltapError, match=r"no program 'codex'.*npm install -g @openai/codex"):
        CommandAgent(agent_settings(preset="codex"))


async def test_files_and_variables_arrive_filled_in_and_otherwise_unchanged(output):
    odd = 'it\'s "$HOME" `id` %s \\n {other} é\n\n'
    source = "import json, os; print(json.dumps([dict(os.environ), open(os.environ['CONFIG']).read()]))"
    env, text = json.loads(
        await output(
            odd + "{home}",
            command=[sys.executable, "-c", source],
            env={"CONFIG": "{home}/a b/c.json", "TASK": "{instruction}", "OPENAI_API_KEY": "mine"},
            files={"a b/c.json": "{base_url} " + odd},
        )
    )
    root = env["ANTHROPIC_BASE_URL"]
    assert root.removeprefix("http://127.0.0.1:").isdigit()
    assert (env["GOOGLE_GEMINI_BASE_URL"], env["OPENAI_BASE_URL"]) == (root, f"{root}/v1")
    assert (env["OPENAI_API_KEY"], env["ANTHROPIC_API_KEY"], env["GEMINI_API_KEY"]) == ("mine", "rolltap", "rolltap")
    assert (text, env["TASK"]) == (f"{root}/v1 {odd}", odd + "{home}")


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
async def test_an_npm_program_gets_its_modules_and_not_the_folder_around_them(output, tmp_path, monkeypatch):
    modules = tmp_path / "project" / "node_modules"
    for folder in ("agent", "library", ".bin"):
        (modules / folder).mkdir(parents=True)
    (secret := tmp_path / "project" / "tasks.jsonl").touch()
    (modules / "library" / "index.js").write_text("module.exports = 'found'")
    program = modules / "agent" / "cli.js"
    program.write_text(f"#!/usr/bin/env node\nconsole.log(require('library'), require('fs').existsSync('{secret}'))")
    program.chmod(0o755)
    (modules / ".bin" / "my-agent").symlink_to("../agent/cli.js")
    monkeypatch.setenv("PATH", str(modules / ".bin"), prepend=os.pathsep)
    assert await output(command=["my-agent"]) == "found false"
