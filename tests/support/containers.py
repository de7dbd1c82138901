"""A container engine for tests."""

import json
import os
import sys
from pathlib import Path


def stand_in_engine(folder: Path, monkeypatch) -> Path:
    """Puts a `docker` on the PATH that has one image, `small`. Gives the folder of its state."""
    (folder / "images/small/app").mkdir(parents=True)
    (folder / "images/small/app/given").write_text("from the image\n")
    script = Path(__file__).with_name("engine_stand_in.py")
    (folder / "docker").write_text(f'#!/bin/sh\nexec {sys.executable} -IS {script} {folder} "$@"\n')
    (folder / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return folder


def calls(state: Path, verb: str) -> list[list[str]]:
    return [call for call in map(json.loads, (state / "calls").read_text().splitlines()) if call[0] == verb]
