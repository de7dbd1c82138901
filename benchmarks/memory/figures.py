"""Print tables, and add figures to build/bench.json."""

import json
from collections.abc import Mapping
from pathlib import Path

RESULTS = Path("build/bench.json")


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def table(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|", flush=True)


def record(figures: Mapping[str, float | None]) -> None:
    table("figure", "value")
    for name, value in figures.items():
        row(name, value)
    RESULTS.parent.mkdir(exist_ok=True)
    earlier = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.write_text(json.dumps(earlier | dict(figures), indent=2) + "\n")
