"""The viewer, `stats` and the exports on a large folder, beside plain DuckDB. Files are in the page cache.

python benchmarks/inspection/speed.py DIR [first] [second] [searches] [views] [slow] [scrolling] [commands] [exports]
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import Any
from urllib.parse import quote

from playwright.sync_api import sync_playwright

from figures import row, table
from rolltap import Traces
from rolltap.traces.store.saved_index import drop_index

ROLLTAP = sys.executable, "-m", "rolltap"
FILLED = "td[title] > .dim"  # a failure kind in the table
ENDED = ".totals:not(:has(progress)) + .table"  # a search, or the grouping of failures
SEARCHES = "deprecated", '"utf-8"'
STARTS, EPISODES = 5, 20
EXPORTS = "samples.parquet", "sft.jsonl", "dpo.jsonl", "atif.jsonl", "otel.jsonl", "csv.csv", "sft.jsonl --mask"

# Milliseconds until the selector matches and that is painted: from the navigation's start, or from going to `hash`.
SHOWN = """async ([selector, hash]) => {
  const began = hash ? performance.now() : 0, frame = () => new Promise(requestAnimationFrame);
  if (hash) location.hash = hash;
  await new Promise((resolve) => {
    const look = () => document.querySelector(selector) && resolve(watcher.disconnect());
    const watcher = new MutationObserver(look);
    watcher.observe(document, { childList: true, subtree: true });
    look();
  });
  await frame();
  await new Promise((resolve) => setTimeout(resolve));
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
calls = duckdb.read_parquet(sys.argv[1] + "/calls/*.parquet")
calls.aggregate("count(*), sum(prompt_tokens), count(DISTINCT episode_id)").fetchall()
"""


@contextmanager
def started(folder: Path, keep_index: bool = False) -> Iterator[tuple[str, float]]:
    if not keep_index:
        drop_index(folder)
    began = time.perf_counter()
    with subprocess.Popen([*ROLLTAP, "view", folder, "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search("http.*", process.stdout.readline())[0], 1000 * (time.perf_counter() - began)
        finally:
            process.terminate()


def spread(label: str, values: list[float]) -> None:
    row(label, f"{median(values):,.0f} ms", f"{max(values):,.0f} ms")


@contextmanager
def browser_page() -> Iterator[Any]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.wait_for_timeout(2000)  # for Chromium's own start
        yield page


@contextmanager
def warm(folder: Path) -> Iterator[tuple[Any, Callable[[str, str], float]]]:
    """A page whose viewer has read the folder, and how long a view takes to show in it."""

    def shown(selector: str, view: str) -> float:
        page.evaluate(SHOWN, ["main > h1", "#/runs"])
        return page.evaluate(SHOWN, [selector, f"#/{view}&run={folder.name}"])

    with browser_page() as page, started(folder) as (url, _):
        page.goto(url)
        page.evaluate(SHOWN, [FILLED, None])
        yield page, shown


def first(folder: Path) -> None:
    """Each time with a new viewer and no index, opened the moment that it prints its address."""
    table("a new viewer", "median", "slowest")
    listed, linked = [], []
    with browser_page() as page:
        for _ in range(STARTS):
            with started(folder) as (url, ready):
                page.goto(url, wait_until="commit")
                listed.append([ready, *(page.evaluate(SHOWN, [own, None]) for own in ("tr.opens", FILLED))])
                page.goto("about:blank")
            with started(folder) as (url, _):
                page.goto(f"{url}/#/episode?run={folder.name}&id=long", wait_until="commit")
                linked.append(page.evaluate(SHOWN, [".reply", None]))
                page.goto("about:blank")
    labels = "the command prints its address", "then: the first page", "its counts and failure kinds"
    for label, values in zip(labels, zip(*listed, strict=True), strict=True):
        spread(label, list(values))
    spread("or a link to an episode", linked)


def second(folder: Path) -> None:
    """Each time with a new viewer, which finds the index that an earlier one saved.

    A link is followed the moment that the address is printed. Its time runs until the episode is painted, and so
    includes the page's files, whatever is left of loading the index, and reading the episode.
    """
    with warm(folder) as (page, _):
        episode_id = page.locator("tr.opens a").first.get_attribute("href").rpartition("id=")[2].partition("&")[0]
    table("a second viewer", "median", "slowest")
    addresses = []
    with browser_page() as page:
        for label, linked in (("an episode", episode_id), ("the 200-turn episode", "long")):
            times = []
            for _ in range(STARTS):
                with started(folder, keep_index=True) as (url, ready):
                    page.goto(f"{url}/#/episode?run={folder.name}&id={linked}", wait_until="commit")
                    times.append(page.evaluate(SHOWN, [".reply", None]))
                    addresses.append(ready)
                    page.goto("about:blank")
            spread(f"a link to {label}", times)
    spread("before that: the command prints its address", addresses)


def searches(folder: Path) -> None:
    """Two pages search at once. Each must end with the count that its search has alone."""
    with Traces(folder) as traces:
        alone = [len(traces.summary(search=text)) for text in SEARCHES]
    table("two searches at once", "ended within", "the page says", "episodes, alone")
    with browser_page() as page, started(folder, keep_index=True) as (url, _):
        pages = [page, page.context.browser.new_page()]
        began = time.perf_counter()
        for own, text in zip(pages, SEARCHES, strict=True):
            own.goto(f"{url}/#/episodes?run={folder.name}&search={quote(text)}", wait_until="commit")
        for own, text, count in zip(pages, SEARCHES, alone, strict=True):
            own.wait_for_selector(ENDED, timeout=120_000)
            totals = " ".join(own.locator(".totals").first.inner_text().split())
            row(f"`{text}`", f"{time.perf_counter() - began:.0f} s", totals, f"{count:,}")
            if f"{count:,} " not in totals:
                raise SystemExit("the counts differ")


def views(folder: Path) -> None:
    table("once it has read the folder", "median", "slowest")
    with warm(folder) as (page, shown):
        pages, episodes = [], []
        for number in range(EPISODES):
            pages.append(shown("tr.opens", f"episodes?page={2 + 97 * number}"))
            page.evaluate(SHOWN, [FILLED, None])
            episodes.append(shown(".reply", f"episode?id={page.locator('tr.opens a').first.inner_text()}"))
        spread("a later page", pages)
        spread("an episode, each from another file", episodes)
        spread("the 200-turn episode", [shown(".reply", "episode?id=long") for _ in range(5)])
        spread("its tokens", [shown("pre.tokens", "episode?id=long&show=tokens") for _ in range(5)])


def slow(folder: Path) -> None:
    table("to the end, with results shown meanwhile", "time")
    with warm(folder) as (_, shown):
        for label, view in (("a search of all text", "episodes?search=deprecated"), ("grouping failures", "failures?")):
            row(label, f"{shown(ENDED, view) / 1000:.0f} s")


def scrolling(folder: Path) -> None:
    table("scrolling 200 turns", "frames", "median", "99th percentile", "slowest")
    with warm(folder) as (page, shown):
        for label, selector, view in (("text", ".reply", ""), ("tokens", "pre.tokens", "&show=tokens")):
            shown(selector, f"episode?id=long{view}")
            frames = page.evaluate(SCROLL)
            row(
                label,
                len(frames),
                *(f"{ms:.0f} ms" for ms in (median(frames), quantiles(frames, n=100)[-1], max(frames))),
            )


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
    for command in ("stats", "failures"):
        drop_index(folder)
        row(f"`traces {command}`", *measured(*ROLLTAP, "traces", command, folder))
        row("again, with its index", *measured(*ROLLTAP, "traces", command, folder))
    row("plain DuckDB, three figures of `calls`", *measured(sys.executable, "-c", PLAIN_STATS, folder))
    query = "SELECT weight_version, sum(completion_tokens) FROM calls GROUP BY ALL"
    row("`traces sql`, a sum over `calls`", *measured(*ROLLTAP, "traces", "sql", folder, query))
    row("`traces show`", *measured(*ROLLTAP, "traces", "show", folder, "long"))


def exports(folder: Path) -> None:
    """Two at a time, each into a pipe that counts the bytes, since together they would take tens of gigabytes."""

    def export(choice: str) -> list[str]:
        name, *flags = choice.split()
        with tempfile.TemporaryDirectory() as scratch:
            os.mkfifo(pipe := Path(scratch, name))
            (draining := threading.Thread(target=drain, args=(pipe, sizes := []), daemon=True)).start()
            figures = measured(*ROLLTAP, "traces", "export", folder, "--format", pipe.stem, "--out", pipe, *flags)
            draining.join()
        return [f"`{' '.join([pipe.stem, *flags])}`", *figures, f"{sizes[0] / 1e9:.1f} GB"]

    table("export", "time", "peak memory", "size")
    with ThreadPoolExecutor(2) as pool:
        for cells in pool.map(export, EXPORTS):
            row(*cells)


def drain(pipe: Path, sizes: list[int]) -> None:
    with pipe.open("rb", buffering=0) as file:
        sizes.append(sum(map(len, iter(lambda: file.read(1 << 20), b""))))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (first, second, searches, views, slow, scrolling, commands, exports)}
    for name in sys.argv[2:] or parts:
        for path in Path(sys.argv[1]).glob("*/*.parquet"):
            path.read_bytes()
        parts[name](Path(sys.argv[1]).resolve())
