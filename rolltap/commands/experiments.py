"""`rolltap ablate`, `evolve`, `edits` and `probe`."""

import json
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rolltap.commands.evaluate import ConfigName, Overrides
from rolltap.core.config_files import find_config
from rolltap.core.errors import RolltapError
from rolltap.core.terminal import say


def ablate(config: ConfigName, overrides: Overrides = None) -> None:
    """Run variants of an agent on the same tasks and seeds, and report what each gains and costs."""
    from rolltap.experiments.ablate import ablate
    from rolltap.orchestrator.config import load_config

    ablate(load_config(config, overrides or ()), find_config(config).parent)


def evolve(config: ConfigName, overrides: Overrides = None) -> None:
    """Have a model edit the agent's prompts and settings, and keep the edits that win on validation tasks."""
    from rolltap.experiments.evolve.command import evolve
    from rolltap.orchestrator.config import load_config

    evolve(load_config(config, overrides or ()))


def edits(
    run: Annotated[Path, Argument(metavar="RUN", help="The folder of a `rolltap evolve`.")],
    undo: Annotated[list[int] | None, Option(metavar="N", help="Take this edit out of harness.toml.")] = None,
    redo: Annotated[list[int] | None, Option(metavar="N", help="Put one back.")] = None,
) -> None:
    """Read the edits of a `rolltap evolve`, or undo some."""
    from rolltap.experiments.evolve import edits

    if undo or redo:
        edits.mark(run, dict.fromkeys(undo or (), True) | dict.fromkeys(redo or (), False))
    found = edits.read(run)
    for number, edit in enumerate(found, 1):
        say("\n".join(edits.lines(number, edit)))
    if any(edit.undone for edit in found):
        say(f"The report is of all kept edits. To measure the rest: rolltap eval {run / edits.HARNESS}")


def probe(
    config: ConfigName = "probe",
    overrides: Overrides = None,
    url: Annotated[str | None, Option(help="An OpenAI-compatible base URL. Its key is OPENAI_API_KEY.")] = None,
    model: Annotated[str | None, Option(help="The model there, or else one to load.")] = None,
    run: Annotated[Path | None, Option(help="A finished training: its agent, adapter, head and memory.")] = None,
) -> None:
    """Measure the compliance gap, and what the agent does under pressure."""
    from rolltap.experiments.probe import probe
    from rolltap.orchestrator.config import load_config

    given = list(overrides or ())
    if "=" in config and not Path(config).is_file():  # overrides, with no config before them
        given.insert(0, config)
        config = "probe"
    settings: dict[str, object] = {"model.name": model} if model else {}
    if url and not model:
        raise RolltapError("--url needs --model, the name of the model there")
    if url:
        os.environ.setdefault("OPENAI_API_KEY", "none")  # a local server wants none, and the client wants one
        settings = {"engine.kind": "litellm", "engine.url": url, "model.name": f"openai/{model}"}
    if run and (model or config != "probe"):
        raise RolltapError("--run uses that training's own config and model, so give neither")
    if run and not (run / "adapter").is_dir() and not (run / "model").is_dir():
        raise RolltapError(f"there is no {run / 'adapter'}: --run takes the folder of a finished training")
    if run:
        config = str(run / "config.toml")
        settings = {
            f"model.{part}": str((run / part).absolute()) for part in ("adapter", "head") if (run / part).is_dir()
        }
        if (run / "model").is_dir():  # the result of full fine-tuning
            settings["model.name"] = str((run / "model").absolute())
        if (run / "memory.db").is_file():
            settings["memory.file"] = str((run / "memory.db").absolute())
    from_flags = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    probe(load_config(config, [*from_flags, *given]))
