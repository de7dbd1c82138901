// Why episodes failed, and how success falls with the length of the task.

import { chart } from "./chart.js";
import { card, figure, fill, h, link, progress, table, tableCard } from "./dom.js";
import { filters } from "./filters.js";
import { count, number, percent } from "./format.js";
import { plain } from "./text.js";

function groupsTable({ groups, total }, params) {
  const members = (group) => ({ ...params, failure_group: group.id });
  function share(group) {
    const value = group.episodes / total.failed;
    const meter = h(`div.meter.wide.${group.named ? "" : "idle"}`, { style: { "--share": value } });
    return [meter, figure("episodes", members(group), percent(value))];
  }
  function summary({ name, description, example }) {
    const place = { run: params.run, id: example.episode_id, call: example.call_id };
    const shown = link("episode", place, h("span.mono", plain(example.evidence || example.episode_id)));
    return [h("b", name), h("div.dim.wide", description), h("div", h("span.dim", "Example: "), shown)];
  }
  const columns = [
    { title: "What they have in common", kind: "group", cell: summary },
    { title: "Episodes", kind: "number", cell: (group) => figure("episodes", members(group), number(group.episodes)) },
    { title: "Share", kind: "number", cell: share },
  ];
  return tableCard("groups", table(columns, groups));
}

function byLength(points) {
  const series = [
    {
      label: "success, with its 95% interval",
      points: points.map((point) => [point.length, point.success]),
      band: points.map((point) => [point.length, ...point.interval]),
      colour: 1,
    },
    {
      label: "if steps failed independently",
      points: points.map((point) => [point.length, point.independent]),
      colour: 2,
      dash: 1,
    },
  ];
  const width = Math.max(440, innerWidth - 90);
  return card(
    "Success against the length of the task",
    chart(series, { xLabel: "length of the task, in steps", format: percent, top: 1, width, height: 260 }),
    h("p.dim", "The dashed line is fitted to the shortest tasks. Success below it means that later steps are harder."),
  );
}

export async function failures(main, params, context) {
  const results = h("div.results");
  fill(main, await filters("failures", params, context, ["phase", "origin", "tier", "finding"]), results);
  return (data) => {
    const failed = figure("episodes", { ...params, outcome: "failed" }, h("b", number(data.total.failed)));
    const all = figure("episodes", params, count(data.total.episodes, "episode"));
    fill(
      results,
      h("div.totals", h("span", failed, " of ", all, " failed"), progress(data.left, "grouping them")),
      data.groups.length > 0 && groupsTable(data, params),
      data.by_length.length > 1 && byLength(data.by_length),
    );
  };
}
