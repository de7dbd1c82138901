"""Follow a Dockerfile without a container engine: the host stands in for a plain Debian or Python image."""

import json
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rolltap.core.errors import RolltapError
from rolltap.sandbox.backends.dockerfile import Instruction, bases, expanded
from rolltap.sandbox.paths import search_path
from rolltap.verifiers.harbor.offline_installers import missing_requirements

_PLAIN_BASE = re.compile(
    r"((docker\.io/|public\.ecr\.aws/docker/)?library/|docker\.io/)?(ubuntu|debian|python)([:@]|$)"
)


@dataclass(frozen=True)
class Copy:
    source: Path
    target: str
    mode: int | None = None


@dataclass(frozen=True)
class Run:
    script: str
    folder: str
    env: Mapping[str, str]
    place: str


@dataclass
class Recipe:
    steps: list[Copy | Run] = field(default_factory=list)
    workdir: str = "/"
    folders: list[str] = field(default_factory=list)  # each WORKDIR
    env: dict[str, str] = field(default_factory=dict)
    beyond: list[str] = field(default_factory=list)  # what takes an engine


def recipe_of(instructions: Sequence[Instruction], context: Path) -> Recipe:
    """Turn a Dockerfile's instructions into steps, and note those that only a container engine could follow."""
    recipe = Recipe()
    arguments = {"PATH": search_path()}
    for base in bases(list(instructions)):
        if not _PLAIN_BASE.match(base) or "alpine" in base:
            recipe.beyond.append(f"the image {base}")
    if sum(instruction.word == "FROM" for instruction in instructions) > 1:
        recipe.beyond.append("a build in several stages")
    for instruction in instructions:
        word, text = instruction.word, instruction.text
        values = arguments | recipe.env
        try:
            if word == "WORKDIR":
                recipe.workdir = _absolute(recipe.workdir, expanded(text, values).strip("\"'"))
                recipe.folders.append(recipe.workdir)
            elif word == "ENV":
                recipe.env |= _assignments(word, text, values)
            elif word == "ARG":
                arguments |= _assignments(word, text, values)
            elif word == "RUN":
                recipe.steps.append(Run(_script_of(text), recipe.workdir, values, instruction.place))
            elif word in ("COPY", "ADD"):
                _copy(recipe, instruction, expanded(text, values), context)
        except ValueError as error:
            raise RolltapError(f"{instruction.place}: {word}: {error}") from error
    return recipe


def _script_of(text: str) -> str:
    """Read the script of a RUN: a JSON list of words, a here-document, or a command after any options."""
    words = _listed(text)
    script = shlex.join(words) if words else re.sub(r"^(--\S+\s+)+", "", text)
    if script.startswith("<<"):
        return "\n".join(script.split("\n")[1:-1])
    return script


def _absolute(folder: str, path: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(folder, path)).lstrip("/")


def _listed(text: str) -> list[str] | None:
    with suppress(ValueError):
        words = json.loads(text)
        if isinstance(words, list):
            return [str(word) for word in words]
    return None


def _assignments(word: str, text: str, values: dict[str, str]) -> dict[str, str]:
    name, *rest = text.split(None, 1)
    if word == "ENV" and "=" not in name:
        return {name: expanded("".join(rest), values).strip('"')}
    return {name: expanded(value, values) for name, _, value in (part.partition("=") for part in shlex.split(text))}


def _copy(recipe: Recipe, instruction: Instruction, text: str, context: Path) -> None:
    options, text = re.findall(r"(?s)^((?:--\S+\s+)*)(.*)", text)[0]
    fetches = instruction.word == "ADD" and re.search(r"://|git@|\.(tar|tgz)\b", text)
    has_other_options = re.search(r"--(?!chown|chmod|link)", options)
    if has_other_options or "<<" in text or fetches or (context / ".dockerignore").exists():
        recipe.beyond.append(f"more than a plain copy (line {instruction.place.rpartition(':')[2]} of its Dockerfile)")
        return
    *patterns, target = _listed(text) or shlex.split(text) or [""]
    if not patterns:
        raise ValueError("it takes a source and a destination")
    chmod = re.search(r"--chmod=([0-7]+)\b", options)
    mode = int(chmod[1], 8) if chmod else None
    for pattern in patterns:
        name = _absolute("/", pattern).lstrip("/")
        sources = sorted(context.glob(name)) if name else [context]
        if not sources and "*" not in name:
            raise ValueError(f"there is no {pattern} in {context}")
        for source in sources:
            if not source.resolve().is_relative_to(context.resolve()):
                raise ValueError(f"{pattern} leads outside {context}")
            into = target.endswith(("/", "/.")) or target == "." or _absolute(recipe.workdir, target) in recipe.folders
            place = f"{target}/{source.name}" if into and not source.is_dir() else target
            recipe.steps.append(Copy(source.resolve(), _absolute(recipe.workdir, place), mode))


def missing_packages(script: str) -> Iterator[str]:
    """Yield the packages that a script installs by name, and the host lacks. Running it finds the rest."""
    for line in script.replace("\\\n", " ").split("\n"):
        for command in re.split(r"&&|\|\||[;|]|\s\d?>", line):
            with suppress(ValueError):
                words = [word for word in shlex.split(command, comments=True) if not re.match(r"[A-Z_]+=", word)]
                if words and not any(mark in command for mark in ("$", "`", " -r ", "requirement")):
                    yield from missing_requirements(words[0], words[1:])
