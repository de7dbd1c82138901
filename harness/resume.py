"""Keep notes on running episodes, so that a killed process can resume them in their workspaces.

An episode starts anew if it was being scored, after Ctrl-C, on Ray, or if its workspace has gone. A resumed episode's
time limit starts again.
"""

import hashlib
import shutil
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


def _read_note(file: Path) -> _Note:
    try:
        note = msgspec.json.decode(file.read_bytes(), type=_Note)
    except (OSError, msgspec.DecodeError):
        return _Note()
    return note if note.format == FORMAT else _Note()


class ResumeSlot:
    """One planned episode, as an earlier process left it. Without a file, nothing is read or saved."""

    def __init__(self, file: Path | None = None) -> None:
        note = _read_note(file) if file else _Note()
        self._file = file
        self.episode_id = note.episode_id
        self.scored = note.scored
        self.workspace: Path | None = None  # set if the episode can be resumed
        if note.workspace:
            folder = Path(note.workspace)
            if folder.is_dir() and not folder.is_symlink():
                self.workspace = folder

    def save(self, episode_id: str, workspace: Path | None = None, scored: bool = False) -> None:
        """Note how far the episode has come. It can be resumed for as long as the note names a workspace."""
        if not self._file:
            return
        note = _Note(episode_id=episode_id, workspace=str(workspace) if workspace else None, scored=scored)
        with atomic_write(self._file) as partial:
            partial.write_bytes(msgspec.json.encode(note))
        if workspace:
            keep_while_exists(workspace, self._file)


class ResumableBatch:
    """Episodes that were requested together. The same request after a restart gets the same label and groups."""

    def __init__(self, root: Path | None, request: object, label: str) -> None:
        self.label = label
        self._folder: Path | None = None
        if root:
            self._folder = root / hashlib.sha256(ascii(request).encode()).hexdigest()[:16]
            self._folder.mkdir(parents=True, exist_ok=True)
            label_file = self._folder / "label"
            if not label_file.exists():
                with atomic_write(label_file) as partial:
                    partial.write_text(label, encoding="utf-8")
            self.label = label_file.read_text(encoding="utf-8")

    def slot(self, position: int) -> ResumeSlot:
        return ResumeSlot(self._folder / f"{position}.json" if self._folder else None)

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
