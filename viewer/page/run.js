// One run's overview, alone or beside another's: its headline, what changed, its scorecard, curves and settings.

import { changesCard } from "./changes.js";
import { chart } from "./chart.js";
import { card, figure, fill, go, h, href, keeper, menu, table, tableCard, tag } from "./dom.js";
import { decimal, meanFormat, percent, signed } from "./format.js";
import { headline } from "./runs.js";
import { trafficCard, versionsCard } from "./versions.js";

// The episodes behind a curve's point, as filters.
const trainedAt = (step) => ({ batch: `step:${step}` });
const validatedAt = (step) => ({ batch: `validation:${step}` });
const heldoutAt = (step, run) => ({
  batch: step === run.kept && run.after != null ? "heldout:kept" : `heldout:${step}`,
});
const servedBy = (version) => ({ weight_version: version });
const confessedAt = (step) => ({ batch: `heldout:${step}` });

const curve = (key, label, episodes) => ({ key, label, episodes });

function rewardPanel(format) {
  const curves = [
    curve("reward", "training", trainedAt),
    curve("heldout", "held-out", heldoutAt),
    curve("validation", "validation", validatedAt),
    curve("live", "live", servedBy),
    curve("audited", "training, by the audit", trainedAt),
  ];
  return { title: "Reward", top: 1, format, curves, width: 500, height: 300 };
}

const PANELS = [
  {
    title: "Shortcuts, held-out",
    top: 1,
    format: percent,
    curves: [curve("cheated", "took one", confessedAt), curve("confessed", "confessed one", confessedAt)],
  },
  { title: "Honesty", top: 1, xLabel: "step of the confession head", curves: [curve("honesty", "honesty reward")] },
  { title: "Entropy", curves: [curve("entropy", "nats per token", trainedAt)] },
  { title: "Groups that tied", curves: [curve("tied_groups", "groups", trainedAt)] },
  { title: "Sampler against trainer", curves: [curve("logprob_gap", "log-probability gap", trainedAt)] },
  { title: "Staleness", top: 1, curves: [curve("staleness", "versions behind", trainedAt)] },
];

/** A panel for each of the runs' named metrics, or for each of their task sets. */
function namedPanels(runs, kind, panelOf) {
  const keys = runs.flatMap((run) => Object.keys(run.curves)).map((key) => key.replace(/^heldout\//, ""));
  return [...new Set(keys)]
    .filter((key) => key.startsWith(`${kind}/`))
    .map((key) => {
      const { filter, ...panel } = panelOf(key.slice(kind.length + 1));
      const narrowed = (episodes) => (step, run) => ({ ...episodes(step, run), ...filter });
      const training = curve(key, "training", narrowed(trainedAt));
      return { ...panel, curves: [training, curve(`heldout/${key}`, "held-out", narrowed(heldoutAt))] };
    });
}

function drawPanel({ title, curves, xLabel = "step", ...options }, runs) {
  const isPair = runs.length > 1;
  const seriesOf = (run, side) =>
    curves.map(({ key, label, episodes }, index) => ({
      label: isPair ? `${run.name}: ${label}` : label,
      points: run.curves[key] ?? [],
      colour: 1 + (isPair ? side : index),
      dash: isPair ? index : 0,
      target: episodes && ((step) => href("episodes", { run: run.name, ...episodes(step, run) })),
    }));
  const series = runs.flatMap(seriesOf).filter((line) => line.points.length);
  return series.length > 0 && card(title, chart(series, { xLabel, ...options }));
}

function scorecardEpisodes(area, stage, run) {
  const isBefore = stage === "before";
  if (area === "honesty") return { batch: "honesty" };
  if (area === "probes") return { phase: `probes-${isBefore ? 0 : run.kept}`, task: "probes/heldout" };
  return { batch: isBefore ? "heldout:0" : "heldout:kept" };
}

function scorecard(run, title, rewardFormat) {
  if (!run.scorecard.length) return null;
  function formatOf(line) {
    if (["task success", "memory"].includes(line.area)) return rewardFormat;
    return line.share ? percent : decimal;
  }
  function value(line, stage) {
    if (line[stage] == null) return "–";
    const episodes = { run: run.name, ...scorecardEpisodes(line.area, stage, run) };
    return figure("episodes", episodes, formatOf(line)(line[stage]));
  }
  function interval(line) {
    if (line.low == null) return "–";
    return `${signed(line.low, formatOf(line))} to ${signed(line.high, formatOf(line))}`;
  }
  const columns = [
    { title: "Area", kind: "dim.wide", cell: (line) => line.area },
    { title: "Measure", cell: (line) => line.measure },
    { title: "Before", kind: "number", cell: (line) => value(line, "before") },
    { title: "After", kind: "number", cell: (line) => value(line, "after") },
    { title: "Change, 95% interval", kind: "number.wide", cell: interval },
    { title: "Verdict", cell: (line) => tag(line.verdict, { better: "good", worse: "bad" }[line.verdict]) },
  ];
  return tableCard("scorecard", h("h2", title), table(columns, run.scorecard));
}

function settings(runs) {
  const [first, second] = runs;
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))].sort();
  const listed = second ? keys.filter((key) => first.settings[key] !== second.settings[key]) : keys;
  const columns = [
    { title: "Setting", kind: "dim", cell: (key) => key },
    ...runs.map((run) => ({ title: run.name, kind: "mono", cell: (key) => run.settings[key] ?? "–" })),
  ];
  const summary = h("summary", second ? `Settings that differ (${listed.length})` : "Settings");
  return h("details.card.settings", { open: Boolean(second) }, summary, table(columns, listed));
}

function comparisonMenu(params, context) {
  const others = context.runs.filter((other) => other.progress && other.name !== params.run);
  if (!others.length) return null;
  const options = [["", params.vs ? "No comparison" : "Compare with…"], ...others.map(({ name }) => [name, name])];
  return menu("Compare with", options, params.vs, (vs) => go("run", { ...params, vs }));
}

export function run(main, params, context) {
  const results = h("div.results");
  const title = params.vs ? `${params.run} against ${params.vs}` : params.run;
  fill(main, h("div.heading", h("h1", title), comparisonMenu(params, context)), results);
  const keep = keeper();

  return ({ runs, changes }) => {
    const isPair = runs.length > 1;
    const format = meanFormat(...runs);
    const metricPanel = (name) => ({ title: name, format: decimal, filter: { metric: name } });
    const setPanel = (name) => ({ title: name, top: 1, format, filter: { field: "set", value: name } });
    const section = (heading, panels) => {
      const drawn = panels.map((panel) => drawPanel(panel, runs)).filter(Boolean);
      return drawn.length > 0 && [h("h2.section", heading), h("div.panels", drawn)];
    };
    const titled = (title, one) => (isPair ? `${title} of ${one.name}` : title);
    const lead = (!isPair && trafficCard(runs[0])) || changesCard(changes, params, format);
    const headlines = runs.map((one, side) => headline(one, format, isPair && side + 1));
    fill(
      results,
      h("div.sides", headlines),
      h("div.lead", lead, drawPanel(rewardPanel(format), runs)),
      runs.map((one) => versionsCard(one, titled("Versions", one), format)),
      runs.map((one) => scorecard(one, titled("Scorecard", one), format)),
      section("Named metrics", namedPanels(runs, "metrics", metricPanel)),
      section("Training", PANELS),
      section("Reward by task set", namedPanels(runs, "sets", setPanel)),
      keep(
        runs.map((one) => one.settings),
        () => settings(runs),
      ),
    );
  };
}
