"""Read a Dockerfile into its instructions."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path

from rolltap.core.errors import RolltapError

_WORDS = (
    "ADD ARG CMD COPY ENTRYPOINT ENV EXPOSE FROM HEALTHCHECK LABEL MAINTAINER ONBUILD RUN SHELL STOPSIGNAL USER "
    "VOLUME WORKDIR"
)
_HEREDOC = re.compile(r"""(?:^|\s)\d*<<-?(["']?)([A-Za-z_]\w*)\1(?=\s|$)""")


@dataclass(frozen=True)
class Instruction:
    word: str
    text: str
    place: str


def text_of(path: Path) -> str:
    """Read a UTF-8 or UTF-16 file, without its byte order mark or carriage returns."""
    try:
        data = path.read_bytes()
        encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        return data.decode(encoding).replace("\r\n", "\n")
    except OSError as error:
        raise RolltapError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RolltapError(f"{path}:{line}: it is not UTF-8. Save it as that.") from error


def read_dockerfile(path: Path) -> list[Instruction]:
    found = []
    lines = enumerate(text_of(path).split("\n"), 1)
    # `code` draws on `lines`, so a here-document can take its lines from there, comments and all.
    code = ((number, line) for number, line in lines if line.strip() and not line.lstrip().startswith("#"))
    for number, line in code:
        while line.rstrip().endswith("\\"):
            line = line.rstrip()[:-1] + next(code, (0, ""))[1]
        word, text = [*line.split(None, 1), "", ""][:2]
        word = word.upper()
        if word not in _WORDS.split() or not text:
            raise RolltapError(f"{path}:{number}: {line.strip()[:60]!r} is not a Dockerfile instruction")
        heredocs = _HEREDOC.findall(text) if word in ("RUN", "COPY", "ADD") else []
        for _, end in heredocs:
            for _, more in lines:
                text += f"\n{more}"
                if more.strip() == end:
                    break
            else:
                raise RolltapError(f"{path}:{number}: no line {end} ends this here-document")
        found.append(Instruction(word, text.strip(), place=f"{path}:{number}"))
    if not any(instruction.word == "FROM" for instruction in found):
        raise RolltapError(f"{path}:1: it has no FROM")
    return found


def bases(instructions: list[Instruction]) -> list[str]:
    """List the images that a Dockerfile builds on, apart from its own stages."""
    stages = {"scratch"}
    images = []
    values: dict[str, str] = {}
    for instruction in instructions:
        words = [word for word in instruction.text.split() if not word.startswith("--")] or [""]
        if instruction.word == "ARG":
            name, _, value = words[0].partition("=")
            values.setdefault(name, value.strip("\"'"))
        elif instruction.word == "FROM":
            if words[0] not in stages:
                images.append(expanded(words[0], values))
            stages.update(words[2:])  # FROM image AS stage
    return images


def expanded(text: str, values: dict[str, str]) -> str:
    """Fill in $NAME, ${NAME} and ${NAME:-default}."""
    return re.sub(r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})", lambda m: values.get(m[1] or m[2]) or m[3] or "", text)
