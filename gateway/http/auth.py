"""Who is calling, and for which episode."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence
from typing import TypeVar
from urllib.parse import urlsplit

from aiohttp import web

from rolltap.gateway.json_body import read_json, typed
from rolltap.gateway.types import GRADING, PURPOSE_HEADER, RequestError
from rolltap.traces.types import EPISODE_HEADER, Purpose

T = TypeVar("T")

_PREFIX = "rolltap-"
_EPISODE_KEY = re.compile(rf"{_PREFIX}.+\.[0-9a-f]{{32}}")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_local_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def is_episode_key(key: str) -> bool:
    """Whether it has the form of an episode's key, of this gateway or another."""
    return bool(_EPISODE_KEY.fullmatch(key))


class Access:
    """The admin key opens every route. The score key also opens, ends and scores episodes. The agent key only calls.

    With no key at all, every route is open. With only a score key, the model routes are. An episode's key is its id,
    signed with one of the first two, so no key is stored and all survive a restart.
    """

    def __init__(self, admin_key: str | None, score_key: str | None = None, agent_key: str | None = None) -> None:
        self._admin_key = admin_key
        self._score_key = score_key
        self._agent_key = agent_key
        self.calls_need_a_key = bool(admin_key or agent_key)

    def key_for(self, episode_id: str) -> str:
        secret = self._admin_key or self._score_key or ""
        signature = hmac.new(_bytes(secret), _bytes(episode_id), hashlib.sha256).hexdigest()[:32]
        return f"{_PREFIX}{episode_id}.{signature}"

    def require_admin(self, request: web.Request) -> None:
        self._require(request, [self._admin_key], "the admin key, which is set in ROLLTAP_ADMIN_KEY")

    def require_scorer(self, request: web.Request) -> None:
        self._require(request, [self._admin_key, self._score_key], "the score key")

    def _require(self, request: web.Request, allowed: Sequence[str | None], name: str) -> None:
        key = _key(request)
        if self._episode_of(key):
            raise RequestError("forbidden", "an episode's key opens only its model routes")
        every_key = self._admin_key, self._score_key, self._agent_key
        if not any(every_key) or _is_among(key, allowed):
            return
        if _is_among(key, every_key):
            raise RequestError("forbidden", f"this route needs {name}")
        needed = name if self._score_key else "a key"
        raise RequestError("unauthorized", f"this gateway needs {needed}: send `Authorization: Bearer KEY`")

    def require_local_client(self, request: web.Request) -> None:
        """Refuse a web page on another host, including one that has pointed its own name at loopback.

        Such a page sends no Origin when it reads, so only the Host header gives it away. It cannot know a key.
        """
        if "Origin" in request.headers and not is_local_url(request.headers["Origin"]):
            raise RequestError("forbidden", "a web page on another host may not call rolltap")
        if not self.calls_need_a_key and not is_local_url(f"//{request.host}"):
            advice = "Call it as 127.0.0.1 or localhost, or set ROLLTAP_ADMIN_KEY."
            raise RequestError(
                "forbidden", f"with no key, rolltap answers to no other host name than loopback's. {advice}"
            )

    def require_no_browser(self, request: web.Request) -> None:
        """Refuse any web page's request to spend one of the user's API keys, unless the gateway has its own key."""
        from_page = "Origin" in request.headers or "Sec-Fetch-Site" in request.headers
        if from_page and not self.calls_need_a_key:
            reason = "a web page may reach other APIs only through a gateway that has a key"
            raise RequestError("forbidden", f"{reason}. Set ROLLTAP_ADMIN_KEY.")

    async def admin_body(self, request: web.Request, kind: type[T]) -> T:
        """Check the admin key, and only then read the body."""
        self.require_admin(request)
        return typed(read_json(await request.read() or b"{}"), kind)

    async def scorer_body(self, request: web.Request, kind: type[T]) -> T:
        self.require_scorer(request)
        return typed(read_json(await request.read() or b"{}"), kind)

    def episode(self, request: web.Request) -> str | None:
        """Return the episode that a model call belongs to, if it names one."""
        headers = request.headers
        named = request.match_info.get("episode") or headers.get(EPISODE_HEADER)
        own = self.own_episode(request)
        if not own:
            if self.calls_need_a_key:
                self._require(request, [self._admin_key, self._score_key, self._agent_key], "a key")
            return named or headers.get("X-Session-Id") or None
        if named not in (None, own):  # a session header is not checked: some agents send one of their own accord
            raise RequestError("forbidden", "this key belongs to another episode")
        return own

    def own_episode(self, request: web.Request) -> str | None:
        """Return the episode whose key the request carries, if any."""
        return self._episode_of(_key(request))

    def is_confined(self, request: web.Request) -> bool:
        """Whether the caller is held to one episode. With no admin key, anyone could leave an episode's key out."""
        return self.calls_need_a_key and bool(self.own_episode(request))

    def grading(self, request: web.Request) -> Purpose:
        """Read a grading call's purpose. It takes the admin key, or an agent could hide work from its graders."""
        self.require_admin(request)
        for purpose in GRADING:
            if purpose == request.headers[PURPOSE_HEADER]:
                return purpose
        raise RequestError("invalid", f"{PURPOSE_HEADER} must be one of {', '.join(GRADING)}")

    def _episode_of(self, key: str) -> str | None:
        episode_id = key.removeprefix(_PREFIX).rpartition(".")[0]
        return episode_id if episode_id and hmac.compare_digest(_bytes(key), _bytes(self.key_for(episode_id))) else None


def _key(request: web.Request) -> str:
    """Find the API key, wherever any of the dialects puts it."""
    headers = request.headers
    scheme, _, key = headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer" and key.strip():
        return key.strip()
    return headers.get("X-Api-Key") or headers.get("X-Goog-Api-Key") or request.query.get("key", "")


def _is_among(key: str, keys: Sequence[str | None]) -> bool:
    return any(hmac.compare_digest(_bytes(key), _bytes(own)) for own in keys if own)


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")
