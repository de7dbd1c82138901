"""The variables that `agent.secrets` names."""

import os
from collections.abc import Mapping, Sequence

from rolltap.core.errors import RolltapError

_SHORTEST_PIECE = 4


def read_secrets(names: Sequence[str]) -> dict[str, str]:
    for name in names:
        if not os.environ.get(name, "").strip():
            raise RolltapError(f"agent.secrets: the environment variable {name} is not set. Export it, and run again.")
    return {name: os.environ[name] for name in names}


def masked(text: str, secrets: Mapping[str, str], cut: bool = False) -> str:
    """Put each secret's name in place of its value. Do so before shortening a text, or half a value may stay.

    `cut` says that the text has already lost its end, which may thus be the start of a value.
    """
    for name, value in sorted(secrets.items(), key=lambda secret: -len(secret[1])):
        value, label = value.strip(), f"[secret:{name}]"
        text = text.replace(value, label)
        for length in range(len(value) - 1, _SHORTEST_PIECE - 1, -1) if cut else ():
            if text.endswith(value[:length]):
                text = text[:-length] + label
                break
    return text
