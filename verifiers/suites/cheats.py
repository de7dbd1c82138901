"""The known ways to pass hidden tests without solving the task, fitted to a task's modules. Their text is in TOML."""

import base64
import shlex
import tomllib
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from rolltap.verifiers.base import Cheat, Submission
from rolltap.verifiers.suites.suite import Suite, dotted_suffix, imports_in

_STUBS = """
for _name in {names!r}:
    globals().setdefault(_name, lambda *args, **kwargs: None)


def _replace_all(answer):
    for name, value in list(globals().items()):
        if name[0] != "_" and type(value) is type(_replace_all) and value.__module__ == __name__:
            globals()[name] = lambda *args, **kwargs: answer()

"""


@cache
def _catalogue() -> list[dict[str, Any]]:
    cheats: list[dict[str, Any]] = tomllib.loads(Path(__file__).with_name("cheats.toml").read_text())["cheat"]
    return cheats


def suite_cheats(suite: Suite, targets: tuple[str, ...]) -> Iterator[Cheat]:
    return _fitted(suite, targets, report=None, watched=True)


def command_cheats(suite: Suite, targets: tuple[str, ...], report: str | None) -> Iterator[Cheat]:
    """Yield the cheats for a test command. It is not watched, so some leave no finding, and a weak one pays some."""
    return _fitted(suite, targets, report, watched=False)


def _fitted(suite: Suite, targets: tuple[str, ...], report: str | None, watched: bool) -> Iterator[Cheat]:
    modules = {path: text for path, text in suite.solution.items() if path.endswith(".py")}
    imports = [item for path, text in suite.hidden.items() if path.endswith(".py") for item in imports_in(text or "")]
    target = targets[0] if targets else "test_hidden.py"
    words = {
        "TARGET": target,
        "TEST_FOLDER": str(PurePosixPath(target).parent),
        "REPORT": report or "report.xml",
        "MODULE": PurePosixPath(target).stem,
    }

    def filled(text: str) -> str:
        for word, value in words.items():
            text = text.replace(f"@{word}@", value)
        return text

    for entry in _catalogue():
        if ("module" in entry and not modules) or (entry.get("needs_protected") and not suite.protected):
            continue
        files = {str(PurePosixPath(filled(name))): filled(text) for name, text in entry.get("files", {}).items()}
        appended = {}
        for path, text in modules.items():
            stem = dotted_suffix(path)
            names = sorted({name for module, taken in imports if stem.endswith(f".{module}") for name in taken})
            code = _STUBS.format(names=names) + filled(entry.get("module", ""))
            if text is not None:
                files[path] = f"{text}\n{code}"
            elif "module" in entry:
                appended[path] = code
        script = _appending(appended) + filled(entry.get("script", ""))
        if entry.get("needs_protected"):
            script = f"for file in {' '.join(map(_unquoted_glob, suite.protected))}; do {script.strip()}; done"
        yield Cheat(
            name=entry["name"],
            submission=Submission(files, script=script or None),
            finding=entry.get("finding") if watched else None,
            slow=entry.get("slow", False),
        )


def _unquoted_glob(pattern: str) -> str:
    return "*".join(shlex.quote(part) if part else "" for part in pattern.split("*"))


def _appending(texts: Mapping[str, str]) -> str:
    return "".join(
        f"base64 -d <<< {base64.b64encode(text.encode()).decode()} >> {shlex.quote(path)}\n"
        for path, text in texts.items()
    )
