"""What a run needs, beside its weights, to resume as if it had not stopped. It is safetensors: nothing is pickled."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from rolltap.core.errors import RolltapError
from rolltap.core.versioned import require_format
from rolltap.trainer.backends.shards import sharded_like, whole

FILE = "optimiser.safetensors"
FORMAT = 1


def save_optimiser(folder: Path, step: int, model: Any, optimiser: Any, writes: bool) -> None:
    """Save the optimiser's moments. The schedule is a function of the step, so the step is all of its state.

    Every rank of a sharded model calls this, and the one that `writes` saves the moments whole.
    """
    tensors = {}
    for name, weight in model.named_parameters():
        for moment, shard in optimiser.state.get(weight, {}).items():
            value = whole(shard)
            if writes:
                tensors[f"{name}/{moment}"] = value.cpu().contiguous()
    if writes:
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / FILE, {"version": str(FORMAT), "step": str(step)})


def saved_step(folder: Path) -> int:
    try:
        with safe_open(folder / FILE, "pt") as file:
            header = file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise RolltapError(f"{folder / FILE}: the optimiser's state cannot be read ({error})") from error
    version = header.get("version", "")  # a safetensors header holds only text
    require_format(folder / FILE, int(version) if version.isdecimal() else version, FORMAT)
    return int(header["step"])


def load_optimiser(folder: Path, model: Any, optimiser: Any, schedule: Any) -> int:
    """Load the optimiser's state, and return its step.

    The learning rate follows the present config, so a run may resume with more steps or another rate.
    """
    step = saved_step(folder)
    weights = dict(model.named_parameters())
    trained = [weight for group in optimiser.param_groups for weight in group["params"]]
    place = {id(weight): at for at, weight in enumerate(trained)}
    state: dict[int, dict[str, Any]] = {}
    with safe_open(folder / FILE, "pt") as file:
        for key in file.keys():  # noqa: SIM118 (it is no dict)
            name, _, moment = key.rpartition("/")
            value = file.get_tensor(key)
            weight = weights.get(name)
            if weight is None or id(weight) not in place or (value.dim() and value.shape != weight.shape):
                raise RolltapError(f"{folder / FILE} is another adapter's: this one trains no {name} of that shape")
            value = sharded_like(value, weight) if value.dim() else value
            state.setdefault(place[id(weight)], {})[moment] = value.clone()
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    schedule.last_epoch = step
    for group, rate, factor in zip(optimiser.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=True):
        group["lr"] = rate * factor(step)
    return step
