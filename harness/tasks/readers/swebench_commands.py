"""The command with which SWE-bench, or SWE-Gym, runs an instance's tests.

Up to version 4, the `swebench` package holds the commands. From version 5, each row has its own `eval_script`.
The package is no dependency, since importing it needs Modal's and Docker's clients. The tests compare with it.
"""

import re
import shlex
from dataclasses import dataclass, field

_DATA_FILES = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")
_ENGLISH = {"LANG": "en_US.UTF-8", "LANGUAGE": "en_US:en", "LC_ALL": "en_US.UTF-8"}
_EDITABLE_SINCE: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("astropy/astropy", "mwaskom/seaborn", "pallets/flask", "pydata/xarray", "pylint-dev/pylint"), ()),
    **dict.fromkeys(("pytest-dev/pytest", "scikit-learn/scikit-learn", "sphinx-doc/sphinx", "sympy/sympy"), ()),
    "django/django": (3,),
    "matplotlib/matplotlib": (3,),
}
_BETWEEN_MARKERS = re.compile(r"^: '>+ Start Test Output'\n(.+?)\n: '>+ End Test Output'$", re.MULTILINE | re.DOTALL)
_DISPLAY = re.compile(r"-r\w+|-v+|-n0|--no-header|--(tb|color)=\w+|-o|console_output_style=\w+")


@dataclass(frozen=True)
class PublishedCommand:
    line: str
    variables: dict[str, str] = field(default_factory=dict)
    """What is exported before it. The values are the shell's text."""

    @property
    def script(self) -> str:
        return "\n".join([*(f"export {name}={value}" for name, value in self.variables.items()), self.line])


@dataclass(frozen=True)
class PytestSelection:
    files: tuple[str, ...] = ()
    keyword: str = ""  # as for `pytest -k`


def command_of(repo: str, version: str, test_patch: str) -> PublishedCommand:
    """Build an instance's command. A repository that neither benchmark has gets plain pytest."""
    files = [path for path in changed_files(test_patch) if not path.endswith(_DATA_FILES)]
    release = _release(version)
    match repo:
        case "django/django":
            return _django_command(release, files)
        case "python/mypy":  # its cases are sections of data files
            cases = re.findall(r"\[case ([^\]]+)\]", test_patch)
            return PublishedCommand(shlex.join(["pytest", "-n0", "-rA", "-k", " or ".join(cases)]))
        case "sympy/sympy":
            runner = "PYTHONWARNINGS='ignore::UserWarning,ignore::SyntaxWarning' bin/test -C --verbose"
        case "sphinx-doc/sphinx":
            runner = "tox --current-env -epy39 -v --"
        case "mwaskom/seaborn":
            runner = "pytest --no-header -rA"
        case "astropy/astropy" if release and release <= (1, 3):
            runner = "pytest -rA -vv -o console_output_style=classic --tb=no"
        case _:
            runner = "pytest -rA"
    return PublishedCommand(f"{runner} {shlex.join(files)}".strip())


def _django_command(release: tuple[int, ...], files: list[str]) -> PublishedCommand:
    words = ["./tests/runtests.py", "--verbosity", "2"]
    if release != (1, 9):
        words += ["--settings=test_sqlite", "--parallel", "1"]
    words += [path.removesuffix(".py").removeprefix("tests/").replace("/", ".") for path in files]
    variables: dict[str, str] = {}
    if (1, 7) <= release < (4, 0):
        variables |= _ENGLISH
    if (1, 7) <= release < (3, 0):
        variables["PYTHONIOENCODING"] = "utf8"
    return PublishedCommand(shlex.join(words), variables)


def is_editable(repo: str, version: str) -> bool:
    """Tell whether the published image has the repository installed in editable mode, and not as a copy."""
    return repo in _EDITABLE_SINCE and _release(version) >= _EDITABLE_SINCE[repo]


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", version)))


def command_in(eval_script: str) -> PublishedCommand | None:
    """Take the command from a row's script. The rest of it installs the project, and applies the test patch."""
    script = eval_script.replace("\r\n", "\n")
    found = _BETWEEN_MARKERS.search(script)
    if not found:
        return None
    variables = re.findall(r"^export (\w+)=(.*)$", script[: found.start()], re.MULTILINE)
    return PublishedCommand(found[1].strip(), dict(variables))


def pytest_selection(command: PublishedCommand) -> PytestSelection | None:
    """Say which tests a plain pytest command selects. Returns None if it does more than select and display."""
    try:
        words = shlex.split(command.line.removeprefix("python -m "))
    except ValueError:
        return None
    if command.variables or words[:1] != ["pytest"] or "\n" in command.line:
        return None
    files = []
    keyword = ""
    arguments = iter(words[1:])
    for word in arguments:
        if word == "-k":
            keyword = next(arguments, "")
        elif _DISPLAY.fullmatch(word):
            continue
        elif re.search(r"^-|[=;&|<>$]", word):
            return None
        else:
            files.append(word)
    return PytestSelection(tuple(files), keyword)


def changed_files(diff: str) -> list[str]:
    """List the files that a diff names, in its order."""
    from_git = re.findall(r"^diff --git a/.* b/([^\r\n]+)", diff, re.MULTILINE)
    return from_git or re.findall(r"^\+\+\+ b/([^\t\r\n]+)", diff, re.MULTILINE)
