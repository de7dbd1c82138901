"""Stands in for the `docker` command, by running bubblewrap over a folder. It enforces no memory or process limit.

Usage: engine_stand_in.py STATE_FOLDER ARGUMENT...   An image is STATE_FOLDER/images/NAME, with the host's /usr.
As under a daemon, a container outlives the client that started it.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

state, verb, *rest = Path(sys.argv[1]), *sys.argv[2:]
with (state / "calls").open("a") as log:
    print(json.dumps([verb, *rest]), file=log)


def image(name):
    return state / "images" / name.replace("/", "_")


def start(name):
    words = json.loads((state / name).read_text())
    at = next(i for i in range(words.index("--entrypoint") + 2, len(words)) if not words[i].startswith("--"))
    options = ["--unshare-all", "--clearenv", "--setenv", "PATH", "/image/bin:/usr/bin:/bin", "--tmpfs", "/tmp"]
    options += ["--ro-bind", "/etc/hosts", "/etc/hosts"]  # an engine writes one that names localhost
    options += ["--proc", "/proc", "--dev", "/dev"]
    for path in [*filter(Path.exists, map(Path, ("/usr", "/bin", "/lib", "/lib64"))), *image(words[at]).iterdir()]:
        options += ["--ro-bind", str(path), f"/{path.name}"]
    for key, _, value in (word.partition("=") for word in words[:at]):
        if key == "--env":
            options += ["--setenv", *value.split("=", 1)]
        elif key == "--workdir":
            options += ["--chdir", value]
        elif key == "--mount":
            parts = dict(part.partition("=")[::2] for part in value.split(","))
            options += ["--ro-bind" if "readonly" in parts else "--bind", parts["source"], parts["target"]]
    child = subprocess.Popen(
        ["bwrap", *options, "--remount-ro", "/", "--as-pid-1", "/bin/sh", *words[at + 1 :]], start_new_session=True
    )
    (state / f"{name}.pid").write_text(str(child.pid))
    code = child.wait()
    (state / f"{name}.pid").unlink(missing_ok=True)
    sys.exit(code)


match verb:
    case "info":
        print(json.dumps({"ServerVersion": "" if (state / "no daemon").exists() else "1"}))
    case "image":
        if not image(rest[-1]).exists():
            sys.exit(f"No such image: {rest[-1]}")
        print(json.dumps([{"Id": rest[-1], "Config": {"WorkingDir": "/app"}}]))
    case "build":  # the folder's files become the image's workdir
        shutil.copytree(rest[-1], image(rest[1]) / "app", ignore=shutil.ignore_patterns("Dockerfile"))
    case "create":
        (state / rest[1]).write_text(json.dumps(rest))
    case "cp":
        name, path = rest[0].split(":")
        if not (source := image(json.loads((state / name).read_text())[-1]) / path.lstrip("/")).exists():
            sys.exit(f"Could not find the file {path} in container {name}")
        shutil.copytree(source, rest[1], dirs_exist_ok=True)
    case "start":
        start(rest[-1])
    case "rm":
        with suppress(OSError):
            os.killpg(int((state / f"{rest[-1]}.pid").read_text()), signal.SIGKILL)
        for path in state.glob(f"{rest[-1]}*"):
            path.unlink()
    case _:
        sys.exit(f"the stand-in has no `{verb}`")
