// What the agent did over the chosen episodes: its metrics, its tools, and its calls' tokens and time.

import { chart } from "./chart.js";
import { card, empty, figure, fill, h, href, progress, table, tableCard, tag } from "./dom.js";
import { filters } from "./filters.js";
import { count, decimal, number, percent, seconds, tenths } from "./format.js";

const MOST_TURNS_IN_A_TABLE = 12;
const COSTS = [
  { key: "prompt_tokens", title: "Prompt tokens", format: tenths },
  { key: "sampled_tokens", title: "Sampled tokens", format: tenths },
  { key: "seconds", title: "Time", format: seconds },
];

/** A column whose numbers link to the episodes that `filterOf(row)` chooses. */
function column(params, filterOf, { key, title, format = number }) {
  const cell = (row) => figure("episodes", { ...params, ...filterOf(row) }, format(row[key]));
  return { title, kind: "number", cell };
}

function metrics(rows, params) {
  const having = (row) => ({ metric: row.name });
  const columns = [
    { title: "Metric", cell: (row) => row.name },
    column(params, having, { key: "episodes", title: "Episodes" }),
    column(params, having, { key: "mean", title: "Mean", format: decimal }),
  ];
  return rows.length > 0 && tableCard("metrics", h("h2", "Named metrics"), table(columns, rows));
}

function tools(rows, params) {
  if (!rows.length) return card("Tool calls", h("p.dim", "These episodes made none."));
  const calling = (row) => ({ tool: row.name });
  const failing = (row) => ({ tool_error: row.name });
  const columns = [
    { title: "Tool", kind: "mono", cell: (row) => row.name },
    column(params, calling, { key: "calls", title: "Calls" }),
    column(params, calling, { key: "results", title: "Results" }),
    column(params, failing, { key: "errors", title: "Errors" }),
    column(params, failing, { key: "error_rate", title: "Error rate", format: percent }),
  ];
  const note = h("p.note", "A result counts as an error if its text reads like one.");
  return tableCard("tools", h("h2", "Tool calls"), table(columns, rows), note);
}

const costColumns = (params, filterOf) =>
  [{ key: "calls", title: "Calls" }, ...COSTS].map((cost) => column(params, filterOf, cost));

function turnChart(rows, params, { key, title, format }) {
  const series = {
    label: "mean",
    points: rows.map((row) => [row.turn, row[key]]),
    colour: 1,
    target: (turn) => href("episodes", { ...params, turn }),
  };
  return card(`${title} by turn`, chart([series], { xLabel: "turn", format }));
}

function turns(rows, params) {
  if (!rows.length) return null;
  if (rows.length > MOST_TURNS_IN_A_TABLE) {
    const charts = COSTS.map((cost) => turnChart(rows, params, cost));
    return h("div.panels.whole", charts);
  }
  const columns = [{ title: "Turn", cell: (row) => row.turn }, ...costColumns(params, ({ turn }) => ({ turn }))];
  return tableCard("turns", h("h2", "Mean tokens and time, by turn"), table(columns, rows));
}

function otherCalls(rows, params) {
  if (!rows.length) return null;
  const name = (row) => (row.kind === "route" ? tag(`route ${row.name}`, "accent") : row.name);
  const columns = [{ title: "Kind", cell: name }, ...costColumns(params, (row) => ({ [row.kind]: row.name }))];
  return tableCard("other", h("h2", "Mean tokens and time of other calls"), table(columns, rows));
}

export async function agent(main, given, context) {
  const params = { origin: "policy", ...given };
  const results = h("div.results");
  fill(main, await filters("agent", params, context, ["phase", "outcome", "origin"]), results);
  return (data) => {
    if (data.left) return fill(results, h("div.totals", progress(data.left, "reading")));
    if (!data.episodes) return fill(results, h("div.card", empty("No episode matches.")));
    const total = figure("episodes", params, h("b", count(data.episodes, "episode")));
    const cards = [
      tools(data.tools, params),
      metrics(data.metrics, params),
      turns(data.turns, params),
      otherCalls(data.other_calls, params),
    ];
    fill(results, h("div.totals", total), h("div.halves", cards));
  };
}
