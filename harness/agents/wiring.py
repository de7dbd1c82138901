"""What points an outside agent at its episode: variables, config files, and the placeholders in both."""

import re
import shlex
from collections.abc import Mapping, Sequence

DEFAULT_ENV = {
    "OPENAI_BASE_URL": "{base_url}",
    "OPENAI_API_BASE": "{base_url}",
    "OPENAI_API_KEY": "{api_key}",
    "ANTHROPIC_BASE_URL": "{root_url}",
    "ANTHROPIC_API_KEY": "{api_key}",
    "GOOGLE_GEMINI_BASE_URL": "{root_url}",
    "GEMINI_API_KEY": "{api_key}",
}

_PLACEHOLDER = re.compile(r"\{(base_url|root_url|api_key|home|instruction|context_window)\}")
_IN_SHELL = {"home": '"$HOME"', "instruction": '"$1"', "context_window": '"$2"'}


def addresses(root_url: str, api_key: str) -> dict[str, str]:
    """OpenAI's clients want the API's version in the URL. Anthropic's and Google's add it themselves."""
    return {"root_url": root_url, "base_url": f"{root_url}/v1", "api_key": api_key}


def filled(text: str, values: Mapping[str, str]) -> str:
    """Other braces stay as they are, since config files are full of them."""
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)


def start_script(
    argv: Sequence[str], env: Mapping[str, str], files: Mapping[str, str], values: Mapping[str, str]
) -> str:
    """For `sh -c`, given the instruction and the context window. Only in the sandbox is its home folder known."""

    def word(text: str) -> str:
        pieces = _PLACEHOLDER.split(filled(text, values))
        return "".join(_IN_SHELL[piece] if at % 2 else shlex.quote(piece) for at, piece in enumerate(pieces))

    lines = ["set -e"]
    if files:  # the sandbox's home is its temporary folder too, and Codex will not set itself up in one
        lines += ['export TMPDIR="$HOME/tmp"', 'mkdir "$TMPDIR"']
    for name, text in files.items():
        path = f'"$HOME"/{shlex.quote(name)}'
        lines += [f'mkdir -p "$(dirname {path})"', f"printf %s {word(text)} > {path}"]
    lines += [f"export {name}={word(value)}" for name, value in env.items()]
    return "\n".join([*lines, f"exec {' '.join(map(word, argv))}"])
