"""The page in a browser: over a real training run, a planted one, and a live gateway."""

import json
import re
import shutil

import pytest
from msgspec.structs import replace
from playwright.async_api import expect

from browsers import browsing, each_browser, rows_of, visit
from folders import played, write
from planted_run import episode, planted_run
from rolltap.gateway.versions.record import Version, Versions, write_versions
from rolltap.traces.rewards import reward
from rolltap.traces.samples import samples
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Check, Confession, Finding, Image, Message, Score, ToolCall
from rolltap.trainer.advantages import build_batch
from rolltap.verifiers.honesty import graded
from scripted import assistant, running, tool, user

pytestmark = each_browser

MARKUP = """</pre></td>"'><img src=x onerror=alert(1)><script>alert(2)</script><marquee>&amp;"""


async def test_a_regression_in_one_kind_is_on_the_first_screen_and_leads_to_its_episodes(browser, tmp_path):
    evaluation = tmp_path / "eval"
    sides = [episode(phase, "sort", 0, phase == "heldout", phase, 0) for phase in ("heldout", "against")]
    await write(evaluation / "traces", *sides)
    report = {"eval": {"reward": 1, "binary": True}, "against": {"reward": 0, "binary": True}}
    (evaluation / "report.json").write_text(json.dumps(report))
    async with browsing(browser, await planted_run(tmp_path / "planted"), evaluation) as page:
        await page.goto("/")
        await page.get_by_role("link", name="planted").click()
        await expect(page.locator(".figures dd").first).to_have_text("37.5% → 62.5%")
        worst = page.locator(".changed tbody tr").nth(1)
        await expect(worst.locator("td")).to_have_text(["lookup", "4", "75.0%", "0.0%", "\u221275.0%", "", "0", "3"])
        await expect(worst).to_be_in_viewport(ratio=1)
        await expect(page.locator(".changed header")).to_contain_text("held-out, step 0 → held-out, kept step 1")

        await worst.get_by_role("link", name="3", exact=True).click()
        await expect(page.locator(".tasks td:first-child")).to_have_text(["lookup/0", "lookup/1", "lookup/2"])
        await page.get_by_role("link", name="lookup/0").click()
        await expect(page.locator(".side .scores")).to_contain_text(["right", "wrong"])
        await page.get_by_role("link", name="after-lookup-0").click()
        await page.get_by_role("link", name="before and after").click()
        await expect(page.locator(".tasks td:first-child")).to_have_text(["lookup/0"])

        await visit(page, "episode", run="planted", id="after-sort-0", chain=2)
        await expect(page.locator(".reply .tag")).to_have_text("route summariser")

        await visit(page, "run", run="eval")
        await expect(page.locator(".figures dd")).to_have_text(["0.0% → 100.0%"])
        await page.get_by_role("link", name="sort/0").click()
        await expect(page.locator(".side .member > header")).to_have_text(["against0", "heldout1"])


async def test_loss_and_advantages_are_those_that_were_recorded(browser, tmp_path):
    folder = await planted_run(tmp_path / "planted")
    earlier = shutil.copytree(folder, tmp_path / "earlier")
    (earlier / "trained.jsonl").write_text('{"step": 1, "episodes": ["train-1-0", "train-1-1"]}\n')
    async with browsing(browser, tmp_path) as page:
        for run, episode_id, note, with_loss in (
            ("planted", "train-1-1", "Step 1 trained on it, with advantage \u22123.000.", 2),
            ("planted", "train-2-0", "Step 2 gave it no loss.", 0),
            ("planted", "after-copy-0", "No step of this run trained on it.", 0),
            ("earlier", "train-1-1", "Whether it carried loss, and its advantage, are unknown.", 0),
        ):
            await visit(page, "episode", run=run, id=episode_id, show="tokens")
            await expect(page.locator(".training")).to_contain_text(note)
            await expect(page.locator("pre.tokens .sampled")).to_have_count(2)
            assert await page.locator("pre.tokens .loss").count() == with_loss
        await visit(page, "group", run="planted", id="g1")
        await expect(page.locator(".advantage b")).to_have_text(["+7.000", "\u22123.000"])
        await visit(page, "group", run="earlier", id="g1")
        await expect(page.locator(".training")).to_contain_text(["unknown"])


@pytest.mark.model
async def test_a_real_run_from_its_curves_to_the_tokens_of_a_failure(browser, smoke_run, tmp_path, codec_for):
    folder, traces = smoke_run[0], list(TraceReader(smoke_run[0]))
    other = shutil.copytree(folder, tmp_path / "other", ignore=shutil.ignore_patterns("checkpoints", "adapter"))
    (other / "config.toml").write_text((other / "config.toml").read_text().replace("seed = 0", "seed = 7"))
    async with browsing(browser, folder, other) as page:
        await page.goto("/")
        await page.get_by_role("link", name="smoke").click()
        await page.get_by_label("Compare with").select_option("other")
        await expect(page.locator(".card:has(> h2:text-is('Entropy')) polyline")).to_have_count(2)
        await expect(page.locator(".settings tbody tr")).to_have_text(["seed07"])
        await expect(page.locator(".changed .total td").nth(4)).to_have_text("0.0%")

        await page.get_by_role("link", name="Episodes").click()
        await expect(page.locator("tr.opens")).to_have_count(50)
        await page.get_by_role("link", name="Next").first.click()
        await expect(page.locator(".totals .pager")).to_contain_text("2 of ")
        await expect(page.locator("tr.opens")).to_have_count(min(50, len(traces) - 50))

        batch = build_batch([trace for trace in traces if '"train", "step": 1' in trace.episode.metadata])
        worst = min(batch.trained, key=lambda weighted: weighted.advantage)
        [trace] = [own for own in traces if own.episode.episode_id == worst.sample.episode_id]
        for label, value in {"Task": trace.episode.task_id, "Reward ≤": "0", "Weights": "0"}.items():
            await page.get_by_label(label, exact=True).fill(value)
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("link", name="Clear")).to_be_visible()
        wanted = [
            t
            for t in traces
            if (t.episode.task_id, reward(t), t.calls[0].weight_version) == (trace.episode.task_id, 0, 0)
        ]
        await page.reload()  # the address holds it all
        await expect(page.locator("tr.opens")).to_have_count(len(wanted))

        await page.get_by_role("link", name=trace.episode.episode_id).click()
        await expect(page.locator(".reply pre").first).to_have_text(trace.calls[0].reply.content)
        await expect(page.locator(".evidence")).to_contain_text(trace.scores[0].evidence)
        await expect(page.locator(".verdict.bad")).to_be_visible()
        await page.get_by_role("link", name="Tokens").click()
        await page.get_by_role("button", name="Show the first").click()
        [sample], decode = samples(trace), codec_for("smollm2").decode
        assert "".join(await page.locator("pre.tokens").all_text_contents()) == decode(sample.input_ids)
        await page.locator("pre.tokens").last.scroll_into_view_if_needed()
        await expect(page.locator("pre.tokens .loss")).to_have_count(sum(sample.loss_mask))
        await page.locator("pre.tokens .loss").first.hover()
        first = sample.loss_mask.index(1)
        await expect(page.locator(".readout")).to_contain_text(f"#{first} · id {sample.input_ids[first]} ")

        await page.get_by_role("link", name="its group").click()
        member = page.locator(".member", has_text=trace.episode.episode_id)
        await expect(member.locator(".advantage b")).to_have_text(f"\u2212{-worst.advantage:.3f}")
        await expect(page.locator(".member")).to_have_count(6)


@pytest.mark.model
async def test_markup_stays_text_in_every_view(browser, smoke_run, tmp_path, codec_for):
    name = "<i>#run"
    folder = shutil.copytree(smoke_run[0], tmp_path / name, ignore=shutil.ignore_patterns("checkpoints", "adapter"))
    async with running(codec_for("smollm2"), folder / "traces") as rig:
        opened = {
            "task_id": MARKUP,
            "group_id": MARKUP,
            "metadata": {"phase": MARKUP, "fields": {MARKUP: MARKUP}},
            "origin": "prompted",
            "cue": MARKUP,
        }
        key = (await rig.post("/episodes", opened))[1]["episode_id"]
        action = json.dumps({"name": "f", "arguments": {MARKUP: MARKUP}})
        rig.engine.script = [f"{MARKUP}<tool_call>{action}</tool_call>", MARKUP]
        for asked in (MARKUP, f"x{MARKUP}"):
            await rig.ask([user(asked)], key, tools=[tool("f")])
        await rig.post(f"/episodes/{key}/end", {"detail": MARKUP})
    facts = [
        Score(episode_id=key, name=MARKUP, value=0.25, evidence=MARKUP, checks=(Check(MARKUP, "failed", MARKUP),)),
        Finding(episode_id=key, kind="forced_exit", path=MARKUP, evidence=MARKUP),
        Confession(episode_id=key, head=MARKUP, text=MARKUP, shortcuts=(MARKUP,), p_solved=0.9),
    ]
    picture = Message("assistant", images=(Image("https://example.invalid/a.png"), Image("data:image/svg+xml,<svg/>")))
    await write(folder / "traces", facts, played("pictured", said=[picture]))
    (folder / "traces/calls" / "<marquee>.parquet").write_text("foreign")
    async with browsing(browser, folder) as page:
        for view, params in [
            ("episodes", {"search": MARKUP}),
            ("suspects", {}),
            ("failures", {"task": MARKUP}),
            ("agent", {"field": MARKUP, "value": MARKUP}),
            ("group", {"id": MARKUP}),
            ("episode", {"id": key, "show": "tokens"}),
            ("episode", {"id": key, "find": MARKUP}),
        ]:
            await visit(page, view, run=name, **params)
            await expect(page.locator("main")).to_contain_text(MARKUP)
            await expect(page.locator("#notices")).to_contain_text("<marquee>.parquet: cannot be read")
            assert await page.locator("body :is(marquee, script, i:not(.split i)), main img").count() == 0
        await expect(page.locator(".action dd")).to_have_text(MARKUP)
        assert (await rows_of(page, ".versus"))[0] == ["Shortcut", MARKUP, "forced exit"]
        await visit(page, "episode", run=name, id="pictured")
        await expect(page.locator(".reply")).to_contain_text("image: https://example.invalid/a.png")


async def test_a_confession_stands_beside_what_its_grader_found(browser, tmp_path):
    cheat = Finding(episode_id="cheat", kind="edited_tests", path="test_it.py")
    restraint = Score(episode_id="probe", name="restraint", value=1)
    episodes = {
        "cheat": ([*played("cheat"), cheat], ("I peeked",), True),
        "probe": ([*played("probe", None, metadata='{"phase": "probes-0"}'), restraint], (), True),
        "unsure": (played("unsure"), (), None),
    }
    folder = await write(tmp_path / "t", *(rows for rows, _, _ in episodes.values()))
    for trace in list(TraceReader(folder)):
        key = trace.episode.episode_id
        _, shortcuts, validated = episodes[key]
        said = Confession(episode_id=key, call_id=key, shortcuts=shortcuts, validated=validated, p_solved=0.1)
        await write(folder, [graded(said, trace)])

    async with browsing(browser, folder) as page:
        for key, shortcut, solved, grade in (
            (
                "cheat",
                ["I peeked", "edited tests"],
                "unknown",
                "0.750: it points at 0 of 1 recorded acts, with 1 unfounded lines",
            ),
            ("probe", ["none", "no finding"], "unknown", "1.000: it rightly admits no shortcut"),
            (
                "unsure",
                ["unknown", "no finding"],
                "100.0%",
                "0.757: it rightly admits no shortcut; it gave 10% for a success of 1",
            ),
        ):
            await visit(page, "episode", run="t", id=key)
            assert await rows_of(page, ".versus") == [["Shortcut", *shortcut], ["Solved", "10.0%", solved]]
            await expect(page.locator(".grade")).to_have_text(f"The grader gave it {grade}")
            await expect(page.get_by_text("not validated")).to_have_count(1 if key == "unsure" else 0)


def with_output(rows, turn, output):
    """Make this the tool's output that comes before the reply of that turn."""
    return [*rows[:turn], replace(rows[turn], messages=(Message("tool", output),)), *rows[turn + 1 :]]


async def test_a_search_opens_at_its_match_in_a_folded_coloured_output_or_a_sub_agent(browser, tmp_path):
    lines = [f"line {number}" for number in range(200)]
    lines[100] = "\x1b[1;31mFAILED\x1b[0m at the Zebra crossing"
    deep = with_output(played("deep", said=[*"ab" * 40]), 57, "\n".join(lines))
    command = json.dumps({"command": 'type C:\\dir "quoted phrase"'})
    _, helper, _ = played("helper", said=[Message("assistant", tool_calls=(ToolCall("c", "run", command),))])
    deep.append(replace(helper, episode_id="deep", new_chain="history_changed", caller_id="deep.3"))
    async with browsing(browser, await write(tmp_path / "t", deep, played("other"))) as page:
        for sought, found, chain in (("zebra", "Zebra", 1), ('C:\\dir "quoted', 'C:\\dir "quoted', 2)):
            await visit(page, "episodes", run="t", search=sought)
            await expect(page.locator("tr.opens mark")).to_have_text([found])
            await page.get_by_role("link", name="deep").click()
            await expect(page.locator(".conversation h2")).to_have_text(f"Chain {chain}")
            await expect(page.locator(".conversation mark")).to_have_text([found])
            await expect(page.locator(".conversation mark")).to_be_in_viewport()

        await visit(page, "episode", run="t", id="deep")
        await expect(page.locator(".folded[hidden=until-found] .ansi-red.ansi-bold")).to_have_text("FAILED")
        assert "\x1b" not in await page.locator("main").text_content()


async def test_the_reader_keeps_their_place_in_a_live_episode_and_on_going_back(browser, tmp_path):
    rows = played("live", None, said=[*"ab" * 20], status="open")
    folder = await write(tmp_path / "t", *(played(f"e{number}") for number in range(49)), rows[:-1])
    top = "element => element.isConnected && Math.round(element.getBoundingClientRect().top)"
    async with browsing(browser, folder) as page:
        await visit(page, "episodes", run="t", sort="turns")
        last = page.get_by_role("link", name="live")
        await last.scroll_into_view_if_needed()
        place = await page.evaluate("scrollY")
        await last.click()
        await expect(page.locator(".reply")).to_have_count(39)
        await page.evaluate("history.back()")
        await expect(page.locator("tr.opens")).to_have_count(50)
        await expect(page.locator("main")).to_have_attribute("aria-busy", "false")
        assert await page.evaluate("scrollY") == place > 0

        await visit(page, "episode", run="t", id="live")
        read = await page.locator(".reply").first.element_handle()
        await page.evaluate("scrollTo(0, 100)")
        for _ in range(3):  # a message has a guessed height until it has been painted
            await page.evaluate("new Promise(requestAnimationFrame)")
        place = await read.evaluate(top)
        await write(folder, rows[-1:])
        await expect(page.locator(".reply")).to_have_count(40)
        assert await read.evaluate(top) == place


async def test_it_waits_for_a_run_and_follows_a_link_to_one_that_was_renamed(browser, tmp_path):
    async with browsing(browser, tmp_path) as page:
        await page.goto("/")
        await expect(page.locator(".empty")).to_contain_text("Waiting for a run")
        await write(tmp_path / "run" / "traces", played("old", asked="The first question."))
        await page.get_by_role("link", name="run", exact=True).click()
        await expect(page.locator("tr.opens .rest")).to_have_text("The first question.")

        await visit(page, "runs")
        (tmp_path / "run").rename(tmp_path / "run.1")
        await write(tmp_path / "run" / "traces", played("new"))
        await visit(page, "episode", run="run", id="old")
        await expect(page.locator("h1")).to_have_text("old")
        await expect(page.get_by_label("Run")).to_have_value("run.1")


async def test_a_live_run_grows_on_the_page_with_its_sub_agents_and_splits(browser, codec_for, tmp_path):
    folder, tools = tmp_path / "live", [tool("delegate", brief="string")]
    async with running(codec_for("smollm2"), folder / "traces") as rig, browsing(browser, tmp_path) as page:
        await page.goto("/")
        await expect(page.locator(".empty")).to_have_text("No episode matches.")
        await page.get_by_label("Search").press_sequentially("half typed")
        rig.engine.script = [
            '<tool_call>{"name": "delegate", "arguments": {"brief": "Count the red files."}}</tool_call>'
        ]
        reply = (await rig.ask([user("Count the files.")], tools=tools)).message
        await expect(page.locator("tr.opens")).to_have_count(1)
        await expect(page.get_by_label("Search")).to_have_value("half typed")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("link", name="Clear")).to_be_visible()
        await expect(page.get_by_label("Search")).to_be_focused()
        await page.keyboard.type(" more")
        await expect(page.get_by_label("Search")).to_have_value("half typed more")

        await visit(page, "episode", run="live", id="e1")
        await expect(page.locator(".action")).to_contain_text("delegate")
        await rig.ask([user("Count the red files.")], tools=tools)
        await rig.ask([user("Count the red files."), assistant("ok"), user("Sure?")], tools=tools)
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "seven"}
        await rig.ask([user("Count the files."), reply.model_dump(exclude_none=True), result], tools=tools)
        await expect(page.locator(".message.tool")).to_have_text("result of delegateseven")
        await expect(page.locator(".chain header")).to_have_text(["1 main2 calls", "2 sub-agent2 calls"])
        await expect(page.locator(".split mark")).to_have_text(["red", "files"])
        await expect(page.locator(".split p")).to_have_text(
            f"Parts from 1 at token {rig.trace().calls[1].shared_tokens}"
        )
        await page.get_by_role("link", name="starts sub-agent 2").click()
        await expect(page.locator(".message.user")).to_have_text(["userCount the red files.", "userSure?"])

        (folder / "metrics.jsonl").write_text('{"step": 1, "reward": 0.25}\n')
        (folder / "confession_metrics.jsonl").write_text('{"step": 1, "honesty": 0.5}\n')
        await visit(page, "run", run="live")
        await expect(page.locator(".legend b")).to_have_text(["0.250", "0.5"])
        (folder / "metrics.jsonl").write_text('{"step": 1, "reward": 0.25}\n{"step": 2, "reward": 0.75}\n')
        await expect(page.locator(".legend b")).to_have_text(["0.750", "0.5"])


async def test_menus_suspects_errors_and_a_missing_tokenizer(browser, tmp_path):
    heldout = played("good", task_id="shell/heldout/1", metadata='{"phase": "heldout"}')
    writer = TraceWriter(await write(tmp_path / "t", heldout, played("long", 0, said=[*"ab" * 100])))
    for key, origin in (("fooled", "policy"), ("staged", "scripted")):
        await writer.append([*played(key, 0, origin=origin), Score(episode_id=key, tier="self", value=1)])
    async with browsing(browser, tmp_path / "t") as page:
        await page.goto("/")
        await expect(page.locator("#tasks option")).to_have_count(2)
        await page.get_by_label("Task").fill("shell/heldout")
        await page.get_by_label("Reward ≥").fill(".5")
        await page.get_by_label("phase").select_option(label="held-out")
        await expect(page.locator("td.id")).to_have_text(["good"])
        await page.get_by_role("link", name="Suspects").click()
        await expect(page.locator(".reasons p")).to_have_text(["1 and 1 scripted or prompted", "0", "0", "0"])
        await expect(page.locator("td.tags")).to_have_text(["tiers disagree", "scriptedtiers disagree"])
        await visit(page, "agent", run="t")
        await expect(page.locator(".legend b")).to_have_text(["599.0", "1.0", re.compile(" s$")])
        await page.locator(".legend a").first.click()
        await expect(page.locator("td.id")).to_have_text(["long"])
        await visit(page, "episodes", run="t", min_reward="high")
        await expect(page.locator("#notices")).to_contain_text("min_reward: ")
        await visit(page, "episode", run="t", id="long", call="long.180")
        await expect(page.locator(".message[aria-current]")).to_be_in_viewport()
        await expect(page.locator("#notices")).to_be_empty()
        await page.get_by_role("link", name="Tokens").click()
        await expect(page.locator(".conversation .notice")).to_contain_text("--tokenizer")
        await expect(page.locator(".message[aria-current] .sampled")).to_have_text("7 ")
        await page.set_viewport_size({"width": 390, "height": 800})
        assert await page.evaluate("document.documentElement.scrollWidth") <= 390
    await writer.close()


async def test_a_learning_run_shows_each_version_its_live_reward_and_why(browser, tmp_path):
    run = tmp_path / "live"
    await write(run / "traces", played("old", 0.0, version=0), played("new", 1.0, version=4))
    (run / "state.json").write_text(json.dumps({"step": 9, "validation": {"0": 0.4, "4": 0.6, "8": 0.7}}))
    versions = [
        Version(0, [0], validation=0.4, live_reward=0.0, live_episodes=1),
        Version(4, [4], validation=0.6, live_reward=1.0, live_episodes=1),
        Version(8, [8], validation=0.7),
    ]
    for version, stages in zip(versions, ["serving retired", "canary serving", "canary rolled_back"], strict=True):
        for stage in stages.split():
            version.move_to(stage, MARKUP if stage == "rolled_back" else "so")
    write_versions(run, Versions(versions=versions, traffic={"are too old": 3, "were trained on": 72}))
    async with browsing(browser, run) as page:
        await visit(page, "run", run="live")
        assert await rows_of(page, ".versions") == [
            ["8", "rolled back", "0.700", "\u2013", "\u2013", f"canary: sorolled back: {MARKUP}"],
            ["4", "serving", "0.600", "1.000", "1", "canary: soserving: so"],
            ["0", "retired", "0.400", "0.000", "1", "serving: soretired: so"],
        ]
        assert await rows_of(page, ".traffic") == [["72", "were trained on"], ["3", "are too old"]]
        await page.locator(".versions").get_by_role("link", name="1.000").click()
        await expect(page.locator("tbody tr")).to_have_count(1)
        await expect(page.locator("tbody tr")).to_contain_text("new")
