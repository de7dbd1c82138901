"""Inside the sandbox: offline stand-ins for the installers that Harbor's scripts call. They install nothing.

Usage: offline_installers.py PROGRAM ARGUMENT...   It runs on an image's Python: the standard library of 3.5.
"""

import os
import re
import runpy
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

HOME = "/rolltap"
PROGRAMS = ("apt", "apt-get", "curl", "pip", "pip3", "pytest", "python", "python3", "uv", "uvx", "wget")
_STOOD_IN = {"curl", "wget", "uv", "pip", "python3-pip", "python3-venv", "python3-pytest", "pytest", "pytest-json-ctrf"}
_PROGRAM_OF = {"build-essential": "g++", "ca-certificates": "sh", "python-is-python3": "python3"}
_TAKES_A_VALUE = re.compile(
    r"-[opitc]|--(python|index|(extra-)?index-url|default-index|index-strategy|timeout|retries|constraint|target)"
)
_UV_INSTALLER = re.compile(r"https://astral\.sh/uv/([\d.]+/)?install\.sh")
_LOOPBACK = re.compile(r"\w+://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])([:/]|$)")


def tell(kind: str, text: str = "") -> None:
    """Add a line to the journal: the launcher's standard error, from which nothing can be taken back."""
    with suppress(OSError, KeyError), open(os.environ["ROLLTAP_JOURNAL"], "a", errors="replace") as journal:
        journal.write("\n" + kind + " " + " ".join(text.split())[:200] + "\n")


def _real(program: str) -> "str | None":
    folders = [folder for folder in os.environ.get("PATH", "").split(":") if folder != HOME + "/bin"]
    return shutil.which(program, path=":".join(folders))


def _split(words: "list[str]", runs: bool) -> "tuple[list[str], list[str]]":
    """Split an installer's arguments into the packages that it is asked for and, if it `runs` one, the command."""
    packages = []
    rest = list(words)
    while rest:
        word = rest.pop(0)
        option, _, value = word.partition("=")
        if option in ("--with", "-w", "--from"):
            packages += re.split(r",(?=\w)", value or _pop_value(rest))
        elif option in ("-r", "--requirement", "--with-requirements"):
            file = Path(value or _pop_value(rest))
            with suppress(OSError):  # where missing requirements are first sought, the file is not there yet
                lines = file.read_text(encoding="utf-8-sig", errors="replace").split("\n")
                packages += [line.strip() for line in lines if line[:1].isalnum()]
        elif _TAKES_A_VALUE.fullmatch(word):
            _pop_value(rest)
        elif not word.startswith("-"):
            if runs:
                return packages, [word, *rest]
            packages.append(word)
    return packages, []


def _pop_value(words: "list[str]") -> str:
    return words.pop(0) if words else ""


def _has_distribution(name: str) -> bool:
    """Look for its metadata's folder, as `importlib.metadata` does from Python 3.8."""
    spelled = "[-_.]+".join(map(re.escape, re.split(r"[-_.]+", name)))
    pattern = re.compile(spelled + r"(-\d.*)?\.(dist-info|egg-info|egg|egg-link)", re.IGNORECASE)
    folders = filter(os.path.isdir, sys.path)
    return any(pattern.fullmatch(entry) for folder in folders for entry in os.listdir(folder))


def _name(requirement: str) -> str:
    return re.split(r"[=<>~!\[@; ]", requirement)[0]


def missing_requirements(program: str, words: "list[str]") -> "Iterator[str]":
    """Yield what this call would fetch that is not here already. Versions are not compared."""
    if program.startswith("python") and words[:2] == ["-m", "pip"]:
        program, words = "pip", words[2:]
    if program in ("apt", "apt-get") and "install" in words:
        system_packages, _ = _split(words[words.index("install") + 1 :], runs=False)
        for name in map(_name, system_packages):
            if not (name in _STOOD_IN or _real(_PROGRAM_OF.get(name, name)) or Path("/usr/share/doc", name).exists()):
                yield "the system package " + name
    elif program in ("curl", "wget"):
        for url in (word for word in words if re.match(r"(https?|ftp)://", word)):
            if not (_UV_INSTALLER.fullmatch(url) or _LOOPBACK.match(url)):
                yield "the network, for " + url
    for name in map(_name, _python_packages(program, words)):
        if name.lower() not in _STOOD_IN and not _has_distribution(name):
            yield "the Python package " + name


def _python_packages(program: str, words: "list[str]") -> "list[str]":
    if program == "uvx" or (program == "uv" and words[:1] == ["run"]):
        packages, command = _split(words if program == "uvx" else words[1:], runs=True)
        if program == "uvx" and command and not command[0].startswith("python") and "--from" not in " ".join(words):
            packages.append(command[0])
        return packages
    if program in ("pip", "pip3", "uv"):
        verbs = [index for index, word in enumerate(words) if word in ("install", "add")]
        if verbs and words[0] != "python":  # `uv python install` asks for no package
            return _split(words[verbs[0] + 1 :], runs=False)[0]
    return []


def _after_stdlib(folders: "list[str]") -> None:
    """Put folders on the import path after the standard library, so that a workspace's json.py hides nothing."""
    at = next((i for i, folder in enumerate(sys.path) if folder.endswith("-packages")), len(sys.path))
    sys.path[at:at] = [os.path.abspath(folder) for folder in folders]


def _pytest(words: "list[str]", folders: "list[str]") -> int:
    from guarded_pytest import guarded  # type: ignore[import-not-found,unused-ignore]

    return int(guarded(words, lambda: _after_stdlib(folders), tell))


def _python(words: "list[str]", folders: "list[str]") -> int:
    if words[:2] == ["-m", "pytest"]:
        tell("stand-in", "pytest")
        return _pytest(words[2:], [".", *folders])
    if words[:1] != ["-"] and not (words[1:] and words[0] in ("-c", "-m")):
        os.execv(sys.executable, [sys.executable, *words])
    _after_stdlib([".", *folders])
    sys.argv = words if words[0] == "-" else [words[0], *words[2:]]
    if words[0] == "-m":
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        code = compile(sys.stdin.read() if words[0] == "-" else words[1], "<string>", "exec")
        sys.modules["__main__"] = module = type(sys)("__main__")
        exec(code, vars(module))
    return 0


def _download(program: str, words: "list[str]") -> int:
    if any(map(_UV_INSTALLER.fullmatch, words)):
        print('mkdir -p "$HOME/.local/bin" && : > "$HOME/.local/bin/env"')
        return 0
    real = _real(program)
    if real:
        os.execv(real, [real, *words])
    tell("need", "the program " + program)
    return 127


def _main(program: str, words: "list[str]") -> int:
    folders = [folder for folder in os.environ.get("PYTHONPATH", "").split(":") if folder]
    if program.startswith("python") and words[:2] != ["-m", "pip"]:
        return _python(words, folders)
    tell("stand-in", "pip" if program.startswith("python") else program)
    needs = list(missing_requirements(program, words))
    if needs:
        for need in needs:
            tell("need", need)
        sys.exit(program + ": the sandbox has no network, and lacks " + ", ".join(needs))
    if program == "pytest":
        return _pytest(words, folders)
    if program in ("curl", "wget"):
        return _download(program, words)
    if program == "uv" and words[:1] == ["venv"]:
        named, _ = _split(words[1:], runs=False)
        scripts = Path(named[0] if named else ".venv", "bin")
        scripts.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            (scripts / "activate").unlink()  # the agent may have left one, for the script to source
        (scripts / "activate").write_text("deactivate() { :; }\n")
    elif program == "uvx" or (program == "uv" and words[:1] == ["run"]):
        command = _split(words if program == "uvx" else words[1:], runs=True)[1] or ["false"]
        command = ["python3", *command] if command[0].endswith(".py") else [_name(command[0]), *command[1:]]
        os.execvp("env", ["env", *command])
    return 0


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    sys.path += [HOME, HOME + "/lib"]
    sys.exit(_main(sys.argv[1], sys.argv[2:]))
