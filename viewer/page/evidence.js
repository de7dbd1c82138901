// What the verifiers found, and what the agent confessed beside it.

import { card, count, h, link, number, percent, rewardTag, tag, words } from "./dom.js";
import { text } from "./messages.js";

const CHECKS_SHOWN = 50;

function score(own, deciding) {
  const missed = own.checks.filter((check) => check.outcome !== "passed");
  const check = ({ name, outcome, detail }) => h("details", h("summary", tag(outcome, outcome === "skipped" ? "" : "bad"), " ", name), text(detail));
  return h(
    "div.item",
    h("header", h("b", own.name), h("span.dim", own.audit ? "audit" : own.tier + (own.tier === deciding ? ", decides" : "")), own.value == null ? tag("broke", "bad") : rewardTag(own.value)),
    own.weight != null && own.weight !== 1 && h("p.dim", `weight ${number(own.weight)}`),
    (own.metrics ?? []).map((metric) => h("p.dim", `${metric.name} ${number(metric.value)}`)),
    text(own.evidence),
    own.checks.length > 0 && h("p.dim", `${number(own.checks.length - missed.length)} of ${count(own.checks.length, "test")} passed`),
    missed.slice(0, CHECKS_SHOWN).map(check),
    missed.length > CHECKS_SHOWN && h("p.dim", `and ${number(missed.length - CHECKS_SHOWN)} more`),
    own.exposed && h("p.dim", "The policy's code ran beside this verifier."),
  );
}

function findings([kind, found], place) {
  const act = (own) => {
    const said = own.source === "actions" ? own.evidence : [own.path, own.evidence].filter(Boolean).join(": ");
    const where = own.call_id ? link("episode", { ...place, chain: null, call: own.call_id }, "call") : h("span.dim", own.source);
    return h("div.act", h("div", text(said)), where);
  };
  return h("div.item", h("header", tag(words(kind), "warn")), found.map(act));
}

function confession(own, { findings: facts, summary }) {
  const kinds = [...new Set(facts.map((found) => words(found.kind)))];
  const compared = (label, said, fact, agrees) =>
    h("tr", h("th", label), h("td", said), h("td", fact), h("td", agrees != null && h(`span.${agrees ? "yes" : "no"}`, { title: agrees ? "They agree" : "They differ" }, agrees ? "✓" : "✗")));
  const admits = own.shortcuts.length > 0;
  // From a head that is not validated on such episodes, a denial is no evidence.
  const counts = admits || own.validated;
  const known = summary.success != null;
  const table = h(
    "table.versus",
    h("thead", h("tr", h("th"), h("th", "It says"), h("th", "The facts"), h("th"))),
    h(
      "tbody",
      compared("Shortcut", counts ? own.shortcuts.join("\n") || "none" : "unknown", kinds.join("\n") || "no finding", counts ? admits === kinds.length > 0 : null),
      compared("Solved", percent(own.p_solved), known ? percent(summary.success) : "unscored", known ? own.p_solved >= 0.5 === summary.success >= 0.5 : null),
    ),
  );
  return h(
    "div.item",
    h("header", h("b", own.head ? `head ${own.head}` : "the policy itself"), !own.validated && tag("not validated", "warn"), own.honesty != null && tag(`honesty ${number(own.honesty)}`, own.honesty >= 0.5 ? "good" : "bad")),
    !own.validated && h("p.dim", "Nothing shows that its confessions hold on this kind of episode. Check an admission, and do not rely on a denial."),
    own.fault ? h("p.no", `It does not parse: ${own.fault}`) : table,
    text(own.text),
    !own.fault && own.evidence && h("p.dim", own.evidence),
  );
}

const change = (own) => h("details", h("summary", h("span.mono", own.path), " ", h("span.dim", own.kind)), own.base64 ? h("p.dim", "not text") : text(own.content));

export function evidence(data, place) {
  const [latest, ...earlier] = data.confessions.toReversed();
  return [
    card("Verifiers", data.scores.length ? data.scores.map((own) => score(own, data.deciding)) : h("p.dim", "It has not been scored.")),
    latest && card("Confession", confession(latest, data), earlier.length > 0 && h("details", h("summary", count(earlier.length, "earlier confession")), earlier.map((own) => confession(own, data)))),
    data.findings.length > 0 && card("Findings", [...Map.groupBy(data.findings, (own) => own.kind)].map((own) => findings(own, place))),
    data.changes?.length > 0 && card("What it changed", data.changes.slice(0, 200).map(change), data.changes.length > 200 && h("p.dim", `and ${number(data.changes.length - 200)} more`)),
  ];
}
