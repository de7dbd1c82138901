"""The backends by name."""

from functools import partial

from rolltap.core.errors import RolltapError
from rolltap.core.plugins import load_plugin
from rolltap.orchestrator.background import Background
from rolltap.orchestrator.run import Run
from rolltap.trainer.backends.base import OpenBackend
from rolltap.trainer.backends.fsdp import FsdpBackend
from rolltap.trainer.backends.ranks import Ranks
from rolltap.trainer.backends.trl_lora import TrlBackend


def choose_backend(run: Run, background: Background, ranks: Ranks | None) -> OpenBackend:
    name = run.config.train.backend
    if name == "trl":
        return partial(FsdpBackend, ranks=ranks) if ranks else TrlBackend
    if name == "tinker":
        from rolltap.trainer.backends.tinker.backend import TinkerBackend  # it needs the tinker extra
        from rolltap.trainer.backends.tinker.session import Session

        return partial(TinkerBackend, Session(run.config, run.folder, background))
    if ":" not in name:
        raise RolltapError(f"train.backend: {name!r} is not trl, tinker, or file.py:name")
    if run.config.shares_weights:
        raise RolltapError("train.backend: only trl can run with confession.weights = shared")
    opener: OpenBackend = load_plugin(name, "train.backend")
    return opener
