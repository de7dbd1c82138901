"""Keep the keys and passwords that a config holds out of a run's files.

A stored config has `[secret:VARIABLE]` in place of each. To run it as it is, export those variables.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.gateway.masking import MIN_LENGTH
from rolltap.orchestrator.config import Config
from rolltap.traces.exports.masking import MASK, Masker

Key = tuple[str, ...]
"""The path to a setting, such as ("agent", "env", "SHOP_KEY")."""

_PASSED_TO_PROGRAMS = {"env", "command", "files", "arguments"}
_LABEL = re.compile(r"\[secret:(ROLLTAP_\w+)\]")
_SECRET_WORD = re.compile(
    r"\w*(key|token|secret|password|passwd|webhook)|(db|pg|sql)?pass|passphrase|pwd|pw|pat|auth|cookie|credentials?"
)
_ABOUT_A_SECRET = {"file", "path", "dir", "env", "variable", "url", "name", "type", "mode", "host", "user", "limit"}
_NO_SECRET = re.compile(
    r"|[01]|(?i:true|false|yes|no|on|off|none)"
    r"|.*\{(secret|api_key|\w*url|\w+_id|home|instruction|context_window)\}.*"  # a placeholder
    r"|\$[A-Z_][A-Z0-9_]*|\$\{\w+\}",  # a variable
    re.DOTALL,
)
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:(?!\d+/)(\S+)@")
_URL_USER = re.compile(r"://([^\s/:@]+)@")
_LOGIN_PASSWORDS = (
    re.compile(r"(?<!\S)(?:-u|--user)[ =]['\"]?[^\s:]+:([^\s'\"]*[A-Za-z][^\s'\"]*)"),  # curl
    re.compile(r"\bmysql\w* (?:.* )?-p(\S+)"),
    re.compile(r"\blogin\s+\S+\s+password\s+(\S+)"),  # .netrc
)
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)["']? *[=:] *["']?(?=([^\s"'&,;]+))""")
_RANDOM_PART = re.compile(r"[A-Za-z0-9]{20,}")
_ONE_TOKEN = re.compile(r"[^\s/.~{\[][^\s:]{11,}")  # and so no path, address or JSON
_LONGEST_WORD = 12


def stored_settings(config: Config) -> dict[str, Any]:
    """Return the settings as plain data, with a label in place of each secret."""
    labels = {value: f"[secret:{variable}]" for variable, value in find_secrets(config).items()}
    longest_first = sorted(labels, key=len, reverse=True)

    def hide(key: Key, text: str, name: str) -> str:
        own = _secrets_in(key, text, name)
        hidden = [value for value in longest_first if value in own or _is_distinctive(value)]
        if not hidden:
            return text
        return re.sub("|".join(map(re.escape, hidden)), lambda found: labels[found[0]], text)

    settings: dict[str, Any] = _mapped(hide, config.model_dump(mode="json", exclude_none=True))
    return settings


def find_secrets(config: Config) -> dict[str, str]:
    """Find the secrets in a config. Returns each by the name of the variable that stands for it."""
    found: dict[str, str] = {}

    def note(key: Key, text: str, name: str) -> str:
        for value in _secrets_in(key, text, name):
            variable = re.sub(r"[^A-Z0-9]+", "_", "_".join(("rolltap", *key)).upper())
            while variable in found:
                variable += "_NEXT"
            found[variable] = value
        return text

    _mapped(note, config.model_dump(mode="json", exclude_none=True))
    return found


def without_labels(text: str) -> str:
    """Make the labels in a stored setting alike, so that it can be compared with another."""
    return _LABEL.sub(MASK, text)


def with_secrets(config: Config) -> Config:
    """Fill in the secrets of a stored config from the environment. Any other config is returned as it is."""

    def fill(key: Key, text: str, name: str) -> str:
        for variable in _LABEL.findall(text):
            if not os.environ.get(variable):
                raise RolltapError(
                    f"{'.'.join(key)}: a run does not store secrets, so this config lacks one. "
                    f"Export it as {variable}, or use the config that the run began with."
                )
        return _LABEL.sub(lambda label: os.environ[label[1]], text)

    settings = config.model_dump(mode="json", exclude_none=True)
    filled = _mapped(fill, settings)
    return config if filled == settings else validated(Config, filled, "the stored config")


@contextmanager
def exported_secrets(config: Config) -> Iterator[list[str]]:
    """Put the secrets in the environment, for a gateway that starts meanwhile to mask. Gives the variables' names."""
    secrets = {variable: value for variable, value in find_secrets(config).items() if _is_distinctive(value)}
    earlier = {variable: os.environ[variable] for variable in secrets if variable in os.environ}
    os.environ.update(secrets)
    try:
        yield list(secrets)
    finally:
        for variable in secrets:
            del os.environ[variable]
        os.environ.update(earlier)


def _mapped(change: Callable[[Key, str, str], str], value: Any, key: Key = (), name: str = "") -> Any:
    """Apply `change` to each text in the settings. It gets the key, the text, and its variable's or flag's name."""
    if isinstance(value, str):
        return change(key, value, name)
    if isinstance(value, dict):
        is_env = key[-1:] == ("env",)
        return {own: _mapped(change, item, (*key, own), own if is_env else "") for own, item in value.items()}
    if isinstance(value, list):
        items, flag = [], ""
        for index, item in enumerate(value):
            is_flag = isinstance(item, str) and item.startswith("-")
            items.append(_mapped(change, item, (*key, str(index)), "" if is_flag else flag))
            flag = item if is_flag and "=" not in item else ""
        return items
    return value


def _secrets_in(key: Key, text: str, name: str) -> list[str]:
    """Find the secrets in one text. In prose, such as a prompt, only a URL's password counts."""
    text = _LABEL.sub("{secret}", text)
    found = _URL_PASSWORD.findall(text)
    if not _PASSED_TO_PROGRAMS.isdisjoint(key):
        is_opaque = "env" in key and "model" not in name.lower() and _ONE_TOKEN.fullmatch(text) and _is_mixed(text)
        if (_names_a_secret(name) or is_opaque) and not _NO_SECRET.fullmatch(text):
            return [text]
        found += [value for value in _known_shapes(text) if len(value) >= MIN_LENGTH]
        found += [value for own, value in _ASSIGNMENT.findall(text) if _assigns_a_secret(own, value)]
        found += [value for shape in _LOGIN_PASSWORDS for value in shape.findall(f"{name} {text}")]
        found += filter(_is_mixed, _URL_USER.findall(text))
        if not text.startswith("/"):
            found += filter(_is_mixed, _RANDOM_PART.findall(text))
    found = [value for value in dict.fromkeys(found) if not _NO_SECRET.fullmatch(value)]
    return [value for value in found if not any(value in other and value != other for other in found)]


def _names_a_secret(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return any(map(_SECRET_WORD.fullmatch, words)) and ("webhook" in words or words[-1] not in _ABOUT_A_SECRET)


def _assigns_a_secret(name: str, value: str) -> bool:
    """Tell `DB_PASS=swordfish` and `"shopKey": "a1b2c3d4"` from code such as `key=len`."""
    is_variable = name.isupper() and re.fullmatch(r"[^\s()\[\]]{6,}", value) is not None
    return _names_a_secret(name) and (is_variable or _is_mixed(value))


def _known_shapes(text: str) -> tuple[str, ...]:
    """Return the parts of a text that an export would mask."""
    around = Masker().text(text).split(MASK)
    masked = re.fullmatch("(.+?)".join(map(re.escape, around)), text, re.DOTALL)
    return masked.groups() if masked else ()


def _is_mixed(text: str) -> bool:
    """Tell whether a text has both letters and digits, as a generated key does."""
    return len(text) >= MIN_LENGTH and bool(re.search(r"[A-Za-z]", text) and re.search(r"\d", text))


def _is_distinctive(value: str) -> bool:
    """Tell whether a secret can be replaced wherever it occurs. A password such as "postgres" cannot."""
    value = value.strip()
    if len(value) < MIN_LENGTH or re.fullmatch(r"-?[\d.]+", value):
        return False
    return len(value) > _LONGEST_WORD or not value.isalpha()
