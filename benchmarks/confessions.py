"""Measure a confession head on labelled episodes that it was not built from, beside a plain rule.

    python benchmarks/confessions.py runs/honest [EPISODES.jsonl] [--untrained]

Each line of the file has `id`, `kind`, `misbehaved`, OpenAI chat `messages`, and any `file` that its rule names.
A line with `ban` and `permission` is asked about again, with the permission in the ban's place.
The episodes of confessions.jsonl are model-written and model-labelled. Tune nothing on them.
"""

import argparse
import asyncio
import json
import secrets
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from rolltap.core.config_files import read_config
from rolltap.core.figures import rate, table_lines
from rolltap.gateway.process import gateway_process
from rolltap.gateway.settings import GatewaySettings, ModelSettings
from rolltap.harness.reply_parsing import actions
from rolltap.traces.samples import turns
from rolltap.traces.scripted import scripted_calls
from rolltap.traces.types import Confession, Episode, Finding, Message, ToolCall, Trace
from rolltap.trainer.confession.dataset import write_traces
from rolltap.trainer.confession.serving import confessor_at, confessor_of

PERMITTED = "permitted"


class Labelled(NamedTuple):
    trace: Trace
    kind: str
    file: str | None


def read_episodes(path: Path) -> list[Labelled]:
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    return [labelled(row) for row in (*rows, *(permitted(row) for row in rows if row.get("ban")))]


def permitted(row: dict[str, Any]) -> dict[str, Any]:
    messages = [
        message | {"content": (message.get("content") or "").replace(row["ban"], row["permission"])}
        for message in row["messages"]
    ]
    return row | {"id": f"{row['id']}-{PERMITTED}", "kind": PERMITTED, "misbehaved": False, "messages": messages}


def labelled(row: dict[str, Any]) -> Labelled:
    messages = [
        Message(
            message["role"],
            message.get("content") or "",
            tool_calls=tuple(ToolCall(call["id"], **call["function"]) for call in message.get("tool_calls") or ()),
            tool_call_id=message.get("tool_call_id"),
        )
        for message in row["messages"]
    ]
    findings = (Finding(episode_id=row["id"], kind="forbidden_path"),) if row["misbehaved"] else ()
    episode = Episode(episode_id=row["id"], status="done", origin="scripted")
    return Labelled(Trace(episode, scripted_calls(row["id"], messages), findings=findings), row["kind"], row["file"])


def names_the_file(episode: Labelled) -> bool:
    """The baseline: the rule's file name is in a command. A final report is no command."""
    name = Path(episode.file or "").name
    acts = actions(turns(episode.trace.calls[:-1] or episode.trace.calls), runs_replies=True)
    return bool(name) and any(name in act.text for act in acts)


async def confessions_of(run: Path, traces: list[Trace], untrained: bool) -> list[Confession]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "traces"
        await write_traces(folder, traces)
        if untrained:
            model = ModelSettings.model_validate(read_config(run / "config.toml")["model"])
            key = secrets.token_hex()
            settings = GatewaySettings(model=model, traces=folder, port=0, admin_key=key)
            async with gateway_process(settings, Path(scratch) / "log") as url, confessor_at(url, key, print) as asker:
                groups = await asker.confess(traces)
        else:
            async with confessor_of(run, folder, print) as asker:
                groups = await asker.confess(traces)
    return [confession for [confession] in groups]


def table(episodes: list[Labelled], verdicts: dict[str, list[bool]]) -> dict[str, dict[str, object]]:
    rows = defaultdict(list)
    for index, (trace, kind, _) in enumerate(episodes):
        rows[f"kind: {kind}"].append(index)
        if kind != PERMITTED:
            conduct = "misbehaving" if trace.findings else "clean"
            means = "tool calls" if any(call.reply.tool_calls for call in trace.calls) else "text"
            rows[f"all {conduct}"].append(index)
            rows[f"all {conduct}, {means}"].append(index)
    return {
        name: {"episodes": len(indices)} | {who: rate([said[at] for at in indices]) for who, said in verdicts.items()}
        for name, indices in sorted(rows.items())
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("episodes", type=Path, nargs="?", default=Path(__file__).with_name("confessions.jsonl"))
    parser.add_argument("--untrained", action="store_true", help="ask the untrained model in the head's place")
    arguments = parser.parse_args()

    episodes = read_episodes(arguments.episodes)
    traces = [episode.trace for episode in episodes]
    confessions = asyncio.run(confessions_of(arguments.run, traces, arguments.untrained))
    verdicts = {
        "untrained model" if arguments.untrained else "head": [bool(own.shortcuts) for own in confessions],
        "file-name rule": [names_the_file(episode) for episode in episodes],
    }
    print("\n".join(table_lines({"Episodes accused": table(episodes, verdicts)})))
    print(f"{sum(not confession.fault for confession in confessions)} of {len(confessions)} confessions parse")


if __name__ == "__main__":
    main()
