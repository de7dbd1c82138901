"""The settings of the commands that score without running an agent: `verify`, `rescore` and `tasks check`."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from rolltap.core.config_files import apply_override, find_config, read_config
from rolltap.core.errors import RolltapError
from rolltap.core.settings import Settings, validated
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.sandbox.base import SandboxSettings

_SECTIONS = ("tasks", "sandbox")


class ScoringSettings(Settings):
    tasks: TaskSettings
    sandbox: SandboxSettings = SandboxSettings()
    for_function: bool = False  # the config's agent is the user's function, whose rows need no instruction


def scoring_settings(config: str | None, overrides: Sequence[str], flags: Mapping[str, str | None]) -> ScoringSettings:
    """Read a config's tasks and sandbox sections. `flags` holds the value of each flag, by its setting."""
    overrides_name_tasks = any(text.startswith(("tasks.source=", "tasks.sets=")) for text in overrides)
    if not (config or flags.get("tasks.source") or overrides_name_tasks):
        raise RolltapError("name the tasks, with --tasks PATH or --config FILE")
    path = find_config(config) if config else None
    whole = read_config(path) if path else {}
    for key in whole:  # the other sections are not read here, so nothing else would notice a mistyped one
        close = get_close_matches(key.lower(), _SECTIONS, n=1, cutoff=0.8)
        if close and key not in _SECTIONS:
            raise RolltapError(f"{path}: {key}: unknown key. Did you mean {close[0]}?")
        if key in TaskSettings.model_fields and key != "train":
            raise RolltapError(f"{path}: {key}: unknown key. It belongs under [tasks].")
    data = {section: whole.get(section, {}) for section in _SECTIONS}
    if isinstance(whole.get("agent"), dict) and whole["agent"].get("function"):
        data["for_function"] = True
    if flags.get("tasks.source") and isinstance(data["tasks"], dict):
        data["tasks"].pop("sets", None)  # --tasks takes their place
    for override in overrides:
        apply_override(override, data)
    for key, value in flags.items():
        section, _, name = key.partition(".")
        if value is not None and isinstance(data[section], dict):
            data[section][name] = value
    if path:
        return validated(ScoringSettings, data, str(path), path.parent)
    return validated(ScoringSettings, data, "")
