"""Small images for tests, made with no registry: this machine's shell tools, and a Python from conda-forge.

`python containers.py VERSION...` builds them ahead of time. It uses the standard library alone, so that it can run
while the project is being installed.
"""

import fcntl
import functools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PREFIX = "/opt/python"
_PROGRAMS = """
    bash sh basename cat chmod chown cp cut dirname env git grep head id ln ls mkdir mkfifo mv rm sed setsid sleep
    sort tail touch tr uname wc yes
"""
_UNUSED = ["include", "share", "conda-meta", "lib/*.a", "lib/*icu*", "lib/*san.so*", "lib/t[ck]*", "lib/libt[ck]*"]
_UNUSED += [f"lib/python3*/{name}" for name in ("test", "idlelib", "ensurepip", "config-*")]


class NoImage(Exception):
    pass


def image(python=None):
    """Names an image with this Python and pytest, or with no Python. Skips the test where none can be had."""
    import pytest

    from rolltap.sandbox.backends.docker_cli import find_engine

    engine = find_engine("auto")
    if isinstance(engine, str):
        pytest.skip(f"needs Docker or Podman: {engine}")
    try:
        return _built(engine.program, python)
    except NoImage as error:
        pytest.skip(str(error))


@functools.cache
def _built(engine, python):
    name = f"localhost/rolltap-test:{python or 'shell'}"
    with open(Path(tempfile.gettempdir(), f"rolltap-test-image-{os.getuid()}-{python}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if subprocess.run([engine, "image", "inspect", name], capture_output=True).returncode == 0:
            return name
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            _add_tools(root, for_hosts_python=python is not None)
            if python:
                _add_python(root, python)
            changes = ["--change=WORKDIR /app", f"--change=ENV PATH=/usr/local/bin:{PREFIX}/bin:/usr/bin"]
            with subprocess.Popen(["tar", "--owner=0", "--group=0", "-cC", root, "."], stdout=subprocess.PIPE) as tar:
                subprocess.run(
                    [engine, "import", *changes, "-", name], stdin=tar.stdout, capture_output=True, check=True
                )
    return name


def _add_tools(root, for_hosts_python):
    for folder in ("usr/bin", "usr/lib", "usr/lib64", "usr/local/bin", "etc", "root", "tmp", "app"):
        (root / folder).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    root.chmod(0o755)
    (root / "tmp").chmod(0o1777)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/bash\n")
    (root / "app/given").write_text("from the image\n")
    programs = [shutil.copy(shutil.which(name, path=os.defpath), root / "usr/bin") for name in _PROGRAMS.split()]
    if for_hosts_python:  # an outside agent runs on this machine's Python, and the image's libraries
        programs += Path(sysconfig.get_config_var("DESTSHARED")).glob("*.so")
        programs.append(sys.executable)
    needed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    libraries = set(map(Path, re.findall(r"(?m)\s(/(?:usr/)?lib\S+) \(0x", needed)))
    if for_hosts_python:
        libc = next(path for path in libraries if path.name.startswith("libc.so"))
        for name in ("m", "dl", "pthread", "rt", "util", "gcc_s", "stdc++"):
            libraries.update(libc.parent.glob(f"lib{name}.so.?"))
    for library in libraries:
        target = root / library.relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, target)
    if os.path.isdir("/usr/lib/locale/C.utf8"):
        shutil.copytree("/usr/lib/locale/C.utf8", root / "usr/lib/locale/C.utf8")


def _add_python(root, version):
    if not shutil.which("micromamba"):
        raise NoImage(f"needs micromamba, to make an image with Python {version}")
    prefix = root / PREFIX.lstrip("/")
    options = ["-qy", "--no-pyc", "-p", prefix, "--relocate-prefix", PREFIX, "-c", "conda-forge"]
    if subprocess.run(["micromamba", "create", *options, f"python={version}", "pytest"]).returncode:
        raise NoImage(f"needs Python {version} from conda-forge, which micromamba could not install")
    for pattern in _UNUSED:
        subprocess.run(["rm", "-rf", *prefix.glob(pattern)], check=True)


if __name__ == "__main__":
    for version in (None, *sys.argv[1:]):
        print(_built(shutil.which("podman") or "docker", version))
