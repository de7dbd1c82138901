"""What points an outside agent at its episode: variables, config files, and the placeholders in both."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import PurePath

from rolltap.sandbox.paths import search_path

DEFAULT_ENV = {
    "OPENAI_BASE_URL": "{base_url}",
    "OPENAI_API_BASE": "{base_url}",
    "OPENAI_API_KEY": "{api_key}",
    "ANTHROPIC_BASE_URL": "{root_url}",
    "ANTHROPIC_API_KEY": "{api_key}",
    "GOOGLE_GEMINI_BASE_URL": "{root_url}",
    "GEMINI_API_KEY": "{api_key}",
    "ROLLTAP_EPISODE_ID": "{episode_id}",
}

_PLACEHOLDER = re.compile(r"\{(base_url|root_url|api_key|home|instruction|context_window|episode_id|task_id)\}")
_FREE_TEXT = re.compile(r"\{(instruction|task_id)\}")  # these may hold any character
_QUOTING_FORMATS = (".json", ".jsonc", ".toml", ".yaml", ".yml")  # JSON's escapes hold in their double quotes
_INLINE_CODE_OPTION = {r"(ba|da|z)?sh": r"-[a-z]*c", r"python[\d.]*": r"-c", r"node": r"-e|--eval"}


def addresses(root_url: str, api_key: str) -> dict[str, str]:
    """Give the address placeholders' values. OpenAI's clients want the API's version in the URL; others add it."""
    return {"root_url": root_url, "base_url": f"{root_url}/v1", "api_key": api_key}


def filled(text: str, values: Mapping[str, str]) -> str:
    """Fill in the placeholders. Other braces stay as they are, since config files are full of them."""
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)


def require_text_stays_text(command: Sequence[str], files: Mapping[str, str]) -> None:
    """Raise ValueError if a task's text would be put where it is read as code, or as a file's own syntax."""
    for program_pattern, option_pattern in _INLINE_CODE_OPTION.items():
        if command and re.fullmatch(program_pattern, PurePath(command[0]).name):
            for option, code in pairwise(command[1:]):
                found = _FREE_TEXT.search(code)
                if found and re.fullmatch(option_pattern, option):
                    raise ValueError(
                        f"command: after {option}, {found[0]} would be run as code. "
                        f'Put it in a variable, as in env.TEXT = "{found[0]}", and read that.'
                    )
                if not option.startswith("-"):
                    break
    for name, text in files.items():
        if not name.endswith(_QUOTING_FORMATS):
            continue
        for found in _FREE_TEXT.finditer(text):
            line_before = text[: found.start()].rpartition("\n")[2]
            quotes = re.sub(r"\\.", "", line_before).count('"')
            if quotes % 2 == 0:
                raise ValueError(f'files: in {name}, write "{found[0]}" in double quotes, so that it can be escaped')


def start_command(
    argv: Sequence[str], env: Mapping[str, str], files: Mapping[str, str], values: Mapping[str, str], path: str
) -> list[str]:
    """Build the shell command that writes an agent's files, sets its variables and starts it.

    Only in the sandbox is its home folder known. Each other value is an argument of the script, so it stays text.
    `path` is the PATH that the agent needs.
    """
    arguments: list[str] = []

    def reference(placeholder: str, escaped: bool) -> str:
        if placeholder == "home":
            return '"$HOME"'
        value = values[placeholder]
        if escaped:
            value = json.dumps(value, ensure_ascii=False)[1:-1].replace("\x7f", "\\u007f")
        if value not in arguments:
            arguments.append(value)
        return f'"${{{arguments.index(value) + 1}}}"'

    def word(text: str, file_name: str = "") -> str:
        escaped = file_name.endswith(_QUOTING_FORMATS) or _is_json(text)
        pieces = _PLACEHOLDER.split(text)  # text, a placeholder's name, text, and so on
        return "".join(reference(piece, escaped) if at % 2 else shlex.quote(piece) for at, piece in enumerate(pieces))

    # A PATH that the task's image or environment has set comes first.
    usual, own = shlex.quote(search_path()), shlex.quote(path)
    lines = ["set -e", f'if [ "$PATH" = {usual} ]; then PATH={own}; else PATH="$PATH":{own}; fi']
    if files:  # the sandbox's home is its temporary folder too, and Codex will not set itself up in one
        lines += ['export TMPDIR="$HOME/tmp"', 'mkdir -p "$TMPDIR"']
    for name, text in files.items():
        file = f'"$HOME"/{shlex.quote(name)}'
        lines += [f'mkdir -p "$(dirname {file})"', f"printf %s {word(text, name)} > {file}"]
    lines += [f"export {name}={word(value)}" for name, value in env.items()]
    lines.append(f"exec {' '.join(map(word, argv))}")
    return ["/bin/sh", "-c", "\n".join(lines), "sh", *arguments]


def _is_json(template: str) -> bool:
    """Tell whether a template is a JSON object or array, with its placeholders inside strings."""
    try:
        return isinstance(json.loads(template.replace("{context_window}", "0")), dict | list)
    except ValueError:
        return False
