"""The viewer's page in a real browser. Firefox is tested only by `make test-firefox`."""

import os
import shutil
from contextlib import asynccontextmanager
from urllib.parse import urlencode

import pytest
from playwright.async_api import async_playwright, expect

from folders import viewing_all

PROGRAMS = {
    "chromium": os.environ.get("ROLLTAP_TEST_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome"),
    "firefox": shutil.which(os.environ.get("ROLLTAP_TEST_FIREFOX", "")),
}
PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)

each_browser = pytest.mark.parametrize(
    "browser",
    [
        pytest.param(name, marks=pytest.mark.skipif(not program, reason=f"name {name} in ROLLTAP_TEST_{name.upper()}"))
        for name, program in PROGRAMS.items()
    ],
)


@asynccontextmanager
async def browsing(browser, *folders):
    """Any script error, dialog, or request beyond the viewer fails the test."""
    async with viewing_all(*folders) as url, async_playwright() as playwright:
        channel = "moz-firefox" if browser == "firefox" else None  # Mozilla's own build, and not Playwright's
        launched = await playwright[browser].launch(executable_path=PROGRAMS[browser], channel=channel)
        page = await launched.new_page(base_url=url, viewport={"width": 1400, "height": 900})
        page.set_default_timeout(PATIENCE_MS)
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
        page.on("request", lambda asked: asked.url.startswith((url, "data:")) or faults.append(asked.url))
        try:
            yield page
        finally:
            await launched.close()
            assert not faults


async def follow(page, address):
    """Go to an address, and wait until its view has all its data."""
    if not page.url.startswith("http"):
        await page.goto(f"/{address}")
    else:
        await page.evaluate(
            """(address) => {
              if (location.hash === address) return;
              document.querySelector("main").ariaBusy = "true";
              location.hash = address;
              return new Promise((resolve) => addEventListener("hashchange", () => resolve(), { once: true }));
            }""",
            address,
        )
    await expect(page.locator("main")).to_have_attribute("aria-busy", "false")


async def visit(page, view, **params):
    await follow(page, f"#/{view}?{urlencode(params)}")


async def rows_of(page, selector):
    """Read a table's cells as text."""
    read = "rows => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    return await page.locator(f"{selector} tbody tr").evaluate_all(read)
