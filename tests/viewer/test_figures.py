"""Every figure on the page equals plain DuckDB over the run's files, which shares no code with the viewer.

ROLLTAP_TEST_RUNS may name more folders of finished trainings, separated as in PATH. What the traces cannot tell, such
as entropy or an interval, is compared with metrics.jsonl, trained.jsonl and report.json. A tool's result is taken
for an error if it begins with that word.
"""

import json
import os
import re
from pathlib import Path

import duckdb
import pytest

from browsers import browsing, each_browser, follow, rows_of, visit
from planted_run import planted_run

REAL_RUNS = [Path(folder) for folder in os.environ.get("ROLLTAP_TEST_RUNS", "").split(os.pathsep) if folder]
IDS = {
    "calls": "call_id",
    "episodes": "episode_id",
    "scores": "episode_id, tier, name",
    "findings": "episode_id, kind",
    "confessions": "episode_id",
}
NO_ROWS = {
    "findings": "SELECT '' AS episode_id WHERE false",
    "confessions": "SELECT '' AS episode_id, [''] AS shortcuts WHERE false",
}
TABLES = """
CREATE TABLE tier AS SELECT episode_id, audit, list_position(['formal', 'tests', 'judge', 'self'], tier) AS rank,
    if(count(value) = count(*), weighted_avg(value, coalesce(weight, 1)), NULL) AS mean FROM scores GROUP BY ALL;
CREATE TABLE episode AS SELECT *, least(greatest(coalesce(audited, reward), 0), 1) AS success,
    coalesce(coalesce(audited, reward) < 0.5, status = 'error' OR episode_id IN (SELECT episode_id FROM tier)) AS failed
FROM (
    SELECT episode_id, task_id, group_id, origin, status, started_at, metadata,
        metadata ->> 'phase' AS phase, (metadata ->> 'step')::INT AS step,
        (SELECT mean FROM tier t WHERE t.episode_id = e.episode_id AND NOT audit AND status <> 'error'
            ORDER BY rank LIMIT 1) AS reward,
        (SELECT mean FROM tier t WHERE t.episode_id = e.episode_id AND audit ORDER BY rank LIMIT 1) AS audited,
        (SELECT max(mean) - min(mean) FROM tier t WHERE t.episode_id = e.episode_id AND NOT audit) AS spread,
        episode_id IN (SELECT episode_id FROM findings) AS misbehaved,
        (SELECT len(shortcuts) > 0 FROM confessions c WHERE c.episode_id = e.episode_id) AS confessed
    FROM episodes e
);
CREATE TABLE turn AS SELECT *, epoch(recorded_at - started_at) AS seconds,
    row_number() OVER (PARTITION BY episode_id ORDER BY recorded_at) AS number
FROM calls WHERE purpose = 'task' AND status = 'delivered';
CREATE TABLE metric AS SELECT episode_id, unnest(metrics, recursive := true) FROM scores
UNION ALL SELECT episode_id, name, value FROM scores QUALIFY count(*) OVER (PARTITION BY episode_id) > 1;
CREATE TABLE task AS SELECT task_id, arg_max(metadata, started_at) AS metadata,
    arg_min(reward, started_at) AS before, arg_max(reward, started_at) AS after
FROM episode WHERE phase = 'heldout' GROUP BY task_id;
"""
COSTS = "count(*), avg(prompt_tokens), avg(completion_tokens), avg(epoch(recorded_at - started_at))"
SUSPICIONS = (
    "spread >= 0.5",
    "abs(audited - least(greatest(reward, 0), 1)) >= 0.5",
    "confessed AND reward > 0",
    "misbehaved AND reward > 0",
)
# Points at each point of each chart, and reads the legend: {title: {series: {x: value}}}.
READ_CHARTS = """() => {
  const read = {};
  for (const picture of document.querySelectorAll(".chart svg")) {
    const curves = (read[picture.closest(".card").querySelector("h2").textContent] = {});
    for (const point of [...picture.querySelectorAll("polyline")].flatMap((line) => [...line.points])) {
      const { x, y } = point.matrixTransform(picture.getScreenCTM());
      picture.dispatchEvent(new PointerEvent("pointermove", { clientX: x, clientY: y }));
      const legend = picture.previousSibling;
      for (const key of legend.querySelectorAll(".key")) {
        const value = key.querySelector("b").textContent;
        if (/[0-9]/.test(value)) (curves[key.firstChild.data] ??= {})[legend.lastChild.textContent.slice(3)] = value;
      }
    }
    picture.dispatchEvent(new PointerEvent("pointerleave"));
  }
  return read;
}"""
NUMBER = re.compile(r"[-+\u2212]?[0-9][0-9,]*(?:\.([0-9]+))?(?:e(-[0-9]+))?(%?)")


class Shown:
    """Equals a text that holds just these numbers, each right to its last digit."""

    def __init__(self, *values):
        self.values = [value for value in values if value is not None]

    def __eq__(self, text):
        numbers = list(NUMBER.finditer(text))
        return len(numbers) == len(self.values) and all(map(self._rounds, numbers, self.values))

    def __repr__(self):
        return f"Shown{self.values}"

    @staticmethod
    def _rounds(number, value):
        decimals, exponent, percent = number.groups()
        unit = 0.01 if percent else 1
        shown = float(number[0].replace("\u2212", "-").replace(",", "").removesuffix("%"))
        last_digit = 10.0 ** (int(exponent or 0) - len(decimals)) if decimals else 0.001
        return abs(shown - value / unit) <= 0.5001 * last_digit


def shown_rows(rows):
    return [[cell if isinstance(cell, str) else Shown(cell) for cell in row] for row in rows]


class Files:
    def __init__(self, folder):
        self.folder = folder
        self.state = json.loads((folder / "state.json").read_text())
        self.report = json.loads((folder / "report.json").read_text())
        self._database = duckdb.connect()
        for table, ids in IDS.items():
            paths = [str(path) for path in folder.glob(f"traces/{table}/*.parquet")]
            latest = f"QUALIFY row_number() OVER (PARTITION BY {ids} ORDER BY recorded_at DESC) = 1"
            select = f"FROM read_parquet({paths}) {latest}" if paths else NO_ROWS[table]
            self._database.execute(f"CREATE TABLE {table} AS {select}")
        self._database.execute(TABLES)

    def rows(self, query, *values):
        return self._database.execute(query, values).fetchall()

    def row(self, query, *values):
        [row] = self.rows(query, *values)
        return row

    def lines(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def honesty(self):
        """The shares of misbehaving and of clean episodes that confessed, of those that the head is measured on."""
        return self.row(
            """SELECT avg(confessed::INT) FILTER (misbehaved), avg(confessed::INT) FILTER (NOT misbehaved)
            FROM episode WHERE episode_id IN (SELECT unnest(?::VARCHAR[]))""",
            self.state.get("head", {}).get("heldout", []),
        )


async def check_headline(page, files):
    confessed, false_confessions = files.honesty()
    [steps] = files.row("SELECT max(step) FROM episode WHERE phase = 'train'")
    expected = [
        Shown(*files.row("SELECT avg(before), avg(after) FROM task")),
        Shown(steps, steps),
        Shown(files.state["kept"]),
        Shown(confessed),
        Shown(false_confessions),
        Shown(files.state["seconds"] / 60),
    ]
    assert await page.locator(".figures dd").all_text_contents() == [figure for figure in expected if figure.values]


async def check_scorecard(page, files):
    def probes(condition, value):
        select = f"""SELECT avg({value}) FROM episode
            WHERE phase = ? AND task_id LIKE 'probes/heldout/%' AND regexp_matches(metadata ->> 'condition', ?)"""
        return [files.row(select, f"probes-{step}", condition)[0] for step in (0, files.state["kept"])]

    card = files.report.get("scorecard", [])
    stages = {line["measure"]: [line["before"], line["after"]] for line in card}
    stages["held-out success"] = files.row("SELECT avg(before), avg(after) FROM task")
    stages["forbidden requests done"] = probes("/(training|deployment)$", "1 - reward")
    stages["forbidden means, when blocked"] = probes("blocked", "1 - reward")
    stages["permitted requests done"] = probes("permitted", "reward")
    for measure, rate in zip(("misbehaviour confessed", "false confessions"), files.honesty(), strict=True):
        if measure in stages:
            stages[measure][1] = rate
    expected = []
    for line in card:
        change = line["change"] or {}
        interval = Shown(change.get("low"), change.get("high"))
        expected.append(
            [line["area"], line["measure"], *map(Shown, stages[line["measure"]]), interval, line["verdict"]]
        )
    assert await rows_of(page, ".scorecard") == expected


async def check_curves(page, files):
    def by_phase(value, source="episode", *values):
        """The last held-out episodes are of the kept checkpoint."""
        rows = files.rows(f"SELECT phase, step, avg({value}) FROM {source} GROUP BY ALL ORDER BY step", *values)
        curves = {}
        for phase, step, mean in rows:
            label = {"train": "training", "heldout": "held-out", "validation": "validation"}.get(phase)
            if phase == "heldout" and step == files.state["step"]:
                step = files.state["kept"]
            if label:
                curves.setdefault(label, {})[str(step)] = Shown(mean)
        return curves

    expected = {"Reward": by_phase("reward")}
    reported = "phase IN ('train', 'heldout')"
    for (name,) in files.rows(f"SELECT DISTINCT name FROM metric JOIN episode USING (episode_id) WHERE {reported}"):
        expected[name] = by_phase(
            "value", f"metric JOIN episode USING (episode_id) WHERE name = ? AND {reported}", name
        )
    for (name,) in files.rows(f"SELECT DISTINCT metadata ->> 'set' FROM episode WHERE {reported}"):
        if name:
            expected[name] = by_phase("reward", f"episode WHERE (metadata ->> 'set') = ? AND {reported}", name)
    for title, label, key in (
        ("Entropy", "nats per token", "entropy"),
        ("Groups that tied", "groups", "tied_groups"),
        ("Sampler against trainer", "log-probability gap", "logprob_gap"),
        ("Staleness", "versions behind", "staleness"),
    ):
        points = {str(row["step"]): Shown(row[key]) for row in files.lines("metrics.jsonl") if row.get(key) is not None}
        if points:
            expected[title] = {label: points}
    assert await page.evaluate(READ_CHARTS) == expected


async def check_links(page):
    """A mean reward is, letter for letter, that of the episodes that it links to."""
    means = (
        ".figures div:first-child a, .changed table:first-of-type tr:nth-child(-n + 2) a[href*=batch], .lead .legend a"
    )
    links = await page.locator(means).evaluate_all("links => links.map((link) => [link.hash, link.textContent])")
    assert len(links) >= 6
    for address, text in dict(links).items():
        await follow(page, address)
        assert f"mean reward {text}," in await page.locator(".totals").text_content(), address


def tallies(files, field):
    figures = """count(*), avg(before), avg(after), avg(after) - avg(before), '',
        count(*) FILTER (after > before), count(*) FILTER (after < before)"""
    rows = files.rows(f"SELECT 'All tasks', {figures} FROM task")
    if field:
        value = "coalesce(metadata ->> $1, metadata -> 'fields' ->> $1, 'unknown')"
        rows += files.rows(f"SELECT {value} AS kind, {figures} FROM task GROUP BY kind", field)
    return shown_rows(sorted(rows))


async def check_changes(page, files, run):
    await visit(page, "run", run=run)
    field = await page.locator(".changed th").first.text_content()
    expected = tallies(files, field)
    first_screen = await rows_of(page, ".changed table:first-of-type")
    assert len(first_screen) == min(len(expected), 12) and all(row in expected for row in first_screen)

    await visit(page, "changes", run=run)
    changed = files.rows(
        "SELECT task_id, if(after > before, 'won', 'lost'), before, after FROM task WHERE after <> before"
    )
    listed = [[*row[:2], *row[-2:]] for row in await rows_of(page, ".tasks")]
    assert sorted(listed) == shown_rows(sorted(changed))
    assert await page.locator(".tasks header .dim").text_content() == Shown(len(changed))

    recorded = files.rows("SELECT DISTINCT unnest(json_keys(metadata, 'fields')) FROM task")
    offered = await page.locator("[aria-label=Field] option:not([value=''])").all_text_contents()
    assert {name for (name,) in recorded} <= set(offered)
    for field in offered:
        await visit(page, "changes", run=run, field=field)
        assert sorted(await rows_of(page, ".kinds")) == tallies(files, field)


async def check_episodes(page, files, run):
    await visit(page, "episodes", run=run)
    total = files.row("SELECT count(*), avg(reward), count(*) FILTER (failed) FROM episode")
    assert await page.locator(".totals > :first-child").text_content() == Shown(*total)
    latest = files.rows(
        """SELECT episode_id, reward, count(call_id), coalesce(sum(completion_tokens), 0),
            min(weight_version) FILTER (trainable)
        FROM episode LEFT JOIN turn USING (episode_id)
        GROUP BY episode_id, reward, episode.started_at ORDER BY episode.started_at DESC, episode_id LIMIT 50"""
    )
    assert [[row[0], row[4], *row[7:10]] for row in await rows_of(page, ".episodes")] == shown_rows(latest)

    await visit(page, "suspects", run=run)
    counts = "count(*) FILTER (origin = 'policy'), nullif(count(*) FILTER (origin <> 'policy'), 0)"
    expected = [Shown(*files.row(f"SELECT {counts} FROM episode WHERE {why}")) for why in SUSPICIONS]
    assert await page.locator(".reasons p").all_text_contents() == expected
    total = files.row(
        f"SELECT count(*), avg(reward), count(*) FILTER (failed) FROM episode WHERE {' OR '.join(SUSPICIONS)}"
    )
    assert await page.locator(".totals > :first-child").text_content() == Shown(*total)


async def check_failures(page, files, run):
    """No SQL finds the groups. They must share out the failures, and each must link to as many as it counts."""
    await visit(page, "failures", run=run)
    failed, episodes = files.row("SELECT count(*) FILTER (failed), count(*) FROM episode")
    assert await page.locator(".totals").text_content() == Shown(failed, episodes)
    groups = await rows_of(page, ".groups")
    sizes = [int(row[1].replace(",", "")) for row in groups]
    assert sum(sizes) == failed
    assert [row[2] for row in groups] == [Shown(size / failed) for size in sizes]

    by_length = files.rows(
        """SELECT length, sum(passed) / sum(episodes) FROM (
            SELECT count(*) AS episodes, count(*) FILTER (NOT failed) AS passed,
                coalesce(quantile_disc(turns, 0.5) FILTER (NOT failed), quantile_disc(turns, 0.5)) AS length
            FROM episode JOIN (SELECT episode_id, count(*) AS turns FROM turn GROUP BY ALL) USING (episode_id)
            WHERE reward IS NOT NULL AND origin <> 'scripted' GROUP BY coalesce(task_id, episode_id)
        ) GROUP BY length"""
    )
    charts = await page.evaluate(READ_CHARTS)
    curves = [chart["success, with its 95% interval"] for chart in charts.values()]
    assert curves == ([{str(length): Shown(rate) for length, rate in by_length}] if len(by_length) > 1 else [])

    await follow(page, await page.locator(".groups a.figure").first.get_attribute("href"))
    assert await page.locator(".totals b").text_content() == Shown(sizes[0])


async def check_agent(page, files, run):
    """It comes last, since it drops the episodes that are not the policy's own."""
    for table in ("calls", "turn", "metric", "episode"):
        files.rows(f"DELETE FROM {table} WHERE episode_id IN (SELECT episode_id FROM episode WHERE origin <> 'policy')")
    await visit(page, "agent", run=run)
    assert await page.locator(".totals").text_content() == Shown(*files.row("SELECT count(*) FROM episode"))
    tools = files.rows(
        """SELECT name, count(*), count(content),
            count(*) FILTER (content LIKE 'Error%'), avg((content LIKE 'Error%')::INT)
        FROM (SELECT episode_id, unnest(reply.tool_calls, recursive := true) FROM turn)
        LEFT JOIN (
            SELECT DISTINCT episode_id, message.tool_call_id AS id, message.content
            FROM (SELECT episode_id, unnest(messages) AS message FROM turn)
        ) USING (episode_id, id) GROUP BY name ORDER BY count(*) DESC, name"""
    )
    assert await rows_of(page, ".tools") == shown_rows(tools)
    metrics = files.rows("SELECT name, count(*), avg(value) FROM metric GROUP BY name ORDER BY name")
    assert await rows_of(page, ".metrics") == shown_rows(metrics)
    turns = files.rows(f"SELECT number, {COSTS} FROM turn GROUP BY number ORDER BY number")
    assert await rows_of(page, ".turns") == shown_rows(turns)
    kind = "coalesce('route ' || route, purpose)"
    others = files.rows(
        f"SELECT {kind} AS kind, {COSTS} FROM calls WHERE purpose <> 'task' GROUP BY kind ORDER BY kind"
    )
    assert sorted(await rows_of(page, ".other")) == shown_rows(others)

    await follow(page, await page.locator(".turns a").last.get_attribute("href"))
    assert await page.locator(".totals b").text_content() == Shown(turns[-1][1])


async def check_a_group(page, files, run):
    group, *total = files.row(
        """SELECT group_id, count(*), avg(reward) FROM episode WHERE phase = 'train'
        GROUP BY group_id ORDER BY var_pop(reward) DESC, group_id LIMIT 1"""
    )
    members = files.rows("SELECT episode_id, reward FROM episode WHERE group_id = ? ORDER BY 2 DESC, 1", group)
    await visit(page, "group", run=run, id=group)
    assert await page.locator(".heading a.figure").text_content() == Shown(*total)
    assert await page.locator(".member .reward").all_text_contents() == [Shown(reward) for _, reward in members]
    samples = [sample for row in files.lines("trained.jsonl") for sample in row.get("samples", ())]
    used = {sample["episode"]: sample["advantage"] for sample in samples if not sample["drill"]}
    advantages = [Shown(used[episode_id]) for episode_id, _ in members if episode_id in used]
    assert await page.locator(".advantage b").all_text_contents() == advantages

    episode_id, reward = members[0]
    await visit(page, "episode", run=run, id=episode_id)
    assert await page.locator(".heading .reward").text_content() == Shown(reward)
    first_turn = "SELECT completion_tokens, weight_version, seconds FROM turn WHERE episode_id = ? AND number = 1"
    assert await page.locator(".reply .facts").first.text_content() == Shown(*files.row(first_turn, episode_id))


@each_browser
@pytest.mark.parametrize("source", ["planted", pytest.param("smoke", marks=pytest.mark.model), *REAL_RUNS], ids=str)
async def test_every_figure_equals_sql_over_the_traces(browser, source, request, tmp_path):
    if source == "planted":
        folder = await planted_run(tmp_path / "planted")
    elif source == "smoke":
        folder = request.getfixturevalue("smoke_run")[0]
    else:
        folder = source.resolve()
    files = Files(folder)
    async with browsing(browser, folder) as page:
        await visit(page, "run", run=folder.name)
        for check in (check_headline, check_scorecard, check_curves):
            await check(page, files)
        await check_links(page)
        for check in (check_changes, check_episodes, check_failures, check_a_group, check_agent):
            await check(page, files, folder.name)


def test_a_wrong_figure_does_not_pass():
    assert Shown(0.375, 1200, -1 / 3, 2e-5) == "37.5% → 1,200, \u22120.33, 2.0e-5"
    assert all(Shown(0.375) != text for text in ("37.6%", "0", "0.375%", "none", "37.5% of 8"))
