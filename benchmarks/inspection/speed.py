"""The viewer, `stats` and the exports on a large folder, beside plain DuckDB. Files are in the page cache.

python benchmarks/inspection/speed.py DIR [viewer] [commands] [exports]
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from playwright.sync_api import sync_playwright

from figures import row, table

ROLLTAP = sys.executable, "-m", "rolltap"
STARTS, EPISODES = 5, 20
EXPORTS = "samples.parquet", "sft.jsonl", "dpo.jsonl", "atif.jsonl", "otel.jsonl", "csv.csv", "sft.jsonl --mask"

# Milliseconds until the selector matches and that has been painted: from the navigation's start, or from going to `hash`.
SHOWN = """async ([selector, hash]) => {
  const began = hash ? performance.now() : 0, frame = () => new Promise(requestAnimationFrame);
  if (hash) location.hash = hash;
  while (!document.querySelector(selector)) await frame();
  await frame();
  return performance.now() - began;
}"""
# Each frame's milliseconds, while it scrolls to the end at 100 pixels a frame, which is a brisk flick.
SCROLL = """async () => {
  const frames = [];
  for (let last = await new Promise(requestAnimationFrame); scrollY + innerHeight < document.body.scrollHeight - 1; ) {
    scrollBy(0, 100);
    const now = await new Promise(requestAnimationFrame);
    frames.push(now - last);
    last = now;
  }
  return frames;
}"""
PLAIN_STATS = """import duckdb, sys
duckdb.sql(f"SELECT count(*), sum(prompt_tokens), count(DISTINCT episode_id) FROM '{sys.argv[1]}/calls/*.parquet'").fetchall()
"""


@contextmanager
def started(folder: Path) -> Iterator[tuple[str, float]]:
    began = time.perf_counter()
    with subprocess.Popen([*ROLLTAP, "view", folder, "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search("http.*", process.stdout.readline())[0], 1000 * (time.perf_counter() - began)
        finally:
            process.terminate()


def spread(label: str, values: list[float]) -> None:
    row(label, f"{median(values):,.0f} ms", f"{max(values):,.0f} ms")


def viewer(folder: Path) -> None:
    table("in Chromium", "median", "slowest")
    run, cold = f"run={folder.name}", []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(STARTS):
            page = browser.new_page(viewport={"width": 1400, "height": 900})
            with started(folder) as (url, ready):
                page.goto(url, wait_until="commit")
                cold.append([ready, *(page.evaluate(SHOWN, [own, None]) for own in ("tr.opens", "td[title] > .dim"))])
            page.close()
        labels = "the command prints its address", "the first page, opened at once", "its counts and failure kinds"
        for label, values in zip(labels, zip(*cold, strict=True), strict=True):
            spread(label, list(values))
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        with started(folder) as (url, _):
            page.goto(f"{url}/#/episode?{run}&id=long", wait_until="commit")
            spread("an episode, opened at once", [page.evaluate(SHOWN, [".reply", None])])
            warm(page, run)


def warm(page: Any, run: str) -> None:
    def shown(selector: str, view: str) -> float:
        page.evaluate(SHOWN, ["main > h1", "#/runs"])
        return page.evaluate(SHOWN, [selector, f"#/{view}&{run}"])

    pages, keys = [], []
    for number in range(EPISODES):
        pages.append(shown("tr.opens", f"episodes?page={1 + 97 * number}"))
        keys.append(page.locator("tr.opens a").first.inner_text())
    spread("a later page", pages)
    spread(
        "an episode, each from another file", [shown(".reply", f"episode?id={key}") for key in keys if key != "long"]
    )
    spread("the 200-turn episode", [shown(".reply", "episode?id=long") for _ in range(5)])
    spread("its tokens", [shown("pre.tokens", "episode?id=long&show=tokens") for _ in range(5)])
    for label, view in (("a search of all text", "episodes?search=deprecated"), ("sorting all failures", "failures?")):
        spread(label, [shown(".totals:not(:has(progress)) + .table", view)])
    table("scrolling 200 turns", "frames", "median", "99th percentile", "over 34 ms")
    for label, selector, view in (("text", ".reply", ""), ("tokens", "pre.tokens", "&show=tokens")):
        shown(selector, f"episode?id=long{view}")
        frames = page.evaluate(SCROLL)
        slow = sum(frame > 34 for frame in frames)
        row(label, len(frames), f"{median(frames):.1f} ms", f"{quantiles(frames, n=100)[-1]:.1f} ms", slow)


def measured(*command: object) -> tuple[str, str]:
    """Its seconds, and its peak memory."""
    began = time.perf_counter()
    process = subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return f"{time.perf_counter() - began:,.1f} s", f"{usage.ru_maxrss * 1024 / 1e6:,.0f} MB"


def commands(folder: Path) -> None:
    table("command", "time", "peak memory")
    row("`traces stats`", *measured(*ROLLTAP, "traces", "stats", folder))
    row("plain DuckDB, three figures of `calls`", *measured(sys.executable, "-c", PLAIN_STATS, folder))
    query = "SELECT weight_version, sum(completion_tokens) FROM calls GROUP BY ALL"
    row("`traces sql`, a sum over `calls`", *measured(*ROLLTAP, "traces", "sql", folder, query))
    row("`traces show`", *measured(*ROLLTAP, "traces", "show", folder, "long"))


def exports(folder: Path) -> None:
    """Into a pipe that counts the bytes, since together they would take 40 GB."""
    table("export", "time", "peak memory", "size")
    for name, *flags in map(str.split, EXPORTS):
        with tempfile.TemporaryDirectory() as scratch:
            os.mkfifo(pipe := Path(scratch, name))
            (draining := threading.Thread(target=drain, args=(pipe, sizes := []), daemon=True)).start()
            figures = measured(*ROLLTAP, "traces", "export", folder, "--format", pipe.stem, "--out", pipe, *flags)
            draining.join()
            row(f"`{' '.join([pipe.stem, *flags])}`", *figures, f"{sizes[0] / 1e9:.1f} GB")


def drain(pipe: Path, sizes: list[int]) -> None:
    with pipe.open("rb", buffering=0) as file:
        sizes.append(sum(map(len, iter(lambda: file.read(1 << 20), b""))))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (viewer, commands, exports)}
    for name in sys.argv[2:] or parts:
        parts[name](Path(sys.argv[1]).resolve())
