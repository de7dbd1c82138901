// The address decides the view. Each view asks for its data again and again, so that it follows a live run.

import { fill, get, go, h, href } from "./dom.js";
import { episode } from "./episode.js";
import { episodes, suspects } from "./episodes.js";
import { failures } from "./failures.js";
import { group } from "./group.js";
import { run, runs } from "./runs.js";

const VIEWS = { runs, run, episodes, suspects, failures, episode, group };
const TABS = { run: "Curves", episodes: "Episodes", suspects: "Suspects", failures: "Failures" };
const POLL_MS = 2000;
const [bar, notices, main] = ["bar", "notices", "view"].map((id) => document.getElementById(id));
let current;

function drawBar(name, params, known) {
  const here = known.runs.find((own) => own.name === params.run);
  const tab = name in TABS ? name : "episodes";
  const tabs = Object.entries(TABS).filter(([view]) => here && (view !== "run" || here.trained));
  fill(
    bar,
    h("a.brand", { href: "#/runs" }, h("img", { src: "icon.svg", alt: "" }), "rolltap"),
    here &&
      h(
        "select",
        { "aria-label": "Run", onchange: (event) => go(tab, { run: event.target.value }) },
        known.runs.map((own) => h("option", { value: own.name, selected: own === here }, own.name)),
      ),
    h(
      "nav",
      tabs.map(([view, label]) =>
        h("a", { href: href(view, { run: here.name }), "aria-current": view === tab && "page" }, label),
      ),
    ),
  );
}

function drawNotices(problems = [], error = null) {
  const files = problems.length === 1 ? "1 file is damaged or foreign" : `${problems.length} files are damaged or foreign`;
  fill(
    notices,
    error && h("p.notice.bad", error),
    problems.length > 0 &&
      h("details.notice", { open: problems.length < 4 }, h("summary", `${files}. The rest is shown.`), problems.map((line) => h("p", line))),
  );
}

function address() {
  const [, name = "", search = ""] = location.hash.match(/^#\/([a-z]*)\??(.*)$/s) ?? [];
  return [name, Object.fromEntries(new URLSearchParams(search))];
}

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function show() {
  current?.abort();
  const { signal } = (current = new AbortController());
  let [name, params] = address();
  let draw, shown, failed;
  for (let more = false; !signal.aborted; await pause(more ? 20 : POLL_MS)) {
    if (document.hidden && shown) continue;
    try {
      if (!draw) {
        const known = JSON.parse(await get("runs", {}, signal));
        if (!Object.hasOwn(VIEWS, name)) {
          const [only, other] = known.runs;
          history.replaceState(null, "", other || !only ? "#/runs" : href(only.trained ? "run" : "episodes", { run: only.name }));
          [name, params] = address();
        }
        drawBar(name, params, known);
        document.title = [params.id, name, params.run, "rolltap"].filter(Boolean).join(" · ");
        const place = JSON.stringify([name, params.run, params.id, params.page]);
        const moved = main.dataset.place !== place;
        draw = VIEWS[name](main, params, { ...known, signal, moved });
        if (moved) scrollTo(0, 0);
        main.dataset.place = place;
      }
      const text = await get(name, { ...params, fill: shown && name !== "failures" ? 1 : null }, signal);
      if (text !== shown || failed) {
        const data = JSON.parse(text);
        more = data.more;
        drawNotices(data.problems);
        await draw(data);
        [shown, failed] = [text, false];
      }
    } catch (error) {
      if (signal.aborted) return;
      const offline = error instanceof TypeError && /fetch|load failed/i.test(error.message);
      if (!offline && !(error instanceof RangeError)) throw error;
      drawNotices([], offline ? "The viewer does not answer. Is `rolltap view` still running?" : error.message);
      if (!shown) main.querySelector(".results")?.replaceChildren();
      [more, failed] = [false, true];
    }
  }
}

addEventListener("hashchange", show);
show();
