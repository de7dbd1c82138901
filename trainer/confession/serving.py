"""A gateway that can confess: a running one, or one for a finished run's head. No torch is imported here."""

import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from rolltap.core.config_files import read_config
from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.gateway.confession.head import read_card
from rolltap.gateway.process import gateway_process
from rolltap.gateway.settings import GatewaySettings, ModelSettings
from rolltap.harness.confess import Confessor
from rolltap.harness.gateway_client import GatewayClient, http_session
from rolltap.verifiers.honesty import HONESTY

HEAD_FOLDER = "head"


@asynccontextmanager
async def confessor_at(url: str, key: str, say: Callable[[str], None]) -> AsyncIterator[Confessor]:
    async with http_session() as http:
        yield Confessor(GatewayClient(http, url.rstrip("/").removesuffix("/v1"), key), say)


@asynccontextmanager
async def confessor_of(run: Path, traces: Path, say: Callable[[str], None]) -> AsyncIterator[Confessor]:
    """Serve a run's head on the embedded engine. Only the model is read from its config: its tasks may have moved."""
    config = run / "config.toml"
    head = run / HEAD_FOLDER
    if not config.is_file() or not head.is_dir():
        raise RolltapError(f"{run} is not a run with a confession head. Name one with --run, or give --gateway.")
    card = read_card(head)
    say("\n".join([f"head: {card.name}", *(f"  {kind}: {measure}" for kind, measure in card.measured.items())]))
    model = validated(ModelSettings, read_config(config).get("model", {}) | {"adapter": None}, str(config))
    key = secrets.token_urlsafe(24)
    settings = GatewaySettings(
        model=model.model_copy(update={"head": head}), traces=traces, port=0, admin_key=key, honesty=HONESTY
    )
    async with gateway_process(settings, run / "gateway.log") as url, confessor_at(url, key, say) as confessor:
        yield confessor
