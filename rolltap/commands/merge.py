"""`rolltap merge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rolltap.core.errors import require_extra


def merge(
    run: Annotated[Path, Argument(metavar="RUN", help="A training run's folder, such as runs/cpu.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to make. It must not exist.")],
    adapter: Annotated[Path | None, Option(metavar="DIR", help="A checkpoint, in place of the run's kept one.")] = None,
) -> None:
    """Merge a run's adapter into its model, as a folder that plain transformers loads."""
    require_extra("train", "torch", "transformers", "peft")
    from rolltap.trainer.export import merge as merging

    merging.merge(run, out, adapter)
