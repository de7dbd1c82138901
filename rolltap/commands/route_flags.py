"""The flags for routes, an upstream and secrets, which `rolltap serve` and `rolltap run` share."""

import os
from collections.abc import Sequence
from typing import Annotated, Any
from urllib.parse import urlsplit

from typer import Option

from rolltap.core.errors import RolltapError
from rolltap.core.terminal import warn

OPENAI_URL = "https://api.openai.com/v1"
OPENAI_KEY = "OPENAI_API_KEY"

RouteFlags = Annotated[
    list[str] | None,
    Option(
        "--route",
        metavar="NAME[,KEY=VALUE...]",
        help="Send calls for model NAME to the untrained weights, or with url=URL elsewhere. They are never trained "
        "on. Keys: url, model, api_key_env, temperature, top_p, max_tokens, seed. Repeat it.",
    ),
]
UpstreamFlag = Annotated[
    str | None,
    Option("--upstream", metavar="URL", help="Pass embeddings and other OpenAI routes to this base URL, or: none."),
]
UpstreamKeyFlag = Annotated[
    str | None, Option("--upstream-key-env", metavar="NAME", help="The variable that holds the upstream's key.")
]
SecretFlags = Annotated[
    list[str] | None,
    Option("--secret", metavar="NAME", help="A variable whose value is masked in prompts and traces. Repeat it."),
]


def parse_routes(flags: Sequence[str]) -> dict[str, dict[str, str]]:
    """Turn each `NAME,KEY=VALUE,...` into the table that a config has as `[routes.NAME]`."""
    routes: dict[str, dict[str, str]] = {}
    for flag in flags:
        name, *settings = (part.strip() for part in flag.split(","))
        if "=" in name or not all("=" in setting for setting in settings):
            raise RolltapError("--route: expected NAME or NAME,KEY=VALUE,... such as user,url=http://localhost:9000/v1")
        if name in routes:
            raise RolltapError(f"--route: {name} is given twice")
        routes[name] = dict(setting.split("=", 1) for setting in settings)
    return routes


def parse_upstream(url: str | None, key_variable: str | None) -> dict[str, Any] | None:
    """Turn the two flags into the `[upstream]` table. OPENAI_API_KEY goes, unasked, only to the host that it is for."""
    if url is None or url == "none":
        if key_variable:
            raise RolltapError("--upstream-key-env needs --upstream URL")
        return None
    if not key_variable and _has_own_key() and _origin(url) == _origin(_own_base_url() or OPENAI_URL):
        key_variable = OPENAI_KEY
    return {"url": url, "api_key_env": key_variable}


def inherited_upstream() -> dict[str, Any] | None:
    """Find the API that an OpenAI client would have called from this environment, if it names one."""
    from rolltap.core.settings import validated
    from rolltap.gateway.settings import UpstreamSettings

    url, has_key = _own_base_url(), _has_own_key()
    if not has_key and (not url or os.environ.get(OPENAI_KEY)):  # a key of ours means that the URL is a gateway's
        return None
    # With the slash, an address that has no path is used as the client would have used it.
    upstream = {"url": (url or OPENAI_URL).rstrip("/") + "/", "api_key_env": OPENAI_KEY if has_key else None}
    try:
        validated(UpstreamSettings, upstream, "")
    except RolltapError as error:
        warn(f"OPENAI_BASE_URL cannot be the upstream for embeddings ({error}). Give --upstream URL, or none.")
        return None
    return upstream


def _own_base_url() -> str | None:
    return os.environ.get("OPENAI_BASE_URL") or os.environ.get("OPENAI_API_BASE")


def _has_own_key() -> bool:
    """Whether OPENAI_API_KEY holds a key, and not one of rolltap's."""
    from rolltap.gateway.http.auth import is_episode_key

    key = os.environ.get(OPENAI_KEY, "").strip()
    return bool(key) and not is_episode_key(key) and key != os.environ.get("ROLLTAP_ADMIN_KEY", "").strip()


def _origin(url: str) -> tuple[str, str] | None:
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    return parts.scheme, parts.netloc.lower()
