"""Check a config for `rolltap learn`, and open its run. All that can be refused is, before torch loads."""

from contextlib import suppress
from typing import NoReturn

from rolltap.core.errors import RolltapError
from rolltap.core.garbage import keeping_freed_memory
from rolltap.core.terminal import say
from rolltap.gateway.settings import EngineSettings
from rolltap.gateway.versions.record import VERSIONS
from rolltap.orchestrator.background import in_background
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.machine.memory import sized_for_card
from rolltap.orchestrator.run import Run, open_run, suffix_for
from rolltap.orchestrator.sections import LearnSettings
from rolltap.trainer.api import require_first_card
from rolltap.trainer.learning.serving import Address, Serving, reason_of, serving

ENDLESS = 10**9  # steps. The learning rate falls over them, and so stays as it is


def learn(config: Config, host: str, port: int, fresh: bool) -> None:
    """Serve and learn until Ctrl-C."""
    train = config.train.model_copy(update={"steps": ENDLESS})
    config = config.model_copy(update={"learn": config.learn or LearnSettings(), "train": train})
    _require_supported(config)
    config.require_trainable()
    require_first_card(config)
    address = Address.checked(host, port)
    config = sized_for_card(config, say)
    opening = open_run(config, suffix_for(config, "learn"), needs=["validation"], trains=True, resume=not fresh)
    with suppress(KeyboardInterrupt), opening as run, keeping_freed_memory():
        _serve_and_learn(run, address)


def _serve_and_learn(run: Run, address: Address) -> NoReturn:
    """A run that resumes serves before its trainer loads, unless it must wait for the vLLM that this starts."""
    engine = run.config.engine
    can_serve_first = (run.folder / VERSIONS).exists() and (engine.kind != "vllm" or engine.url)
    with in_background() as training, in_background() as traffic:

        def serve(engine: EngineSettings) -> Serving:
            return traffic.wait(traffic.services.enter_async_context(serving(run, engine, address)))

        gateway = serve(engine) if can_serve_first else None
        try:
            from rolltap.trainer.learning.learner import Learner

            learner = Learner(run, training)
        except Exception as error:
            if not gateway:
                raise
            training.close_services()
            gateway.go_on_alone(reason_of(error))
        learner.run(gateway or serve(learner.engine))


def _require_supported(config: Config) -> None:
    if "tasks" not in config.model_fields_set:
        raise RolltapError(
            "tasks: a version is served only after validation, so name some tasks like your traffic's in "
            'tasks.source, with "split": "validation"'
        )
    refusals = {
        "stored": (config.stored, "it trains on live traffic"),
        "sft": (config.sft, "warm a model up with `rolltap train`, and name the result in model.adapter"),
        "memory": (config.memory, "its two gateways cannot share a memory file"),
        "confession.enabled": (config.confession.enabled, "a head is fitted by `rolltap train`"),
        "train.weights": (config.train.weights == "full", "it serves several versions at once, as adapters"),
        "train.staleness": (config.train.staleness, "learn.max_staleness takes its place"),
        "train.heldout_every": (config.train.heldout_every, "measure a version with `rolltap eval`"),
        "cluster.gateway_workers": (config.cluster.gateway_workers > 1, "one process serves the versions"),
        "train.backend": (config.train.backend == "tinker", "each version must be an adapter on this machine"),
        "engine.kind": (config.engine.kind in ("tinker", "llamacpp"), "this engine cannot load its adapters"),
    }
    for setting, (is_set, reason) in refusals.items():
        if is_set:
            raise RolltapError(f"{setting}: `rolltap learn` cannot take this, since {reason}. Leave it out.")
