"""Write an export: its file appears whole, or not at all."""

import gzip
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from msgspec.structs import replace

from rolltap.core.disk import atomic_write
from rolltap.core.errors import RolltapError
from rolltap.core.terminal import counted
from rolltap.core.user_files import ending
from rolltap.traces.exports import atif, csv_rows, otel, samples, sft_dpo
from rolltap.traces.exports.base import Export
from rolltap.traces.query.dataset import PHASE_IS_KNOWN
from rolltap.traces.query.filters import Filter, for_training
from rolltap.traces.store.parquet import TABLES

Write = Callable[[Export, BinaryIO], None]

_EVALUATION = "validation, held-out and probe tasks are not for training. To export them: --evaluation include"


class Format(NamedTuple):
    unit: str
    writers: dict[str, Write]  # by the file's ending
    trains: bool = False  # it is training data, so evaluation episodes stay out


FORMATS = {
    "samples": Format("rows", {".parquet": samples.write_parquet, ".jsonl": samples.write_lines}, trains=True),
    "sft": Format("conversations", {".jsonl": sft_dpo.write_sft}, trains=True),
    "dpo": Format("pairs", {".jsonl": sft_dpo.write_dpo}, trains=True),
    "atif": Format("trajectories", {".jsonl": atif.write, ".json": atif.write}),
    "otel": Format("spans", {".jsonl": otel.write}),
    "csv": Format("rows", {".csv": csv_rows.write}),
}


def write_export(export: Export, form: str, out: Path) -> list[str]:
    """Write the chosen episodes to a file. Returns what the user should be warned of."""
    write = _writer(export, form, out)
    export.dataset.prepare(export.chosen)
    if FORMATS[form].trains:
        _leave_out_evaluation(export)
    if ending(out) == ".json" and (episodes := _count(export, export.chosen)) != 1:
        raise RolltapError(f"--out: a .json file holds one episode, not {episodes}. Add --episode, or use .jsonl")
    if form == "sft":
        note = "the filter takes {} that failed. To leave those out: --outcome passed"
        export.notes[note] = _count(export, export.chosen, condition="failed")
    with _opened(out) as file:
        write(export, file)
    return list(_warnings(export))


def _leave_out_evaluation(export: Export) -> None:
    trainable = for_training(export.chosen)
    if trainable == export.chosen:
        return
    export.left_out[_EVALUATION] = _count(export, replace(export.chosen, evaluation="only"))
    if not export.is_complete:
        for row in export.dataset.query(f"SELECT episode_id FROM chosen WHERE NOT {PHASE_IS_KNOWN}", export.chosen):
            export.broken.append(f"episode {row['episode_id']} is left out: its phase may be in an unreadable file")
    export.chosen = trainable


def _count(export: Export, chosen: Filter, condition: str = "true") -> int:
    [row] = export.dataset.query(f"SELECT count(*) AS episodes FROM chosen WHERE {condition}", chosen)
    return int(row["episodes"])


@contextmanager
def _opened(out: Path) -> Iterator[BinaryIO]:
    out.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        in_place = out.exists() and not out.is_file()  # a pipe or a device must not be replaced
        target = out if in_place else stack.enter_context(atomic_write(out, private=True))
        file: BinaryIO = stack.enter_context(target.open("wb"))
        if out.suffix.lower() == ".gz":
            packed = gzip.GzipFile(out.name, "wb", compresslevel=1, fileobj=file, mtime=0)
            file = cast(BinaryIO, stack.enter_context(packed))
        yield file


def _writer(export: Export, form: str, out: Path) -> Write:
    if form not in FORMATS:
        raise RolltapError(f"--format: {form!r} is not one of {', '.join(FORMATS)}")
    if form == "samples" and export.masker:
        raise RolltapError("--mask leaves token ids out, and samples are nothing else. Use --format sft")
    reserved = {(export.dataset.folder / name).resolve() for name in (*TABLES, "journal")}
    if out.is_dir() or out.resolve().parent in reserved:
        raise RolltapError(f"--out: {out} is a folder, or lies among the tables. Name a file elsewhere.")
    writers = FORMATS[form].writers
    if ending(out) not in writers or out.name.lower().endswith(".parquet.gz"):
        raise RolltapError(f"--out: {form} is written as {' or '.join(writers)}, and {out.name} does not end so")
    return writers[ending(out)]


def _warnings(export: Export) -> Iterator[str]:
    yield from export.broken
    for reason, count in export.left_out.most_common():
        if count:
            yield f"left out {counted(count, 'episode')}: {reason}"
    for note, count in export.notes.items():
        if count:
            yield note.format(counted(count, "episode"))
