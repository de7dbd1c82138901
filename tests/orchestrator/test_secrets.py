"""No file of a run holds a secret that its config held."""

import json
import stat
import tomllib

import pytest
import tomli_w

import scripted
from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.experiments.evolve import edits
from rolltap.orchestrator.config import Config, load_config
from rolltap.orchestrator.folder import STATE, claim_folder
from rolltap.orchestrator.run import open_run
from rolltap.traces.store.reader import TraceReader

KEY = "Zq7-made-up-4x"


def config_with(settings):
    return validated(Config, {"name": "run", "model": {"name": scripted.MODEL}} | settings, "config")


def agent(**settings):
    return {"agent": {"command": ["true"]} | settings}


def files_holding(folder, text):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("secret", "settings"),
    [
        (KEY, agent(env={"SHOP_KEY": KEY})),
        (KEY, agent(env={"SHOP": KEY})),
        ("hunter", agent(env={"PGPASSWORD": "hunter"})),
        ("739104", agent(env={"db_pass": "739104"})),
        ("hunter", agent(env={"DATABASE_URL": "postgres://ann:hunter@db/shop"})),
        (KEY, agent(env={"SHOP_URL": f"https://shop.example/v1?key={KEY}&page=1"})),
        (KEY, agent(env={"SHOP_URL": f"https://{KEY}@shop.example/1"})),
        ("a1B2c3D4e5F6g7H8i9J0k", agent(env={"HOOK": "https://shop.example/hooks/a1B2c3D4e5F6g7H8i9J0k"})),
        (KEY, agent(env={"HEADERS": f"Authorization: Bearer {KEY}"})),
        (KEY, agent(command=["true", "--shop-key", KEY])),
        (KEY, agent(command=["true", f"--token={KEY}"])),
        (KEY, agent(command=["env", f"SHOP_KEY={KEY}", "true"])),
        (KEY, agent(files={"agent.json": json.dumps({"shopKey": KEY})})),
        (KEY, agent(env={"SHOP_KEY": KEY}, prompts={"task": f"Log in with {KEY}. {{task}}"})),
        ("swordfish", agent(files={".env": "DB_PASS=swordfish\nDEBUG=1"})),
        ("pa{ss}w0rd9", agent(env={"PASSWORD": "pa{ss}w0rd9"})),
        ("$ecret123", agent(env={"PASSWORD": "$ecret123"})),
        ("hunter", agent(env={"DBPASS": "hunter"})),
        ("T0/B0/xyz", agent(env={"CHAT_WEBHOOK_URL": "https://chat.example/T0/B0/xyz"})),
        ("p/ss1word", agent(env={"DATABASE_URL": "postgres://u:p/ss1word@db/x"})),
        ("S3cretpw", agent(command=["curl", "-u", "ann:S3cretpw"])),
        ("S3cretpw", agent(command=["sh", "-c", "mysql -h db -pS3cretpw"])),
        ("S3cretpw", agent(files={".netrc": "machine db login ann password S3cretpw"})),
        (KEY, {"vllm": {"arguments": ["--hf-token", KEY]}}),
        (KEY, {"ablate": {"variants": {"other": agent(env={"SHOP_KEY": KEY})}}}),
    ],
)
def test_a_secret_is_not_stored_and_the_run_resumes(tmp_path, secret, settings):
    folder, config = tmp_path / "run", config_with(settings)
    with claim_folder(folder, config, resume=True):
        (folder / STATE).write_text("{}")
        edits.save(folder, config, [])
    assert files_holding(folder, secret) == []
    for again in (config, load_config(str(folder / "config.toml"))):
        with claim_folder(folder, again, resume=True):
            assert (folder / STATE).exists()


@pytest.mark.parametrize("preset", ["claude-code", "codex", "gemini-cli", "opencode", "pi", "qwen-code"])
def test_ordinary_settings_are_stored_as_they_are(tmp_path, preset):
    env = {"MODEL": "claude-sonnet-4-5-20250929", "MAX_TOKENS": "4096", "KEY_FILE": "/etc/shop/key1.pem"}
    env |= {"SHOP_KEY": "{api_key}", "USE_AUTH": "false", "SHOP_URL": "http://localhost:8080/v1", "TZ": "Etc/GMT+10"}
    config = config_with({"agent": {"preset": preset, "env": env}})
    with claim_folder(tmp_path / "run", config, resume=True):
        assert load_config(str(tmp_path / "run" / "config.toml")) == config


def test_a_run_of_the_release_resumes_with_a_new_key_and_loses_the_old_one(tmp_path):
    (folder := tmp_path / "run").mkdir(mode=0o755)
    in_clear = config_with(agent(env={"SHOP_KEY": KEY, "MODE": "a"})).model_dump(mode="json", exclude_none=True)
    (folder / "config.toml").write_text("# rolltap run, format 1\n" + tomli_w.dumps(in_clear))
    (folder / STATE).write_text("{}")
    with (
        pytest.raises(RolltapError, match=r"another agent\.env\.MODE\."),
        claim_folder(folder, config_with(agent(env={"SHOP_KEY": KEY, "MODE": "b"})), resume=True),
    ):
        pass
    with claim_folder(folder, config_with(agent(env={"SHOP_KEY": "a-new-key-1", "MODE": "a"})), resume=True):
        assert (folder / STATE).exists()
    assert files_holding(tmp_path, KEY) == []
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_stored_config_runs_once_its_secrets_are_exported(tmp_path, monkeypatch):
    config = config_with(agent(env={"DB": "postgres://ann:hunter@db/shop"}) | {"runs": tmp_path})
    with claim_folder(tmp_path / "run", config, resume=True):
        stored = load_config(str(tmp_path / "run" / "config.toml"))
    with pytest.raises(RolltapError, match=r"agent\.env\.DB.*ROLLTAP_AGENT_ENV_DB"), open_run(stored, "", needs=[]):
        pass
    monkeypatch.setenv("ROLLTAP_AGENT_ENV_DB", "hunter")
    with open_run(stored, "", needs=[]) as run:
        assert run.config == config


def test_an_agent_gets_its_key_and_no_trace_holds_it(cli, tmp_path):
    source = f"""
import json, os, sys, urllib.request
key = os.environ["SHOP_KEY"]
body = json.dumps({{"model": "any", "messages": [{{"role": "user", "content": key}}]}}).encode()
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).read()
print(key, len(key) == {len(KEY)})
sys.exit(key)
"""
    (tmp_path / "tasks.jsonl").write_text('{"instruction": "Go.", "split": "heldout"}')
    (tmp_path / "mine.py").write_text("def reward(attempt):\n    return 'True' in attempt.answer")
    settings = [f"engine.kind={scripted.__file__}:open_engine", "tasks.source=tasks.jsonl", f"agent.env.SHOP_KEY={KEY}"]
    settings += ["tasks.reward=mine.py:reward", f"agent.command={json.dumps(['python', '-S', '-c', source])}"]
    assert "100.0% success" in cli("eval", "smoke", *settings).stdout
    [trace] = TraceReader(folder := tmp_path / "runs" / "smoke-eval")
    assert KEY not in repr(trace) and "[secret:" in trace.calls[0].messages[0].content
    assert files_holding(folder, KEY) == []
    assert list(tomllib.loads((folder / "config.toml").read_text())["agent"]["env"]) == ["SHOP_KEY"]
