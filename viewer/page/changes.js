// What changed between two evaluations: by a field of the tasks, and task by task.

import { card, empty, figure, fill, go, h, link, menu, progress, table, tableCard, tag } from "./dom.js";
import { count, meanFormat, number, signed } from "./format.js";

const ROWS_ON_OVERVIEW = 11;
const LEAST_BAR_SCALE = 0.25; // so that a small change has a small bar
const OUTCOME_TONES = { won: "good", lost: "bad" };
const NO_TASK_FILTER = { value: null, unknown: null, outcome: null, task: null };

const choosesTasks = (params) => Object.keys(NO_TASK_FILTER).some((name) => name in params);

/** The address of this very comparison, whatever the run's latest evaluation becomes. */
function pinned(data, { run, vs }) {
  return { run, vs, before: data.before.name, after: data.after.name, field: data.field };
}

function whyNothing(data) {
  if (data.left) return h("p.empty", progress(data.left, "reading"));
  if (data.error) return empty(data.error);
  if (!data.after.name) return empty("This run has no evaluation yet.");
  if (!data.before.name) return empty("There is no earlier evaluation to compare with yet.");
  return empty("These two evaluations have no scored task in common.");
}

function changeBar(change, largest) {
  const style = { "--share": Math.abs(change) / largest };
  return change !== 0 && h(`div.swing.${change < 0 ? "down" : "up"}`, { style });
}

/** A row for all tasks, and one for each of these values of the field. */
function kindsTable(data, kinds, place, format) {
  const rows = [{ ...data.total, isTotal: true }, ...kinds];
  const changeOf = (row) => row.after - row.before;
  const largest = Math.max(LEAST_BAR_SCALE, ...rows.map((row) => Math.abs(changeOf(row))));

  function tasksOf(row, outcome, text) {
    const kind = row.isTotal ? {} : { value: row.value, unknown: row.value == null ? 1 : null };
    return figure("changes", { ...place, ...kind, outcome }, text);
  }
  function mean(row, side) {
    const run = side === "before" ? (place.vs ?? place.run) : place.run;
    const kind = row.isTotal ? {} : { field: data.field, value: row.value };
    return figure("episodes", { run, batch: place[side], ...kind }, format(row[side]));
  }
  function change(row) {
    const shown = tasksOf(row, null, signed(changeOf(row), format));
    if (!changeOf(row)) return shown;
    return h(changeOf(row) > 0 ? "span.yes" : "span.no", shown);
  }
  const name = (row) => (row.isTotal ? "All tasks" : (row.value ?? h("span.dim", "unknown")));
  const tally = (row, outcome) => (row[outcome] ? tasksOf(row, outcome, number(row[outcome])) : h("span.dim", "0"));
  const columns = [
    { title: data.field ?? "", kind: "cut", cell: name, hint: (row) => row.value },
    { title: "Tasks", kind: "number.wide", cell: (row) => tasksOf(row, "any", number(row.tasks)) },
    { title: "Before", kind: "number", cell: (row) => mean(row, "before") },
    { title: "After", kind: "number", cell: (row) => mean(row, "after") },
    { title: "Change", kind: "number", cell: change },
    { title: "", kind: "bar.wide", cell: (row) => changeBar(changeOf(row), largest) },
    { title: "Won", kind: "number", cell: (row) => tally(row, "won") },
    { title: "Lost", kind: "number", cell: (row) => tally(row, "lost") },
  ];
  return table(columns, rows, (row, cells) => h(`tr.${row.isTotal ? "total" : ""}`, cells));
}

function notes(data) {
  return [
    !data.fields.length && h("p.note", "The kinds of these tasks are unknown: their episodes record no field."),
    data.unpaired > 0 && h("p.note", `Left out: ${count(data.unpaired, "task")} that the sides did not both score.`),
  ];
}

const labelOf = (side) => new Map(side.labels).get(side.name);

/** For a run's overview. The largest falls come first. If the tasks have no kinds, it lists some of them. */
export function changesCard(data, params, format) {
  if (!data.total) return card("What changed", whyNothing(data));
  const place = pinned(data, params);
  const kinds = data.kinds.slice(0, ROWS_ON_OVERVIEW);
  const tasks = kinds.length ? [] : data.tasks.slice(0, ROWS_ON_OVERVIEW - 3);
  const hidden = data.kinds.length - kinds.length;
  const sides = params.vs ? `${params.vs} → ${params.run}` : `${labelOf(data.before)} → ${labelOf(data.after)}`;
  return tableCard(
    "changed",
    h("header", h("h2", "What changed"), h("span.dim", sides), link("changes", place, "Tasks won and lost")),
    kindsTable(data, kinds, place, format),
    hidden > 0 && h("p.note", link("changes", place, `${number(hidden)} more`)),
    notes(data),
    tasks.length > 0 && tasksTable({ ...data, tasks }, place, format),
  );
}

function tasksTable(data, place, format) {
  const pair = (task) => ({ run: place.run, vs: place.vs, before: task.before_episode, after: task.after_episode });
  const columns = [
    { title: "Task", kind: "cut", cell: (task) => link("pair", pair(task), task.task_id) },
    { title: "Outcome", cell: (task) => tag(task.outcome, OUTCOME_TONES[task.outcome]) },
    data.field && { title: data.field, kind: "cut.wide", cell: (task) => task.fields[data.field] ?? "unknown" },
    { title: "First message", kind: "rest", cell: (task) => task.first_message },
    { title: "Before", kind: "number.wide", cell: (task) => figure("pair", pair(task), format(task.before)) },
    { title: "After", kind: "number.wide", cell: (task) => figure("pair", pair(task), format(task.after)) },
  ];
  return table(columns, data.tasks);
}

function tasksCard(data, params, place, format) {
  const title = { won: "Tasks won", lost: "Tasks lost", any: "Tasks" }[params.task ? "any" : params.outcome];
  const kind = params.unknown ? "unknown" : params.value;
  const hidden = data.matching - data.tasks.length;
  return tableCard(
    "tasks",
    h(
      "header",
      h("h2", title ?? "Tasks won and lost"),
      h("span.dim", count(data.matching, "task"), kind && ` whose ${data.field} is ${kind}`),
      choosesTasks(params) && link("changes", place, "Clear"),
    ),
    data.tasks.length ? tasksTable(data, place, format) : empty("None."),
    hidden > 0 && h("p.note", `And ${number(hidden)} more. Choose a number above to narrow the list.`),
  );
}

function sideMenus(data, params, context) {
  const change = (changed) => go("changes", { ...params, ...NO_TASK_FILTER, ...changed });
  const runs = context.runs.map(({ name }) => [name, name]);
  const chooseRun = (name) => change({ vs: name === params.run ? null : name, before: null, field: null });
  const orNone = (options, chosen) => (chosen ? options : [["", "Choose…"], ...options]);
  function evaluationMenu(side) {
    const { name, labels } = data[side];
    return menu(`Evaluation ${side}`, orNone(labels, name), name, (chosen) => change({ [side]: chosen, field: null }));
  }
  const fields = data.fields?.map((name) => [name, name]) ?? [];
  const chooseField = (field) => change({ field });
  return h(
    "div.filters",
    h("label", "Before", runs.length > 1 && menu("Run before", runs, params.vs ?? params.run, chooseRun)),
    evaluationMenu("before"),
    h("label", "After", evaluationMenu("after")),
    fields.length > 0 && h("label", "By", menu("Field", orNone(fields, data.field), data.field, chooseField)),
  );
}

export function changes(main, params, context) {
  const results = h("div.results");
  fill(main, results);
  const format = meanFormat(context.runNamed(params.run), context.runNamed(params.vs ?? params.run));
  let isFirst = !context.returning;

  return (data) => {
    const menus = data.after.labels.length > 0 && sideMenus(data, params, context);
    if (!data.total) return fill(results, menus, h("div.card", whyNothing(data)));
    const place = pinned(data, params);
    const tasks = tasksCard(data, params, place, format);
    fill(results, menus, tableCard("kinds", kindsTable(data, data.kinds, place, format), notes(data)), tasks);
    if (isFirst && choosesTasks(params)) tasks.scrollIntoView({ block: "nearest" });
    isFirst = false;
  };
}
