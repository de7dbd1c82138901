"""What the Tinker backend cannot do. It is refused before the run's folder or the server is touched."""

from rolltap.core.errors import RolltapError, require_extra
from rolltap.gateway.engines.tinker.limits import TINKER
from rolltap.orchestrator.config import Config, TrainSettings
from rolltap.trainer.algorithms import choose_algorithm

_HONOURED = (
    *("algorithm", "backend", "kl", "tis_cap", "steps", "learning_rate", "lora_rank"),
    *("validate_every", "heldout_every", "tiers", "shuffle_rewards"),
)
_WITHOUT_EFFECT = ("micro_batch_tokens", "gradient_checkpointing")  # they change no result, and the server chooses


def require_supported(config: Config) -> None:
    if TINKER not in (config.train.backend, config.engine.kind):
        return
    if config.train.backend != config.engine.kind:
        raise RolltapError(
            "train.backend and engine.kind must both be tinker, or neither: the API exchanges no adapters with others"
        )
    if config.confession.enabled:
        raise _refusal("confession.enabled", "a confession head needs the model's weights on this machine")
    if config.train.staleness:
        raise _refusal("train.staleness", "SkyRL cannot sample from one step's weights while it trains the next")
    if config.model.dtype != "auto":
        raise _refusal("model.dtype", "the server chooses the precision")
    for key, field in TrainSettings.model_fields.items():
        if key not in (*_HONOURED, *_WITHOUT_EFFECT) and getattr(config.train, key) != field.default:
            raise _refusal(f"train.{key}", "only the trl backend has it")

    loss = choose_algorithm(config).loss
    if config.rollout.temperature != 1:
        raise _refusal("rollout.temperature", "the server trains at temperature 1 alone")
    if loss.temperature not in (None, 1):
        raise _refusal("the temperature of train.algorithm's loss", "the server trains at temperature 1 alone")
    if loss.kl and config.model.adapter:
        raise _refusal("train.kl with model.adapter", "KL can be measured only to the base model")
    require_extra("tinker", "tinker")


def _refusal(setting: str, reason: str) -> RolltapError:
    return RolltapError(f"train.backend = tinker cannot take {setting}: {reason}. Leave it out.")
