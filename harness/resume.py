"""Notes on episodes under way, by which a process that was killed finds them and their workspaces again."""

import hashlib
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from rolltap.core.disk import atomic_write
from rolltap.sandbox.scratch import keep_while_exists

FORMAT = 1


class _Note(Struct):
    format: int = FORMAT
    episode_id: str | None = None
    workspace: str | None = None  # while its agent is at work
    scored: bool = False


class ResumeSlot:
    """One planned episode, as an earlier process left it. With no file, it keeps nothing."""

    def __init__(self, file: Path | None = None) -> None:
        self._file, note = file, _Note()
        with suppress(OSError, msgspec.DecodeError):
            if file and (found := msgspec.json.decode(file.read_bytes(), type=_Note)).format == FORMAT:
                note = found
        self.episode_id, self.scored = note.episode_id, note.scored
        folder = Path(note.workspace or "")
        self.left = folder if note.workspace and folder.is_dir() and not folder.is_symlink() else None

    def note(self, episode_id: str, workspace: Path | None = None, scored: bool = False) -> None:
        if self._file:
            with atomic_write(self._file) as partial:
                partial.write_bytes(
                    msgspec.json.encode(_Note(FORMAT, episode_id, str(workspace) if workspace else None, scored))
                )
            if workspace:
                keep_while_exists(workspace, self._file)


class Batch:
    """Episodes that were asked for together. Asked for again, they keep their label, and so their groups."""

    def __init__(self, root: Path | None, asked: object, label: str) -> None:
        self.label, self._folder = label, None
        if root:
            self._folder = root / hashlib.sha256(ascii(asked).encode()).hexdigest()[:16]
            self._folder.mkdir(parents=True, exist_ok=True)
            if not (file := self._folder / "label").exists():
                with atomic_write(file) as partial:
                    partial.write_text(label, encoding="utf-8")
            self.label = file.read_text(encoding="utf-8")

    def seat(self, place: int) -> ResumeSlot:
        return ResumeSlot(self._folder and self._folder / f"{place}.json")

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
