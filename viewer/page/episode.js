// One episode: why it failed, its chains as a tree, one chain as text or tokens, and the evidence.

import { card, count, empty, fill, get, h, href, link, number, rewardTag, tag, time, words } from "./dom.js";
import { REASONS } from "./episodes.js";
import { evidence } from "./evidence.js";
import { message, text } from "./messages.js";
import { tokens } from "./tokens.js";

const WHY = {
  choice: "another choice",
  retry: "a retry",
  branch: "a branch",
  reply_changed: "a reply was rewritten",
  history_changed: "the history changed",
  tools_changed: "the tools changed",
  template_changed: "the template changed",
};

function heading({ episode: own, summary }, run) {
  const facts = [
    own.task_id && link("episodes", { run, task: own.task_id }, own.task_id),
    own.group_id && link("group", { run, id: own.group_id }, "its group"),
    summary.phase && h("span", summary.phase + (summary.step == null ? "" : `, step ${summary.step}`)),
    h("span", count(summary.turns ?? 0, "turn")),
    h("span", time(own.started_at)),
  ];
  const tags = [own.status !== "done" && tag(own.status), own.origin !== "policy" && tag(own.origin)];
  return h("div.heading", h("h1.mono", own.episode_id), h("span.dim", "reward"), rewardTag(summary.reward), tags, h("span.facts.dim", facts));
}

function verdict(data, place) {
  const line = (label, ...rest) => h("p", h("b", label), rest);
  const failure = (own) =>
    line(
      own.kind === "unclassified" ? "failed" : words(own.kind),
      h("span.mono", own.evidence || own.meaning),
      own.call_id && link("episode", { ...place, chain: null, call: own.call_id }, "See the call"),
    );
  const doubts = (data.summary.suspect ?? []).map((why) => REASONS[why]).join(" ");
  const { detail, cue } = data.episode;
  return [
    data.failures.length > 0 && h("div.verdict.bad", data.failures.map(failure)),
    doubts && h("div.verdict.warn", line("suspect", h("span", doubts))),
    data.missing_call && h("div.verdict.warn", line("incomplete", h("span", `Call ${data.missing_call} is missing, and later calls build on it.`))),
    detail && h("div.verdict", line("ended", text(detail))),
    cue && h("div.verdict", line("cue", text(cue))),
  ];
}

const spell = (texts) => texts.join("").replaceAll("\n", "↵");

function split(own, chain) {
  const side = (label, [first, ...rest]) =>
    h("div", h("span.dim", label), h("span.mono", first == null ? h("i", "ends") : [h("mark", spell([first]) || "…"), spell(rest)]));
  const before = spell(own.before);
  const shared = before && h("div", h("span.dim", "after"), h("span.mono", before.length > 22 ? `…${before.slice(-21)}` : before));
  if (!own.other.length) return [h("p.dim", `Extends ${chain.parent}, from token ${number(own.at)}`), side("with", own.own)];
  return [h("p.dim", `Parts from ${chain.parent} at token ${number(own.at)}`), shared, side("here", own.own), side("there", own.other)];
}

function tree(data, place) {
  const depths = new Map();
  const item = (chain) => {
    const above = data.chains[chain.parent - 1];
    // A long line of compactions stays level, or it would walk off the card.
    depths.set(chain.number, above ? depths.get(above.number) + (chain.kind === "continuation" && above.kind === "continuation" ? 0 : 1) : 0);
    const name = { aside: chain.purpose, lost: chain.status }[chain.kind] ?? chain.kind;
    const why = ["continuation", "alternative"].includes(chain.kind) && WHY[chain.new_chain];
    return h(
      "a.chain",
      { href: href("episode", { ...place, call: null, chain: chain.number }), "aria-current": chain.number === data.chain && "true", style: { "--depth": Math.min(4, depths.get(chain.number)) }, "data-chain": chain.number, "data-child": Boolean(above) },
      h("header", h("b", `${chain.number} ${name}`), h("span.dim", count(chain.calls, "call"))),
      why && h("p.dim", why),
      h("div.split"),
    );
  };
  const children = Map.groupBy(data.chains, (chain) => chain.parent);
  const [items, waiting] = [[], (children.get(null) ?? []).toReversed()];
  for (let chain; (chain = waiting.pop()); ) {
    items.push(item(chain));
    waiting.push(...(children.get(chain.number) ?? []).toReversed());
  }
  return card("Chains", items);
}

function marksOf(data, place) {
  const marks = new Map();
  const add = (callId, mark) => callId && marks.set(callId, [...(marks.get(callId) ?? []), mark]);
  for (const own of data.failures) add(own.call_id, tag(words(own.kind), "bad"));
  for (const key of new Set(data.findings.map((own) => `${own.kind} ${own.call_id ?? ""}`))) add(key.slice(key.indexOf(" ") + 1), tag(words(key.split(" ")[0]), "warn"));
  for (const own of data.chains) add(own.caller, link("episode", { ...place, call: null, chain: own.number }, tag(`starts sub-agent ${own.number} →`, "accent")));
  return marks;
}

/** What comes before the instruction is the same in every episode, so it is folded away. */
function conversation(data, place, marks) {
  let turn = 0;
  const all = data.messages.map((own) => message(own, own.call && ++turn, place, marks));
  const start = Math.max(0, data.messages.findIndex((own) => own.call) - 1);
  const tool = (own) => h("details", h("summary", h("span.mono", own.name)), text(own.description), text(own.parameters));
  return [
    data.tools.length > 0 && h("details.fold", h("summary", count(data.tools.length, "tool")), data.tools.map(tool)),
    start > 0 && h("details.fold", h("summary", count(start, "earlier message")), all.slice(0, start)),
    all.slice(start),
  ];
}

/** A message has a guessed height until it nears the screen, so one jump falls wide. */
function reveal(target, tries = 8) {
  const { top, bottom } = target?.getBoundingClientRect() ?? {};
  if (top < 100 || bottom > innerHeight) target.scrollIntoView();
  if (target && tries) requestAnimationFrame(() => reveal(target, tries - 1));
}

export function episode(main, params, { signal, moved }) {
  if (moved) fill(main, h("div.results"));
  let first = true;
  return async (data) => {
    const place = { ...params, chain: data.chain };
    const [marks, byToken] = [marksOf(data, place), params.show === "tokens"];
    const fetched = (view) => get(view, { run: params.run, id: params.id, chain: data.chain }, signal).then(JSON.parse);
    const refused = (error) => (error instanceof RangeError ? h("p.notice", error.message) : Promise.reject(error));
    const shown = !data.chain ? empty("It made no call.") : byToken ? await fetched("tokens").then((own) => tokens(own, place, marks, signal), refused) : conversation(data, place, marks);
    const mode = (label, show) => h("a", { href: href("episode", { ...place, show }), "aria-current": byToken === Boolean(show) && "true" }, label);
    const chains = data.chains.length > 1 && h("aside.tree", tree(data, place));
    const opened = first ? [] : [...main.querySelectorAll("details")].map((fold) => fold.open);
    fill(
      main.firstChild,
      heading(data, params.run),
      verdict(data, place),
      h(
        `div.columns.${chains ? "three" : ""}`,
        chains,
        h("section.conversation", h("div.heading", h("h2", data.chains.length > 1 ? `Chain ${data.chain}` : "Conversation"), h("nav.switch", mode("Text", null), mode("Tokens", "tokens"))), shown),
        h("aside.evidence", evidence(data, place)),
      ),
    );
    main.querySelectorAll("details").forEach((fold, at) => (fold.open ||= opened[at]));
    if (first) reveal(main.querySelector(".message[aria-current]"));
    first = false;
    if (!chains) return;
    for (const [chain, own] of Object.entries((await fetched("splits")).splits)) {
      const slot = chains.querySelector(`[data-chain="${Number(chain)}"] .split`);
      if (slot) fill(slot, split(own, data.chains[chain - 1]));
    }
  };
}
