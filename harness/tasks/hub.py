"""Read a Hugging Face data set, by its name or from a folder."""

from collections.abc import Iterator, Mapping

from rolltap.core.errors import RolltapError, describe
from rolltap.harness.tasks.base import Split
from rolltap.harness.tasks.iterables import Record, split_of_part
from rolltap.harness.tasks.readers.names import split_named
from rolltap.harness.tasks.settings import HUB, TaskSettings


def hub_records(settings: TaskSettings) -> Iterator[Record]:
    """Yield the rows of the data set that `settings.source` names, split by split."""
    source = settings.source
    try:
        import datasets
    except ImportError:
        raise RolltapError(f"{source}: this needs the datasets library. Run `pip install datasets`.") from None
    try:
        parts = datasets.load_dataset(source.removeprefix(HUB), settings.subset)
    except Exception as error:  # the library raises a dozen kinds, with no common base
        raise RolltapError(
            f"{source}: cannot load this data set: {describe(error)}. Check its name, and tasks.subset."
        ) from error
    for name, split in _chosen_splits([str(name) for name in parts], settings).items():
        for index, row in enumerate(parts[name]):
            yield Record(f"{source}, {name}[{index}]", row, split)


def _chosen_splits(names: list[str], settings: TaskSettings) -> Mapping[str, Split | None]:
    """Map the data set's splits to ours. None leaves a row to be shared out by its content."""
    for name in settings.splits:
        if name not in names:
            raise RolltapError(f"tasks.splits: {settings.source} has no split {name!r}, but {', '.join(names)}")
    if settings.splits:
        return {name: split_of_part(settings.splits[name]) for name in names if name in settings.splits}
    for name in names:
        if not split_named(name):
            raise RolltapError(
                f"{settings.source}: it is not clear what its split {name!r} is for. Name those to use, of "
                f'{", ".join(names)}, as in tasks.splits = {{ {name} = "train" }}.'
            )
    return {name: split_of_part(name) for name in names}
