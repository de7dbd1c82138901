// An episode's chains as a tree, each with the token at which it parts from its parent.

import { card, h, href } from "./dom.js";
import { count, number } from "./format.js";

const DEEPEST = 4;
const CONTEXT_CHARACTERS = 21;
const WHY = {
  choice: "another choice",
  retry: "a retry",
  branch: "a branch",
  reply_changed: "a reply was rewritten",
  history_changed: "the history changed",
  tools_changed: "the tools changed",
  template_changed: "the template changed",
};

const spell = (texts) => texts.join("").replaceAll("\n", "↵");
const line = (label, ...text) => h("div", h("span.dim", label), h("span.mono", text));

function branch(label, [first, ...rest]) {
  if (first == null) return line(label, h("i", "ends"));
  return line(label, h("mark", spell([first]) || "…"), spell(rest));
}

function splitOf(split, parent) {
  if (!split.other.length) {
    return [h("p.dim", `Extends ${parent}, from token ${number(split.at)}`), branch("with", split.own)];
  }
  const before = spell(split.before);
  const shared = before.length > CONTEXT_CHARACTERS + 1 ? `…${before.slice(-CONTEXT_CHARACTERS)}` : before;
  return [
    h("p.dim", `Parts from ${parent} at token ${number(split.at)}`),
    shared && line("after", shared),
    branch("here", split.own),
    branch("there", split.other),
  ];
}

function nameOf(chain) {
  if (chain.route) return `route ${chain.route}`;
  return { aside: chain.purpose, lost: chain.status }[chain.kind] ?? chain.kind;
}

/** Lists the chains depth first, each with its depth. A long line of compactions stays level. */
function inTreeOrder(chains) {
  const children = Map.groupBy(chains, (chain) => chain.parent);
  const ordered = [];
  const waiting = (children.get(null) ?? []).map((chain) => ({ chain, depth: 0 })).toReversed();
  while (waiting.length) {
    const { chain, depth } = waiting.pop();
    ordered.push({ chain, depth });
    for (const child of (children.get(chain.number) ?? []).toReversed()) {
      const isLevel = chain.kind === "continuation" && child.kind === "continuation";
      waiting.push({ chain: child, depth: isLevel ? depth : depth + 1 });
    }
  }
  return ordered;
}

export function chainTree(chains, splits, place) {
  const items = inTreeOrder(chains).map(({ chain, depth }) => {
    const why = ["continuation", "alternative"].includes(chain.kind) && WHY[chain.new_chain];
    const split = splits[chain.number];
    return h(
      `a.chain.${depth ? "child" : ""}`,
      {
        href: href("episode", { ...place, call: null, chain: chain.number }),
        "aria-current": chain.number === place.chain && "true",
        style: { "--depth": Math.min(DEEPEST, depth) },
      },
      h("header", h("b", `${chain.number} ${nameOf(chain)}`), h("span.dim", count(chain.calls, "call"))),
      why && h("p.dim", why),
      split && h("div.split", splitOf(split, chain.parent)),
    );
  });
  return card("Chains", items);
}
