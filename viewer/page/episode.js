// One episode: why it failed, its chains, one chain as text or tokens, and the evidence.
// A live one is drawn again as it grows. What has not changed stays in place, so that the text does not jump.

import { chainTree } from "./chains.js";
import { empty, fill, get, h, href, keeper, link, Refusal, rewardTag, tag } from "./dom.js";
import { REASONS } from "./episodes.js";
import { evidence } from "./evidence.js";
import { count, phaseAndStep, time, words } from "./format.js";
import { given, reply } from "./messages.js";
import { markMatches, plain, text, unfold } from "./text.js";
import { tokenView } from "./tokens.js";

function heading({ episode, summary }, run) {
  const { task_id: task, group_id: group } = episode;
  const phase = phaseAndStep(summary.phase, summary.step);
  const isCompared = task && summary.phase === "heldout";
  const facts = [
    task && link("episodes", { run, task }, `task ${task}`),
    isCompared
      ? link("changes", { run, task }, "before and after")
      : group && link("group", { run, id: group }, "its group"),
    phase && h("span", phase),
    h("span", count(summary.turns ?? 0, "turn")),
    h("span", time(episode.started_at)),
  ];
  return h(
    "div.heading",
    h("h1.mono", episode.episode_id),
    h("span.dim", "reward"),
    rewardTag(summary),
    episode.status !== "done" && tag(episode.status),
    episode.origin !== "policy" && tag(episode.origin, "accent"),
    h("span.facts.dim", facts),
  );
}

function verdicts(data, place) {
  const line = (label, ...rest) => h("div", h("b", label), rest);
  const failure = ({ kind, evidence, meaning, call_id }) =>
    line(
      kind === "unclassified" ? "failed" : words(kind),
      h("span.mono", plain(evidence || meaning)),
      call_id && link("episode", { ...place, chain: null, call: call_id }, "See the call"),
    );
  const doubts = (data.summary.suspect ?? []).map((why) => REASONS[why]).join(" ");
  const missing = `Call ${data.missing_call} is missing, and later calls build on it.`;
  const { detail, cue } = data.episode;
  return [
    data.failures.length > 0 && h("div.verdict.bad", data.failures.map(failure)),
    doubts && h("div.verdict.warn", line("suspect", h("span", doubts))),
    data.missing_call && h("div.verdict.warn", line("incomplete", h("span", missing))),
    detail && h("div.verdict", line("ended", text(detail))),
    cue && h("div.verdict", line("cue", text(cue))),
  ];
}

/** What is said of one call: its failures, its findings, and the sub-agents that it started. */
function marksOf(callId, data, place) {
  const kindsAt = (items) => [...new Set(items.filter((item) => item.call_id === callId).map((item) => item.kind))];
  const subAgent = ({ number }) =>
    link("episode", { ...place, call: null, chain: number }, tag(`starts sub-agent ${number} →`, "accent"));
  return [
    ...kindsAt(data.failures).map((kind) => tag(kind === "unclassified" ? "failed" : words(kind), "bad")),
    ...kindsAt(data.findings).map((kind) => tag(words(kind), "warn")),
    ...data.chains.filter((chain) => chain.caller === callId).map(subAgent),
  ];
}

function toolsFold(tools) {
  const tool = ({ name, description, parameters }) =>
    h("details", h("summary", h("span.mono", name)), text(description), text(parameters));
  return h("details.fold.tools", h("summary", count(tools.length, "tool")), tools.map(tool));
}

/** What comes before the instruction is the same in every episode, so it is folded away. */
function conversation(data, place, keep) {
  let turns = 0;
  const messages = data.messages.map((message, index) => {
    if (!message.call) return keep([index, message], () => given(message));
    turns += 1;
    const marks = marksOf(message.call.call_id, data, place);
    return keep([index, message, marks.length], () => reply(message, turns, place, marks));
  });
  const start = Math.max(0, data.messages.findIndex((message) => message.call) - 1);
  const earlierFold = () => h("details.fold", h("summary", count(start, "earlier message")), messages.slice(0, start));
  return [
    data.tools.length > 0 && keep(data.tools, () => toolsFold(data.tools)),
    start > 0 && keep(["earlier", data.chain, start], earlierFold),
    messages.slice(start),
  ];
}

function conversationHeading(data, place) {
  const mode = (label, show) => {
    const attributes = { href: href("episode", { ...place, show }), "aria-current": place.show === show && "true" };
    return h("a", attributes, label);
  };
  const title = data.chains.length > 1 ? `Chain ${data.chain}` : "Conversation";
  return h("div.heading", h("h2", title), h("nav.switch", mode("Text", undefined), mode("Tokens", "tokens")));
}

/** Marks a search's text everywhere. Returns the mark that the search found. */
function markSearch(root, match) {
  if (!match) return null;
  for (const block of root.querySelectorAll("pre:not(.tokens, .tools *), .findable")) markMatches(block, match.text);
  return root.querySelector(match.table === "calls" ? ".conversation mark" : ":is(.verdict, .evidence) mark");
}

/** A message has a guessed height until it nears the screen, so one jump falls wide. */
function reveal(target, tries = 8) {
  const { top, bottom } = target.getBoundingClientRect();
  const isWhole = top >= 100 && bottom <= innerHeight;
  if (!isWhole) target.scrollIntoView({ block: target.tagName === "MARK" ? "center" : "start" });
  if (tries) requestAnimationFrame(() => reveal(target, tries - 1));
}

export function episode(main, params, { signal, moved, returning }) {
  const results = h("div.results");
  const columns = h("div.columns");
  const tree = h("aside.tree");
  const section = h("section.conversation");
  const aside = h("aside.evidence");
  const keep = keeper();
  const drawTokens = tokenView(keep, signal);
  const ask = (view, chain) => get(view, { run: params.run, id: params.id, chain }, signal);
  let splits = {};
  let isFirst = true;
  if (moved) fill(main, results);

  async function chainOf(data, place) {
    if (!data.chain) return empty("It made no call.");
    if (params.show !== "tokens") return conversation(data, place, keep);
    try {
      return drawTokens(await ask("tokens", data.chain), place, (callId) => marksOf(callId, data, place));
    } catch (error) {
      if (!(error instanceof Refusal) || signal.aborted) throw error;
      return h("p.notice", error.message);
    }
  }

  return async (data) => {
    const place = { ...params, chain: data.chain };
    const hasTree = data.chains.length > 1;
    const { scores, findings, confessions, answer, changes } = data;
    fill(section, conversationHeading(data, place), await chainOf(data, place));
    fill(
      aside,
      keep([scores, findings, confessions, answer, changes], () => evidence(data, place)),
    );
    if (hasTree) fill(tree, chainTree(data.chains, splits, place));
    fill(columns, hasTree && tree, section, aside);
    fill(results, heading(data, params.run), verdicts(data, place), columns);
    fill(main, results);

    const found = markSearch(results, data.match);
    const current = results.querySelector(".message[aria-current]");
    if (isFirst && found) unfold(found);
    if (isFirst && !returning && (current || found)) reveal(current ?? found);
    isFirst = false;

    if (hasTree) {
      ({ splits } = await ask("splits"));
      fill(tree, chainTree(data.chains, splits, place));
    }
  };
}
