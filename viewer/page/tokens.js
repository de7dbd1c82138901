// A chain token by token. A turn gets its spans only near the screen, since an episode may have 100,000 tokens.

import { count, empty, fill, h, link, number, percent } from "./dom.js";

const GIVEN_SHOWN = 48;
const SHADES = [0.9, 0.6, 0.3, 0.1, 0]; // the least probability of each
const shade = (logprob) => SHADES.findIndex((least) => Math.exp(logprob) >= least);

function spans(turn, loss) {
  const first = turn.ids.length - turn.logprobs.length;
  return turn.texts.map((text, at) => {
    const span = document.createElement("span");
    span.className = at < first ? "given" : `sampled p${shade(turn.logprobs[at - first])}${loss ? " loss" : ""}`;
    span.textContent = text;
    return span;
  });
}

export function tokens(data, place, marks, signal) {
  if (!data.turns.length) return empty("This chain has no token ids: a hosted model or a script gave its replies.");
  const readout = h("span.readout.mono", "Point at a token");
  const turnOf = new Map();
  const observer = new IntersectionObserver(
    (entries) => {
      for (const { target, isIntersecting } of entries) {
        const turn = turnOf.get(target);
        if (isIntersecting) fill(target, spans(turn, data.loss));
        else if (target.childElementCount) fill(target, turn.texts.join(""));
      }
    },
    { rootMargin: "600px" },
  );
  signal.addEventListener("abort", () => observer.disconnect());

  function read({ target, currentTarget }) {
    const [turn, at] = [turnOf.get(currentTarget), Array.prototype.indexOf.call(currentTarget.children, target)];
    if (at < 0) return;
    const logprob = turn.logprobs[at - turn.ids.length + turn.logprobs.length];
    const chance = logprob == null ? "given" : `${percent(Math.exp(logprob))} · log ${number(logprob)}`;
    fill(readout, `#${turn.start + at} · id ${turn.ids[at]} · ${JSON.stringify(turn.texts[at])} · ${chance} · ${logprob != null && data.loss ? "loss" : "no loss"}`);
  }

  function part(turn, from, to, logprobs) {
    const own = { start: turn.start + from, ids: turn.ids.slice(from, to), texts: turn.texts.slice(from, to), logprobs };
    const text = h("pre.tokens", { onpointerover: read }, own.texts.join(""));
    turnOf.set(text, own);
    observer.observe(text);
    return text;
  }

  const block = (turn, at) => {
    // The first prompt is mostly the same in every episode, and would push the sampled tokens off the screen.
    const folded = at ? 0 : Math.max(0, turn.ids.length - turn.logprobs.length - GIVEN_SHOWN);
    const unfold = ({ target }) => target.replaceWith(part(turn, 0, folded, []));
    const text = [folded > 0 && h("button.more", { onclick: unfold }, `Show the first ${count(folded, "token")}`), part(turn, folded, undefined, turn.logprobs)];
    const mean = turn.logprobs.reduce((sum, value) => sum + value, 0) / turn.logprobs.length;
    const facts = `${number(turn.ids.length - turn.logprobs.length)} given · ${number(turn.logprobs.length)} sampled · mean log-probability ${number(mean || 0)}`;
    const title = link("episode", { ...place, call: turn.call_id }, h("b", `turn ${at + 1}`));
    return h("article.message", { "data-call": turn.call_id, "aria-current": turn.call_id === place.call && "true" }, h("header", title, marks.get(turn.call_id), h("span.dim.facts", facts)), text);
  };
  const keys = ["≥ 90%", "≥ 60%", "≥ 30%", "≥ 10%", "< 10%"].map((label, at) => h(`span.sampled.p${at}`, label));
  return [
    !data.spelled && h("p.notice", `The tokenizer of ${data.model} is not on this machine, so these are ids. Start the viewer with --tokenizer to read them.`),
    h("div.token-key", h("span.tokens", h("span.given", "given"), keys, data.loss ? h("span.sampled.loss", "carries loss") : h("span.given", "none carries loss")), readout),
    data.turns.map(block),
  ];
}
