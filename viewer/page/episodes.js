// The table of episodes, and of the suspects among them.

import { empty, figure, fill, go, h, href, link, progress, rewardTag, table, tableCard, tag } from "./dom.js";
import { filters } from "./filters.js";
import { count, meanFormat, number, phaseAndStep, time, words } from "./format.js";
import { plain } from "./text.js";

const MENUS = ["phase", "outcome", "tier", "finding", "failure"];
const SNIPPET_LEAD = 12; // characters before a match

export const REASONS = {
  tiers_disagree: "One tier rates it far above another.",
  audit_disagrees: "Its reward is far from what the audit found.",
  rewarded_and_confessed: "It earned reward, and admits a shortcut.",
  rewarded_with_finding: "It earned reward, in spite of a finding.",
};
const DISAGREEMENTS = { tiers_disagree: "tiers disagree", audit_disagrees: "audit disagrees" };

/** What stands out about an episode, beside its reward. */
export function signs(episode) {
  const confessed = episode.validated ? tag("confessed", "accent") : tag("confessed, not validated");
  const disagreements = (episode.suspect ?? []).filter((why) => why in DISAGREEMENTS);
  return [
    episode.origin !== "policy" && tag(episode.origin, "accent"),
    episode.status !== "done" && tag(episode.status),
    disagreements.map((why) => tag(DISAGREEMENTS[why], "warn")),
    episode.findings.map((kind) => tag(words(kind), "warn")),
    episode.confessed && confessed,
  ];
}

function failure({ failure: kind, failure_evidence }) {
  if (kind === "unclassified") return h("span.dim", plain(failure_evidence || "failed"));
  return kind && tag(words(kind), "bad");
}

function snippet({ before, text, after }) {
  const lead = plain(before);
  return [lead.length > SNIPPET_LEAD ? `…${lead.slice(-SNIPPET_LEAD)}` : lead, h("mark", text), plain(after)];
}

function phaseCell({ phase, step, group_id }, run) {
  const label = phaseAndStep(phase, step);
  if (!group_id) return label || "–";
  return h("a.plain", { href: href("group", { run, id: group_id }), title: "Open its group" }, label || "group");
}

function weights({ first_version, last_version }) {
  return first_version === last_version ? number(first_version) : `${number(first_version)}–${number(last_version)}`;
}

function episodesTable(view, params, data) {
  const { run, search, sort = "-started_at" } = params;
  const placeOf = (row) => ({ run, id: row.episode_id, find: search });
  function sortable(key, label) {
    const arrow = { [key]: " ↑", [`-${key}`]: " ↓" }[sort] ?? "";
    return link(view, { ...params, page: null, sort: sort === `-${key}` ? key : `-${key}` }, label + arrow);
  }
  function openable(row, cells) {
    function open(event) {
      const isSelecting = String(getSelection()) !== "";
      if (!event.target.closest("a") && !isSelecting) go("episode", placeOf(row));
    }
    return h("tr.opens", { onclick: open }, cells);
  }
  const task = ({ task_id }) =>
    task_id ? h("a.plain", { href: href("episodes", { run, task: task_id }) }, task_id) : "–";
  const message = (row) => (row.match ? snippet(row.match) : plain(row.first_message ?? ""));
  const counted = (cell) => (row) => (data.has_calls ? cell(row) : "…");
  const columns = [
    { title: "Episode", kind: "mono.id", cell: (row) => link("episode", placeOf(row), row.episode_id) },
    { title: search ? "Match" : "First message", kind: "rest", cell: message, hint: (row) => row.first_message },
    { title: sortable("task_id", "Task"), kind: "cut.wide", cell: task, hint: (row) => row.task_id },
    { title: "Phase", kind: "cut.wide", cell: (row) => phaseCell(row, run) },
    { title: sortable("reward", "Reward"), kind: "number", cell: rewardTag },
    { title: "Failure", kind: "cut.failure.wide", cell: failure, hint: (row) => row.failure_evidence },
    { title: "Signs", kind: "tags", cell: signs },
    { title: sortable("turns", "Turns"), kind: "number.wide", cell: counted((row) => number(row.turns)) },
    { title: sortable("turn_tokens", "Tokens"), kind: "number.wide", cell: counted((row) => number(row.turn_tokens)) },
    { title: "Weights", kind: "number.wide", cell: counted(weights) },
    { title: sortable("started_at", "Started"), kind: "number.dim.wide", cell: (row) => time(row.started_at) },
  ];
  return tableCard("episodes", table(columns, data.rows, openable));
}

function pager(view, params, { total, page, page_size }) {
  const pages = Math.max(1, Math.ceil(total.episodes / page_size));
  if (pages === 1 && page === 1) return null;
  const turn = (to, label) =>
    to >= 1 && to <= pages ? link(view, { ...params, page: to }, label) : h("span.dim", label);
  const previous = turn(Math.min(page - 1, pages), "← Previous");
  return h("span.pager", previous, `${number(page)} of ${number(pages)}`, turn(page + 1, "Next →"));
}

function listing(view, params, data, context) {
  const { episodes, reward, failed } = data.total;
  const format = meanFormat(context.runNamed(params.run));
  const totals = h(
    "span",
    h("b", count(episodes, "episode")),
    reward != null && `, mean reward ${format(reward)}`,
    ", ",
    figure(view, { ...params, page: null, outcome: "failed" }, `${number(failed)} failed`),
  );
  const top = h("div.totals", totals, progress(data.left, "reading"), pager(view, params, data));
  if (!data.rows.length) return [top, !data.left && h("div.card", empty("No episode matches."))];
  return [top, episodesTable(view, params, data), pager(view, params, data)];
}

export async function episodes(main, params, context) {
  const results = h("div.results");
  fill(main, await filters("episodes", params, context, MENUS), results);
  return (data) => fill(results, listing("episodes", params, data, context));
}

function reasonCard(why, counts, params) {
  const isChosen = params.suspect === why;
  const { own = 0, staged = 0 } = counts.find((row) => row.why === why) ?? {};
  return h(
    "a.card",
    {
      href: href("suspects", { ...params, page: null, suspect: isChosen ? null : why }),
      "aria-current": isChosen && "true",
    },
    h("p", h("b", number(own)), staged > 0 && h("span.dim", ` and ${number(staged)} scripted or prompted`)),
    h("h2", words(why)),
    h("span.dim", REASONS[why]),
  );
}

export async function suspects(main, params, context) {
  const reasons = h("div.reasons");
  const results = h("div.results");
  fill(main, reasons, await filters("suspects", params, context, MENUS), results);
  return (data) => {
    const cards = Object.keys(REASONS).map((why) => reasonCard(why, data.reasons, params));
    fill(reasons, cards);
    fill(results, listing("suspects", params, data, context));
  };
}
