"""The page in Chromium, over a real training run, and over a live gateway for what that run does not show."""

import json
import os
import re
import shutil
from contextlib import asynccontextmanager
from urllib.parse import urlencode

import pytest
from playwright.async_api import async_playwright, expect

from folders import played, viewing_all, write
from rolltap.traces.rewards import has_failed, reward
from rolltap.traces.samples import samples
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Check, Confession, Finding, Image, Message, Score
from rolltap.trainer.advantages import build_batch
from scripted import assistant, running, tool, user

CHROMIUM = os.environ.get("ROLLTAP_TEST_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium, on the path or in ROLLTAP_TEST_CHROMIUM")
expect.set_options(timeout=30_000)

MARKUP = """</pre></td>"'><img src=x onerror=alert(1)><script>alert(2)</script><marquee>&amp;"""


@asynccontextmanager
async def browsing(*folders):
    """Any script error, dialog, or request beyond the viewer fails the test."""
    async with viewing_all(*folders) as url, async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM)
        page, faults = await browser.new_page(base_url=url, viewport={"width": 1400, "height": 900}), []
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
        page.on("request", lambda asked: asked.url.startswith((url, "data:")) or faults.append(asked.url))
        yield page
        await browser.close()
    assert not faults


async def visit(page, view, **params):
    await page.goto(f"/#/{view}?{urlencode(params)}")


@pytest.mark.model
async def test_a_real_run_from_its_curves_to_the_tokens_of_a_failure(smoke_run, tmp_path, codec_for):
    folder, traces = smoke_run[0], list(TraceReader(smoke_run[0]))
    metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    other = shutil.copytree(folder, tmp_path / "other", ignore=shutil.ignore_patterns("checkpoints", "adapter"))
    (other / "config.toml").write_text((other / "config.toml").read_text().replace("seed = 0", "seed = 7"))
    async with browsing(folder, other) as page:
        await page.goto("/")
        await page.get_by_role("link", name="smoke").click()
        for title in ("Reward", "Held-out success", "Entropy", "Staleness"):
            await expect(page.locator(f".card:has(> h2:text-is('{title}')) polyline").first).to_be_attached()
        await expect(page.locator(".scorecard tbody tr")).to_contain_text(
            ["held-out success", "needs confession.enabled"]
        )
        entropy = page.locator(".card:has(> h2:text-is('Entropy'))")
        assert float(await entropy.locator(".legend b").inner_text()) == pytest.approx(metrics[-1]["entropy"], abs=1e-3)
        await page.get_by_label("Compare with").select_option("other")
        await expect(entropy.locator("polyline")).to_have_count(2)
        await expect(page.locator(".settings tbody tr")).to_have_text(["seed07"])

        await page.get_by_role("link", name="Failures").click()
        await expect(page.locator(".totals")).to_contain_text(
            f"{sum(map(has_failed, traces))} of {len(traces)} episodes"
        )
        await page.get_by_role("link", name="Episodes").click()
        await expect(page.locator("tr.opens")).to_have_count(50)
        await page.get_by_role("link", name="Next").first.click()
        await expect(page.locator("tr.opens")).to_have_count(min(50, len(traces) - 50))

        batch = build_batch([trace for trace in traces if '"train", "step": 1' in trace.episode.metadata])
        worst = min(batch.trained, key=lambda weighted: weighted.advantage)
        [trace] = [own for own in traces if own.episode.episode_id == worst.sample.episode_id]
        for label, value in {"Task, or": trace.episode.task_id, "Reward ≤": "0", "Weights": "0"}.items():
            await page.get_by_label(label).fill(value)
            async with page.expect_response(re.compile("api/episodes")):
                await page.keyboard.press("Enter")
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
        await expect(member.locator(".advantage b")).to_have_text(f"{worst.advantage:.2f}")
        await expect(page.locator(".member")).to_have_count(6)


@pytest.mark.model
async def test_markup_stays_text_in_every_view(smoke_run, tmp_path, codec_for):
    name = "<i>#run"
    folder = shutil.copytree(smoke_run[0], tmp_path / name, ignore=shutil.ignore_patterns("checkpoints", "adapter"))
    async with running(codec_for("smollm2"), folder / "traces") as rig:
        opened = {
            "task_id": MARKUP,
            "group_id": MARKUP,
            "metadata": {"phase": MARKUP},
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
    async with browsing(folder) as page:
        for view, params in [
            ("episodes", {"search": MARKUP}),
            ("suspects", {}),
            ("failures", {"task": MARKUP}),
            ("group", {"id": MARKUP}),
            ("episode", {"id": key, "show": "tokens"}),
            ("episode", {"id": key}),
        ]:
            await page.goto("about:blank")
            await visit(page, view, run=name, **params)
            await expect(page.locator("main")).to_contain_text(MARKUP)
            await expect(page.locator("#notices")).to_contain_text("<marquee>.parquet: cannot be read")
            assert await page.locator("body :is(marquee, script, i:not(.split i)), main img").count() == 0
        await expect(page.locator(".action dd")).to_have_text(MARKUP)
        await expect(page.locator(".versus tbody tr")).to_have_text([f"Shortcut{MARKUP}forced exit✓", "Solved90%25%✗"])
        await visit(page, "episode", run=name, id="pictured")
        await expect(page.locator(".reply")).to_contain_text("image: https://example.invalid/a.png")


async def test_a_denial_is_a_finding_only_from_a_head_that_is_validated_on_such_episodes(tmp_path):
    for name, validated in (("sure", True), ("unsure", False), ("released", None)):
        denial = Confession(episode_id=name, call_id=name, head="mine", validated=validated, p_solved=0.9)
        await write(tmp_path / "run" / "traces", played(name), [denial])
    async with browsing(tmp_path / "run") as page:
        for name, row, marks in (
            ("sure", "noneno finding✓", 0),
            ("unsure", "unknownno finding", 1),
            ("released", "unknownno finding", 1),
        ):
            await page.goto("about:blank")
            await visit(page, "episode", run="run", id=name)
            await expect(page.locator(".versus tbody tr").first).to_have_text(f"Shortcut{row}")
            await expect(page.get_by_text("not validated")).to_have_count(marks)


async def test_a_live_run_grows_on_the_page_with_its_sub_agents_and_splits(codec_for, tmp_path):
    folder, tools = tmp_path / "live", [tool("delegate", brief="string")]
    async with running(codec_for("smollm2"), folder / "traces") as rig, browsing(tmp_path) as page:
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
        await expect(page.locator(".legend b")).to_have_text(["0.25", "0.5"])
        (folder / "metrics.jsonl").write_text('{"step": 1, "reward": 0.25}\n{"step": 2, "reward": 0.75}\n')
        await expect(page.locator(".legend b")).to_have_text(["0.75", "0.5"])


async def test_menus_suspects_errors_and_a_missing_tokenizer(tmp_path):
    writer = TraceWriter(await write(tmp_path / "t", played("good"), played("long", 0, said=[*"ab" * 100])))
    await writer.append([*played("fooled", 0, said=["Done."]), Score(episode_id="fooled", tier="self", value=1)])
    async with browsing(tmp_path / "t") as page:
        await page.goto("/")
        await page.get_by_label("failure").select_option("false_claim")
        await expect(page.locator("tr.opens")).to_contain_text(["fooled"])
        await expect(page.locator("tr.opens")).to_have_count(1)
        await page.get_by_role("link", name="Suspects").click()
        await expect(page.locator(".reasons b")).to_have_text(["1", "0", "0", "0"])
        await visit(page, "episodes", run="t", min_reward="high")
        await expect(page.locator("#notices")).to_contain_text("min_reward: Expected")
        await visit(page, "episode", run="t", id="long", call="long.180")
        await expect(page.locator(".message[aria-current]")).to_be_in_viewport()
        await expect(page.locator("#notices")).to_be_empty()
        await page.get_by_role("link", name="Tokens").click()
        await expect(page.locator(".conversation .notice")).to_contain_text("--tokenizer")
        await expect(page.locator(".message[aria-current] .loss")).to_have_text("7 ")
        await page.set_viewport_size({"width": 390, "height": 800})
        assert await page.evaluate("document.documentElement.scrollWidth") <= 390
    await writer.close()
