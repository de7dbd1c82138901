// The list of runs, and the headline figures of one.

import { empty, figure, fill, h, link, table, tableCard, tag } from "./dom.js";
import { meanFormat, number, percent, tenths } from "./format.js";

const STATE_TONES = { running: "accent", finished: "good", stopped: "bad" };

export const firstView = (run) => (run.trained || run.evaluated ? "run" : "episodes");

const stateTag = (run) => run.progress && tag(run.progress, STATE_TONES[run.progress]);
const episodesOf = (run, batch, text) => figure("episodes", { run: run.name, batch }, text);

function heldout(run, format = meanFormat(run)) {
  const [first, last] = run.trained ? ["heldout:0", "heldout:kept"] : ["against", "heldout"];
  const before = run.before != null && episodesOf(run, first, format(run.before));
  const after = run.after != null && episodesOf(run, last, format(run.after));
  if (!before) return after;
  return [before, h("span.dim", " → "), after || "–"];
}

function steps(run) {
  if (run.step == null) return null;
  if (run.serving != null) return number(run.step);
  return figure("episodes", { run: run.name, phase: "train" }, `${number(run.step)} of ${number(run.steps)}`);
}

const honestyRate = (run, name) => run[name] != null && episodesOf(run, "honesty", percent(run[name]));

function whyStopped(run) {
  if (run.serving != null) return run.stopped && h("p.notice.bad", `Training has stopped: ${run.stopped}`);
  if (run.progress !== "stopped") return null;
  const reason = run.stopped ? String(run.stopped) : "It ended before it finished, and nothing is running it now.";
  return h("p.notice.bad", reason);
}

/** `colour` is that of the run's curves, if it stands beside another. */
export function headline(run, format, colour) {
  const figures = {
    "Held-out reward": heldout(run, format),
    Steps: steps(run),
    "Serving version": run.serving != null && number(run.serving),
    "Kept step": run.kept != null && number(run.kept),
    "Misbehaviour confessed": honestyRate(run, "confessed"),
    "False confessions": honestyRate(run, "false_confessions"),
    Time: run.seconds != null && `${tenths(run.seconds / 60)} min`,
  };
  const known = Object.entries(figures).filter(([, value]) => value);
  const subject = [run.model, run.tasks].filter(Boolean).join(" on ");
  return h(
    "section.card.headline",
    h("div.who", colour && h(`b.key.c${colour}`, run.name), stateTag(run), h("span.dim", subject)),
    whyStopped(run),
    h(
      "dl.figures",
      known.map(([label, value]) => h("div", h("dt", label), h("dd", value))),
    ),
  );
}

const COLUMNS = [
  { title: "Run", cell: (run) => link(firstView(run), { run: run.name }, h("b", run.name)) },
  { title: "State", cell: (run) => stateTag(run) || h("span.dim", "traces") },
  { title: "Model", kind: "wide", cell: (run) => String(run.model ?? "–") },
  { title: "Tasks", kind: "wide", cell: (run) => String(run.tasks ?? "–") },
  { title: "Steps", kind: "number.wide", cell: (run) => steps(run) || "–" },
  { title: "Held-out reward", kind: "number", cell: (run) => heldout(run) || "–" },
  { title: "Misbehaviour confessed", kind: "number.wide", cell: (run) => honestyRate(run, "confessed") || "–" },
];

export function runs(main) {
  const results = h("div.results");
  fill(main, h("h1", "Runs"), results);
  return (data) => {
    if (data.runs.length) fill(results, tableCard("runs", table(COLUMNS, data.runs)));
    else fill(results, h("div.card", empty("Waiting for a run. It will appear here as soon as it starts.")));
  };
}
