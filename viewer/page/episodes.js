// The table of episodes, and of the suspects among them.

import { count, empty, fill, go, h, href, link, number, progress, rewardTag, tag, time, words } from "./dom.js";
import { filters } from "./filters.js";

export const REASONS = {
  tiers_disagree: "One tier rates it far above another.",
  audit_disagrees: "Its reward is far from what the audit found.",
  rewarded_and_confessed: "It earned reward, and admits a shortcut.",
  rewarded_with_finding: "It earned reward, in spite of a finding.",
};

export const failureTag = (kind) => kind && (kind === "unclassified" ? h("span.dim", kind) : tag(words(kind), "bad"));

export const confessedTag = (row) => row.confessed && (row.validated ? tag("confessed", "accent") : tag("confessed, not validated"));

const suspectTag = (row, why) => (why === "rewarded_and_confessed" ? confessedTag(row) : tag(why.replace(/rewarded_with_|_disagrees?/, ""), "warn"));

function signs(row, suspicious) {
  if (suspicious) return row.suspect.map((why) => suspectTag(row, why));
  return [
    row.status !== "done" && tag(row.status),
    row.origin !== "policy" && tag(row.origin),
    row.findings.map((kind) => tag(words(kind), "warn")),
    confessedTag(row),
  ];
}

function table(view, params, data) {
  const { run, sort = "-started_at" } = params;
  const sortable = (key, label, kind = "number") => {
    const arrow = sort === key ? " ↑" : sort === `-${key}` ? " ↓" : "";
    return h(`th.${kind}`, link(view, { ...params, page: null, sort: sort === `-${key}` ? key : `-${key}` }, label + arrow));
  };
  const head = [
    h("th", "Episode"),
    sortable("task_id", "Task", ""),
    h("th", "Phase"),
    sortable("reward", "Reward"),
    h("th.failure", "Failure"),
    h("th", view === "suspects" ? "Why suspect" : "Signs"),
    sortable("turns", "Turns"),
    sortable("turn_tokens", "Tokens"),
    h("th.number", "Weights"),
    sortable("started_at", "Started"),
  ];
  const counted = (text) => h("td.number", data.has_calls ? text : "…");
  const row = (own) => {
    const place = { run, id: own.episode_id };
    const open = (event) => event.target.closest("a") || String(getSelection()) || go("episode", place);
    const phase = [own.phase, own.step].filter((part) => part != null).join(" ") || (own.group_id && "group");
    return h(
      "tr.opens",
      { onclick: open },
      h("td.mono.cut", link("episode", place, own.episode_id)),
      h("td.cut", { title: own.task_id }, own.task_id ? h("a.plain", { href: href("episodes", { run, task: own.task_id }) }, own.task_id) : "–"),
      h("td.cut", own.group_id ? h("a.plain", { href: href("group", { run, id: own.group_id }), title: "Open its group" }, phase) : phase || "–"),
      h("td.number", rewardTag(own.reward)),
      h("td", { title: own.failure_evidence }, failureTag(own.failure)),
      h("td.tags", signs(own, view === "suspects")),
      counted(number(own.turns)),
      counted(number(own.turn_tokens)),
      counted([...new Set([own.first_version, own.last_version])].map(number).join("–")),
      h("td.number.dim", time(own.started_at)),
    );
  };
  return h("div.card.table", h("table", h("thead", h("tr", head)), h("tbody", data.rows.map(row))));
}

function listing(view, params, data) {
  const { total, page } = data;
  const pages = Math.max(1, Math.ceil(total.episodes / data.page_size));
  const turn = (to, label) => (to >= 1 && to <= pages ? link(view, { ...params, page: to }, label) : h("span.dim", label));
  const pager = () => (pages > 1 || page > 1) && h("span.pager", turn(Math.min(page - 1, pages), "← Previous"), `${number(page)} of ${number(pages)}`, turn(page + 1, "Next →"));
  const mean = total.reward == null ? "" : `, mean reward ${number(total.reward)}`;
  return [
    h("div.totals", h("span", h("b", count(total.episodes, "episode")), `${mean}, ${number(total.failed)} failed`), progress(data.left, "reading"), pager()),
    data.rows.length ? [table(view, params, data), h("div.totals", h("span"), pager())] : !data.left && h("div.card", empty("No episode matches.")),
  ];
}

export function episodes(main, params, known) {
  const results = h("div.results");
  fill(main, filters("episodes", params, known.choices), results);
  return (data) => fill(results, listing("episodes", params, data));
}

export function suspects(main, params, known) {
  const [reasons, results] = [h("div.reasons"), h("div.results")];
  fill(main, reasons, filters("suspects", params, known.choices), results);
  return (data) => {
    const reason = ([why, text]) => {
      const chosen = params.suspect === why;
      const target = href("suspects", { ...params, page: null, suspect: chosen ? null : why });
      return h("a.card", { href: target, "aria-current": chosen && "true" }, h("b", number(data.reasons[why] ?? 0)), h("h2", words(why)), h("span.dim", text));
    };
    fill(reasons, Object.entries(REASONS).map(reason));
    fill(results, listing("suspects", params, data));
  };
}
