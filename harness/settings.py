"""The settings of the commands that score without running an agent: `verify`, `rescore` and `tasks check`."""

from collections.abc import Mapping, Sequence

from rolltap.harness.tasks.settings import TaskSettings
from rolltap.sandbox.base import SandboxSettings
from rolltap.traces.configs import apply_override, find_config, read_config
from rolltap.traces.errors import RolltapError
from rolltap.traces.settings import Settings, validated


class ScoringSettings(Settings):
    tasks: TaskSettings
    sandbox: SandboxSettings = SandboxSettings()


def scoring_settings(config: str | None, overrides: Sequence[str], flags: Mapping[str, str | None]) -> ScoringSettings:
    """Of a run's config, only these two sections are read. `flags` holds the value of each flag, by its setting."""
    if not (config or flags.get("tasks.source") or any(text.startswith("tasks.source=") for text in overrides)):
        raise RolltapError("name the tasks, with --tasks PATH or --config FILE")
    path = find_config(config) if config else None
    whole = read_config(path) if path else {}
    data = {section: whole.get(section, {}) for section in ScoringSettings.model_fields}
    for override in overrides:
        apply_override(override, data)
    for key, value in flags.items():
        section, _, name = key.partition(".")
        if value is not None and isinstance(data[section], dict):
            data[section][name] = value
    return validated(ScoringSettings, data, str(path or ""), *([path.parent] if path else []))
