// The address decides the view. Each view asks for its data again and again, so that it follows a live run.
//
// A view is a function (main, params, context). It sets up `main`, and returns the function that draws its data.

import { agent } from "./agent.js";
import { changes } from "./changes.js";
import { fill, get, go, h, href, menu, Refusal } from "./dom.js";
import { episode } from "./episode.js";
import { episodes, suspects } from "./episodes.js";
import { failures } from "./failures.js";
import { group, pair } from "./members.js";
import { run } from "./run.js";
import { firstView, runs } from "./runs.js";

const VIEWS = { runs, run, changes, pair, episodes, suspects, failures, agent, episode, group };
const TABS = {
  run: "Overview",
  changes: "Changes",
  episodes: "Episodes",
  failures: "Failures",
  suspects: "Suspects",
  agent: "Agent",
};
const TAB_OF = { pair: "changes", episode: "episodes", group: "episodes" };
const POLL_MS = 2000;
const BUSY_POLL_MS = 20;

const [bar, notices, main] = ["bar", "notices", "view"].map((id) => document.getElementById(id));
const scrollPositions = new Map(); // by history entry
let entry, following;

function drawBar(name, params, known) {
  const brand = h("a.brand", { href: "#/runs" }, h("img", { src: "icon.svg", alt: "" }), "rolltap");
  const here = known.runs.find((other) => other.name === params.run);
  if (!here) return fill(bar, brand);

  const current = TAB_OF[name] ?? name;
  const names = known.runs.map((other) => [other.name, other.name]);
  const chooser = menu("Run", names, here.name, (chosen) => go(current, { run: chosen }));
  const tabs = Object.entries(TABS)
    .filter(([view]) => view !== "run" || firstView(here) === "run")
    .map(([view, label]) => {
      const attributes = { href: href(view, { run: here.name }), "aria-current": view === current && "page" };
      return h("a", attributes, label);
    });
  fill(bar, brand, chooser, h("nav", tabs));
}

function drawProblems(problems = []) {
  if (!problems.length) return fill(notices);
  const files = problems.length === 1 ? "1 file is" : `${problems.length} files are`;
  const summary = h("summary", `${files} damaged or foreign. The rest is shown.`);
  const lines = problems.map((line) => h("p", line));
  fill(notices, h("details.notice", { open: problems.length < 4 }, summary, lines));
}

function address() {
  const [, name = "", search = ""] = location.hash.match(/^#\/([a-z]*)\??(.*)$/s) ?? [];
  return [name, Object.fromEntries(new URLSearchParams(search))];
}

/** Notes how far the last history entry was scrolled. Returns that for this one, if the user has been here before. */
function enterHistoryEntry() {
  scrollPositions.set(entry, scrollY);
  entry = history.state ?? `${Date.now()}.${scrollPositions.size}`;
  history.replaceState(entry, "");
  return scrollPositions.get(entry);
}

async function openView(signal, returning) {
  const known = await get("runs", {}, signal);
  if (!Object.hasOwn(VIEWS, address()[0])) {
    const home = known.runs.find((other) => other.name === known.home);
    history.replaceState(entry, "", home ? href(firstView(home), { run: home.name }) : "#/runs");
  }
  const [name, params] = address();
  drawBar(name, params, known);
  document.title = [params.id, name, params.run, "rolltap"].filter(Boolean).join(" · ");

  const place = JSON.stringify([name, params.run, params.id, params.page]);
  const moved = main.dataset.place !== place;
  const runNamed = (wanted) => known.runs.find((other) => other.name === wanted);
  const draw = await VIEWS[name](main, params, { runs: known.runs, runNamed, signal, moved, returning });
  if (moved) scrollTo(0, 0);
  main.dataset.place = place;
  return { name, params, draw };
}

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function follow() {
  following?.abort();
  following = new AbortController();
  const { signal } = following;
  let scrollTarget = enterHistoryEntry();
  let view, drawn;
  main.ariaBusy = "true";

  /** Returns whether the server has more work to do on this view. */
  async function refresh() {
    view ??= await openView(signal, scrollTarget != null);
    const data = await get(view.name, { ...view.params, fill: drawn && 1 }, signal);
    if (data.moved_to) {
      location.replace(href(view.name, { ...view.params, run: data.moved_to }));
      return false;
    }
    const text = JSON.stringify(data);
    if (text !== drawn) {
      drawProblems(data.problems);
      await view.draw(data);
      drawn = text;
    }
    if (scrollTarget != null && !signal.aborted) {
      scrollTo(0, scrollTarget);
      if (!data.more || scrollY >= scrollTarget - 1) scrollTarget = null;
    }
    if (!signal.aborted) main.ariaBusy = String(Boolean(data.more));
    return data.more;
  }

  while (!signal.aborted) {
    let more = false;
    try {
      if (!document.hidden || !drawn) more = await refresh();
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof Refusal)) throw error;
      fill(notices, h("p.notice.bad", error.message));
      if (drawn) drawn = "stale";
      else main.querySelector(".results")?.replaceChildren();
      main.ariaBusy = "false";
    }
    await pause(more ? BUSY_POLL_MS : POLL_MS);
  }
}

history.scrollRestoration = "manual";
addEventListener("hashchange", follow);
follow();
