// The versions of a run that learns while it serves, and what became of its traffic.

import { figure, h, table, tableCard, tag } from "./dom.js";
import { number, time, words } from "./format.js";

const TONES = { serving: "good", canary: "accent", refused: "bad", rolled_back: "bad" };

function decision({ stage, reason, at }) {
  return h("p", { title: time(at) }, h("b", `${words(stage)}: `), reason);
}

export function versionsCard(run, title, format) {
  if (!run.versions.length) return null;
  function validation(version) {
    if (version.validation == null) return "–";
    return figure("episodes", { run: run.name, batch: `validation:${version.number}` }, format(version.validation));
  }
  function live(version, text) {
    if (!version.live_episodes) return "–";
    return figure("episodes", { run: run.name, weight_version: version.number }, text);
  }
  const stage = (version) => version.decisions.at(-1).stage;
  const columns = [
    { title: "Version", kind: "number", cell: (version) => number(version.number) },
    { title: "State", cell: (version) => tag(words(stage(version)), TONES[stage(version)]) },
    { title: "Validation", kind: "number", cell: validation },
    { title: "Live reward", kind: "number", cell: (version) => live(version, format(version.live_reward)) },
    { title: "Scored", kind: "number.wide", cell: (version) => live(version, number(version.live_episodes)) },
    { title: "Why", kind: "decisions", cell: (version) => version.decisions.map(decision) },
  ];
  return tableCard("versions", h("h2", title), table(columns, run.versions.toReversed()));
}

export function trafficCard(run) {
  const counts = Object.entries(run.traffic).sort(([, one], [, other]) => other - one);
  if (!counts.length) return null;
  const columns = [
    { title: "Episodes", kind: "number", cell: ([, count]) => number(count) },
    { title: "That", cell: ([fate]) => fate },
  ];
  return tableCard("traffic", h("h2", "Traffic"), table(columns, counts));
}
