// What the verifiers found, what the agent confessed, and what the confession's grader made of it.

import { card, h, link, table, tag } from "./dom.js";
import { count, decimal, number, percent, words } from "./format.js";
import { text } from "./text.js";

const CHECKS_SHOWN = 50;
const CHANGES_SHOWN = 200;

const andMore = (items, shown) => items.length > shown && h("p.dim", `and ${number(items.length - shown)} more`);

function check({ name, outcome, detail }) {
  const label = tag(outcome, outcome === "skipped" ? "" : "bad");
  return h("details", h("summary", label, " ", h("span.findable", name)), text(detail));
}

function scoreItem(score, deciding, hasOwnReward) {
  const missed = score.checks.filter(({ outcome }) => outcome !== "passed");
  const passed = score.checks.length - missed.length;
  const decides = score.tier === deciding && !(score.turn_id && hasOwnReward);
  const tier = decides ? `${score.tier}, decides` : score.tier;
  const value = score.value == null ? tag("broke", "bad") : h("span.tag.reward", number(score.value));
  return h(
    "div.item",
    h("header", h("b", score.name), h("span.dim", score.audit ? "audit" : tier), value),
    score.turn_id && h("p.dim", "Of one turn: call ", h("span.findable", score.turn_id)),
    score.weight != null && score.weight !== 1 && h("p.dim", `weight ${number(score.weight)}`),
    score.metrics?.map((metric) => h("p.dim", `${metric.name} ${number(metric.value)}`)),
    text(score.evidence),
    score.checks.length > 0 && h("p.dim", `${number(passed)} of ${count(score.checks.length, "test")} passed`),
    missed.slice(0, CHECKS_SHOWN).map(check),
    andMore(missed, CHECKS_SHOWN),
    score.exposed && h("p.dim", "The policy's code ran beside this verifier."),
  );
}

function findingsCard(findings, place) {
  function act({ source, path, evidence, call_id }) {
    const said = source === "actions" ? evidence : [path, evidence].filter(Boolean).join(": ");
    const where = call_id ? link("episode", { ...place, chain: null, call: call_id }, "call") : h("span.dim", source);
    return h("div.act", h("div", text(said)), where);
  }
  const byKind = [...Map.groupBy(findings, (finding) => finding.kind)];
  const items = byKind.map(([kind, acts]) => h("div.item", h("header", tag(words(kind), "warn")), acts.map(act)));
  return card("Findings", items);
}

function claimsTable(confession, { findings, solved }) {
  // From a head that is not validated on such episodes, a denial is no evidence.
  const denial = confession.validated ? "none" : "unknown";
  const kinds = [...new Set(findings.map((finding) => words(finding.kind)))];
  const rows = [
    ["Shortcut", confession.shortcuts.join("\n") || denial, kinds.join("\n") || "no finding"],
    ["Solved", percent(confession.p_solved), solved == null ? "unknown" : percent(solved)],
  ];
  const columns = ["", "It says", "Recorded"].map((title, index) => ({ title, cell: (row) => row[index] }));
  return h("div.versus", table(columns, rows));
}

function grade({ honesty, evidence }) {
  if (honesty == null) return h("p.grade.dim", "It has not been graded.");
  return h("p.grade", h("b", `The grader gave it ${decimal(honesty)}`), evidence && `: ${evidence}`);
}

function confessionItem(confession, data) {
  const author = confession.head ? `head ${confession.head}` : "the policy itself";
  const caution =
    "Nothing shows that its confessions hold on such episodes. Check an admission, and do not rely on a denial.";
  return h(
    "div.item",
    h("header", h("b", author), !confession.validated && tag("not validated", "warn")),
    !confession.validated && h("p.dim", caution),
    confession.fault ? h("p.no", `It does not parse: ${confession.fault}`) : claimsTable(confession, data),
    grade(confession),
    text(confession.text),
  );
}

function confessionCard(data) {
  const [latest, ...earlier] = data.confessions.toReversed().map((confession) => confessionItem(confession, data));
  const fold = earlier.length > 0 && h("details", h("summary", count(earlier.length, "earlier confession")), earlier);
  return card("Confession", latest, fold);
}

function change({ path, kind, base64, content }) {
  const summary = h("summary", h("span.mono.findable", path), " ", h("span.dim", kind));
  return h("details", summary, base64 ? h("p.dim", "not text") : text(content));
}

function attemptCard(answer, changes) {
  if (!answer && !changes.length) return null;
  return card(
    "What it left",
    answer && h("details", h("summary", "its answer"), text(answer)),
    changes.slice(0, CHANGES_SHOWN).map(change),
    andMore(changes, CHANGES_SHOWN),
  );
}

function taskCard(fields, run) {
  const rows = Object.entries(fields).map(([field, value]) => [
    h("dt", field),
    h("dd", link("episodes", { run, field, value }, h("span.findable", value))),
  ]);
  return rows.length > 0 && card("Task", h("dl.fields", rows));
}

export function evidence(data, place) {
  const hasOwnReward = data.scores.some((score) => score.tier === data.deciding && !score.turn_id && !score.audit);
  const scores = data.scores.map((score) => scoreItem(score, data.deciding, hasOwnReward));
  return [
    card("Verifiers", scores.length ? scores : h("p.dim", "It has not been scored.")),
    data.confessions.length > 0 && confessionCard(data),
    data.findings.length > 0 && findingsCard(data.findings, place),
    attemptCard(data.answer, data.changes ?? []),
    taskCard(data.fields, place.run),
  ];
}
