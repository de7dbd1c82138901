// A chain token by token. A turn gets its spans only near the screen, since an episode may have 100,000 tokens.

import { empty, fill, h } from "./dom.js";
import { count, decimal, number, percent, signed } from "./format.js";
import { turn } from "./messages.js";

const GIVEN_SHOWN = 48; // of the first prompt, which is mostly the same in every episode
const SHADES = [0.9, 0.6, 0.3, 0.1, 0]; // the least probability of each
const SHADE_LABELS = ["≥ 90%", "≥ 60%", "≥ 30%", "≥ 10%", "< 10%"];

/** Says what the run did with a chain or an episode. */
export function trainingNote({ step, is_known, uses }) {
  if (!is_known) return `Step ${step} took it. Whether it carried loss, and its advantage, are unknown.`;
  if (!uses.length) return step == null ? "No step of this run trained on it." : `Step ${step} gave it no loss.`;
  const sentences = uses.map((use) => {
    const trainer = use.drill ? "The drills imitated it" : `Step ${use.step} trained on it`;
    return `${trainer}, with advantage ${signed(use.advantage, decimal)}.`;
  });
  return [...new Set(sentences)].join(" ");
}

function tokensOf(turnData, isTrained) {
  const firstSampled = turnData.ids.length - turnData.logprobs.length;
  return turnData.ids.map((id, index) => ({
    id,
    position: turnData.start + index,
    text: turnData.texts[index],
    logprob: turnData.logprobs[index - firstSampled],
    hasLoss: isTrained && turnData.loss_mask[index] === 1,
  }));
}

function span({ text, logprob, hasLoss }) {
  if (logprob == null) return h("span.given", text);
  const shade = SHADES.findIndex((least) => Math.exp(logprob) >= least);
  return h(`span.sampled.p${shade}.${hasLoss ? "loss" : ""}`, text);
}

function describe({ position, id, text, logprob, hasLoss }) {
  const chance = logprob == null ? "given" : `${percent(Math.exp(logprob))} · log ${number(logprob)}`;
  return [`#${position}`, `id ${id}`, JSON.stringify(text), chance, hasLoss && "loss"].filter(Boolean).join(" · ");
}

const joined = (tokens) => tokens.map((token) => token.text).join("");

function turnFacts({ ids, logprobs }) {
  const mean = logprobs.reduce((sum, value) => sum + value, 0) / (logprobs.length || 1);
  const given = ids.length - logprobs.length;
  return h(
    "span.dim.facts",
    `${number(given)} given · ${number(logprobs.length)} sampled · mean log-probability ${number(mean)}`,
  );
}

/** Returns the function that draws a chain's tokens. `keep` spares the turns that a live episode already shows. */
export function tokenView(keep, signal) {
  const readout = h("span.readout.mono", "Point at a token");
  const tokensIn = new WeakMap();
  const observer = new IntersectionObserver(
    (entries) => {
      for (const { target, isIntersecting } of entries) {
        if (isIntersecting) fill(target, tokensIn.get(target).map(span));
        else if (target.childElementCount) fill(target, joined(tokensIn.get(target)));
      }
    },
    { rootMargin: "600px" },
  );
  signal.addEventListener("abort", () => observer.disconnect());

  function block(tokens) {
    function read({ target }) {
      const token = tokens[[...element.children].indexOf(target)];
      if (token) fill(readout, describe(token));
    }
    const element = h("pre.tokens", { onpointerover: read }, joined(tokens));
    tokensIn.set(element, tokens);
    observer.observe(element);
    return element;
  }

  function drawTurn(turnData, index, isTrained, place, marks) {
    const tokens = tokensOf(turnData, isTrained);
    const folded = index ? 0 : Math.max(0, tokens.length - turnData.logprobs.length - GIVEN_SHOWN);
    const unfold = ({ target }) => target.replaceWith(block(tokens.slice(0, folded)));
    const label = `Show the first ${count(folded, "token")}`;
    const button = folded > 0 && h("button.more", { "aria-label": label, onclick: unfold });
    return turn(index + 1, turnData.call_id, place, [marks, turnFacts(turnData)], button, block(tokens.slice(folded)));
  }

  return (data, place, marksOf) => {
    if (!data.turns.length) return empty("This chain has no token ids: a hosted model or a script gave its replies.");
    const isTrained = data.training.uses.length > 0;
    const shades = SHADE_LABELS.map((label, shade) => h(`span.sampled.p${shade}`, label));
    const key = h("span.tokens", h("span.given", "given"), shades, isTrained && h("span.sampled.loss", "carried loss"));
    const missing = `The tokenizer of ${data.model} is not on this machine, so these are ids. To read them, add --tokenizer.`;
    return [
      !data.spelled && h("p.notice", missing),
      h("div.token-key", h("p.training", trainingNote(data.training)), key, readout),
      data.turns.map((turnData, index) => {
        const marks = marksOf(turnData.call_id);
        const version = [turnData.call_id, isTrained, marks.length];
        return keep(version, () => drawTurn(turnData, index, isTrained, place, marks));
      }),
    ];
  };
}
