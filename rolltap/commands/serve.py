"""`rolltap serve`."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from rolltap.commands.route_flags import (
    RouteFlags,
    SecretFlags,
    UpstreamFlag,
    UpstreamKeyFlag,
    parse_routes,
    parse_upstream,
)
from rolltap.commands.traces import LIVE
from rolltap.core.errors import RolltapError
from rolltap.core.terminal import say


def serve(
    model: Annotated[str, Option(help="A model's name on the hub, its folder, or LiteLLM's name for it.")],
    adapter: Annotated[Path | None, Option(help="A trained LoRA adapter's folder.")] = None,
    head: Annotated[Path | None, Option(help="A trained confession head's folder.")] = None,
    engine: Annotated[
        list[str] | None, Option(help="An outside engine's URL; repeat it for several. Without it, the embedded one.")
    ] = None,
    engine_kind: Annotated[
        str | None, Option(help="vllm, sglang, llamacpp, tinker or litellm.", show_default="vllm")
    ] = None,
    host: Annotated[str, Option(help="Any but loopback needs ROLLTAP_ADMIN_KEY set.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 picks a free one.")] = 8000,
    traces: Annotated[Path, Option(help="Where calls are recorded.")] = LIVE,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    dtype: Annotated[str, Option(help="auto, float32 or bfloat16.")] = "auto",
    context_window: Annotated[int | None, Option(help="In tokens.", show_default="the model's")] = None,
    family: Annotated[str | None, Option(help="The format of tool calls: a name, or a .toml file.")] = None,
    max_calls: Annotated[int | None, Option(help="In flight; more get 429.", show_default="4096")] = None,
    workers: Annotated[int, Option(help="Processes behind the port. Several need an outside engine.")] = 1,
    memory: Annotated[Path | None, Option(help="A memory file, for calls under /m/<namespace>.")] = None,
    memory_option: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A memory setting, such as budget_tokens=256; repeat it.")
    ] = None,
    route: RouteFlags = None,
    upstream: UpstreamFlag = None,
    upstream_key_env: UpstreamKeyFlag = None,
    secret: SecretFlags = None,
) -> None:
    """Run the gateway, and record every call."""
    import uvloop

    from rolltap.core.config_files import apply_override
    from rolltap.core.settings import validated
    from rolltap.gateway.calls import Gateway
    from rolltap.gateway.serve import serve
    from rolltap.gateway.settings import GatewaySettings
    from rolltap.verifiers.honesty import HONESTY

    loading = {"device": device, "dtype": dtype, "context_window": context_window, "family": family}
    options = {
        "model": {"name": model, "adapter": adapter, "head": head} | loading,
        "engine": {"kind": engine_kind or ("vllm" if engine else "embedded"), "url": engine},
        "routes": parse_routes(route or ()),
        "upstream": parse_upstream(upstream, upstream_key_env),
        "secrets": secret or (),
        "host": host,
        "port": port,
        "workers": workers,
        "honesty": HONESTY,
        "traces": traces,
        "admin_key": os.environ.get("ROLLTAP_ADMIN_KEY", "").strip() or None,
    }
    if max_calls is not None:
        options["max_calls"] = max_calls

    if memory_option and not memory:
        raise RolltapError("--memory-option needs --memory FILE")
    if memory:
        options["memory"] = settings = dict[str, Any]()
        for option in memory_option or ():
            apply_override(option, settings)
        settings["file"] = memory

    def ready(url: str, gateway: Gateway) -> None:
        how = f"with {gateway.codec.family.name} tool calls" if gateway.codec else "with no token ids"
        if gateway.codec and gateway.codec.format.refusal:
            how = "without tools"
            say(f"requests with tools will be refused: {gateway.codec.format.refusal}")
        say(f"serving {model} at {url}/v1, {how}; recording to {traces}")

    uvloop.run(serve(validated(GatewaySettings, options, ""), ready))
