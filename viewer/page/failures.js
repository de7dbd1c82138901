// Why episodes failed, and how success falls with the length of the task.

import { chart } from "./chart.js";
import { card, count, empty, fill, h, link, number, percent, progress, words } from "./dom.js";
import { filters } from "./filters.js";

function kinds(data, params) {
  const total = data.kinds.reduce((sum, own) => sum + own.episodes, 0);
  const row = ({ kind, category, meaning, episodes, example }) =>
    h(
      "tr",
      h("td", link("episodes", { ...params, failure: kind }, h("b", words(kind))), h("div.dim", kind === "unclassified" ? meaning : `${category}: ${meaning}`)),
      h("td.number", number(episodes)),
      h("td.share", h(`div.meter.${kind === "unclassified" ? "idle" : ""}`, { style: { "--share": episodes / total } }), percent(episodes / total)),
      h("td.mono.example", link("episode", { run: params.run, id: example.episode_id, call: example.call_id }, example.evidence || example.episode_id)),
    );
  const head = h("tr", h("th", "Kind"), h("th.number", "Episodes"), h("th", "Share"), h("th", "Latest example"));
  return h("div.card.table", h("table", h("thead", head), h("tbody", data.kinds.map(row))));
}

function byLength(points) {
  if (points.length < 2) return empty("All these tasks are of one length.");
  const seen = points.map((own) => [own.length, own.success]);
  const band = points.map((own) => [own.length, ...own.interval]);
  const series = [
    { label: "success, with its 95% interval", points: seen, band, colour: 1 },
    { label: "if steps failed independently", points: points.map((own) => [own.length, own.independent]), colour: 2, dashed: true },
  ];
  return [
    chart(series, { xLabel: "length of the task, in steps", format: percent, top: 1, width: Math.max(440, innerWidth - 90), height: 260 }),
    h("p.dim", "The dashed line is fitted to the shortest tasks. Success below it means that steps get harder as a task goes on."),
  ];
}

export function failures(main, params, known) {
  const results = h("div.results");
  fill(main, filters("failures", params, known.choices, ["tier", "finding"]), results);
  return (data) =>
    fill(
      results,
      h("div.totals", h("span", h("b", number(data.total.failed)), ` of ${count(data.total.episodes, "episode")} failed`), progress(data.left, "sorting them")),
      data.kinds.length > 0 && kinds(data, params),
      card("Success against the length of the task", byLength(data.by_length)),
    );
}
