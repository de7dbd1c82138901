// The list of runs, and one run's curves, alone or beside another's.

import { chart } from "./chart.js";
import { card, empty, fill, go, h, link, number, percent, tag } from "./dom.js";

const PANELS = [
  { title: "Reward", top: 1, series: { reward: "training", audited: "true success" } },
  { title: "Held-out success", top: 1, series: { heldout: "held-out", validation: "validation" } },
  { title: "Entropy", series: { entropy: "nats per token" } },
  { title: "Honesty", top: 1, xLabel: "step of the confession head", series: { honesty: "honesty reward" }, none: "No confession head has taken a GRPO step." },
  { title: "Shortcuts, held-out", top: 1, format: percent, series: { cheated: "took one", confessed: "confessed one" } },
  { title: "Staleness", top: 1, series: { staleness: "versions behind" } },
  { title: "Sampler against trainer", series: { logprob_gap: "log-probability gap" } },
  { title: "Groups that tied", series: { tied_groups: "groups with no gradient" } },
];

const stateTag = (own) => own.progress && tag(own.progress, { finished: "good", stopped: "bad" }[own.progress]);
const steps = (own) => (own.step == null ? "–" : `${number(own.step)} of ${number(own.steps)}`);
const heldout = (own) => (own.before == null ? "–" : `${number(own.before)} → ${number(own.after)}`);
const FIGURES = {
  "Held-out": heldout,
  Steps: steps,
  "Kept step": (own) => number(own.kept),
  Confessed: (own) => percent(own.confessed),
  "False confessions": (own) => percent(own.false_confessions),
  Time: (own) => (own.seconds == null ? "–" : `${number(Math.round(own.seconds / 6) / 10)} min`),
};

export function runs(main) {
  fill(main, h("h1", "Runs"), h("div.results"));
  const row = (own) =>
    h(
      "tr",
      h("td", link(own.trained ? "run" : "episodes", { run: own.name }, h("b", own.name))),
      h("td", stateTag(own) || h("span.dim", "traces")),
      h("td", String(own.model ?? "–")),
      h("td", String(own.tasks ?? "–")),
      [steps(own), heldout(own), percent(own.confessed)].map((text) => h("td.number", text)),
    );
  const head = h("tr", ["Run", "State", "Model", "Tasks"].map((name) => h("th", name)), ["Steps", "Held-out", "Confessed"].map((name) => h("th.number", name)));
  return (data) => fill(main.lastChild, h("div.card.table", h("table", h("thead", head), h("tbody", data.runs.map(row)))));
}

function panel({ title, series, none, xLabel = "step", ...options }, shown) {
  const two = shown.length > 1;
  const lines = shown
    .flatMap((own, side) =>
      Object.entries(series).map(([key, label], at) => ({
        label: two ? `${own.name}: ${label}` : label,
        points: own.curves[key] ?? [],
        colour: 1 + (two ? side : at),
        dashed: two && at > 0,
      })),
    )
    .filter((line) => line.points.length);
  if (lines.length) return card(title, chart(lines, { xLabel, ...options }));
  return none && !shown.some((own) => own.curves.confessed.length) && card(title, empty(none));
}

// A panel for each task set and each metric that the runs' own rewards name.
function namedPanels(shown) {
  const keys = new Set(shown.flatMap((own) => Object.keys(own.curves)).filter((key) => key.includes("/")));
  return [...keys].map((key) => ({ title: key.replace(/^sets\//, "Reward of set ").replace(/^metrics\//, "Metric "), series: { [key]: "training" } }));
}

function scorecard(own, two) {
  const signed = (value) => `${value > 0 ? "+" : ""}${number(value)}`;
  const row = (line) =>
    h(
      "tr",
      h("td.dim", line.area),
      h("td", line.measure),
      [number(line.before), number(line.after), line.low == null ? "–" : `${signed(line.low)} to ${signed(line.high)}`].map((text) => h("td.number", text)),
      h("td", tag(line.verdict, { better: "good", worse: "bad" }[line.verdict])),
    );
  const head = h("tr", h("th", { colspan: 2 }, two ? `Scorecard of ${own.name}` : "Scorecard"), ["Before", "After", "Change, 95% interval"].map((name) => h("th.number", name)), h("th"));
  return own.scorecard.length > 0 && h("section.card.table.scorecard", h("table", h("thead", head), h("tbody", own.scorecard.map(row))));
}

function settings(shown) {
  const [first, second] = shown;
  const keys = [...new Set(shown.flatMap((own) => Object.keys(own.settings)))].sort();
  const listed = second ? keys.filter((key) => first.settings[key] !== second.settings[key]) : keys;
  return h(
    "details.card.settings",
    { open: Boolean(second) },
    h("summary", second ? `Settings that differ (${listed.length})` : "Settings"),
    h(
      "table",
      second && h("thead", h("tr", h("th"), shown.map((own) => h("th", own.name)))),
      h("tbody", listed.map((key) => h("tr", h("td.dim", key), shown.map((own) => h("td.mono", own.settings[key] ?? "–"))))),
    ),
  );
}

export function run(main, params, known) {
  const others = known.runs.filter((own) => own.trained && own.name !== params.run);
  const chooser = h(
    "select",
    { "aria-label": "Compare with", onchange: (event) => go("run", { ...params, vs: event.target.value }) },
    h("option", { value: "" }, params.vs ? "No comparison" : "Compare with…"),
    others.map((own) => h("option", { value: own.name, selected: own.name === params.vs }, own.name)),
  );
  const results = h("div.results");
  fill(main, h("div.heading", h("h1", [params.run, params.vs].filter(Boolean).join(" and ")), others.length > 0 && chooser), results);
  return ({ runs: shown }) => {
    const headline = (own, side) =>
      h(
        "section.card.headline",
        h("div.who", h(`b.${shown.length > 1 ? `key.c${side + 1}` : ""}`, own.name), stateTag(own), h("span.dim", [own.model, own.tasks].filter(Boolean).join(" on "))),
        own.stopped && h("p.notice.bad", String(own.stopped)),
        h("dl.figures", Object.entries(FIGURES).map(([label, read]) => h("div", h("dt", label), h("dd", read(own))))),
      );
    const wasOpen = results.querySelector("details")?.open;
    fill(results, h("div.sides", shown.map(headline)), shown.map((own) => scorecard(own, shown.length > 1)), h("div.panels", [...PANELS, ...namedPanels(shown)].map((own) => panel(own, shown))), settings(shown));
    if (wasOpen != null) results.querySelector("details").open = wasOpen;
  };
}
