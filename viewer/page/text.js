// A model's or a tool's text: with a terminal's colours, with a long middle folded away, and with a search marked.

import { h } from "./dom.js";
import { number } from "./format.js";

const START = { lines: 16, characters: 1600 };
const END = { lines: 4, characters: 400 };
const LEAST_FOLDED = { lines: 8, characters: 400 };
// A control sequence, whose parameters and last letter are captured, or a command such as one that sets a title.
const ESCAPE = /\x1b\[([0-?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\x1b\([0-~]/g;
const COLOURS = ["grey", "red", "green", "yellow", "blue", "magenta", "cyan", "grey"];

export const plain = (content) => content.replace(ESCAPE, "");

/** Applies a "select graphic rendition" sequence. Of its styles, only bold and the 16 text colours are shown. */
function restyled(style, parameters) {
  let { colour, bold } = style;
  const codes = parameters.split(";").map(Number);
  while (codes.length) {
    const code = codes.shift();
    if (code === 0 || code === 39) colour = "";
    if (code === 0 || code === 22) bold = false;
    if (code === 1) bold = true;
    if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) colour = COLOURS[code % 10];
    if (code === 38 || code === 48) {
      const [mode, index] = codes.splice(0, codes[0] === 5 ? 2 : 4);
      if (code === 38) colour = mode === 5 && index < 16 ? COLOURS[index % 8] : "";
    }
  }
  return { colour, bold };
}

/** Splits a text into runs of one style. Their `start` counts characters of the plain text. */
function styledRuns(content) {
  const runs = [];
  let style = { colour: "", bold: false };
  let read = 0;
  let start = 0;
  for (const escape of content.matchAll(ESCAPE)) {
    runs.push({ text: content.slice(read, escape.index), start, ...style });
    start += escape.index - read;
    read = escape.index + escape[0].length;
    if (escape[2] === "m") style = restyled(style, escape[1]);
  }
  runs.push({ text: content.slice(read), start, ...style });
  return runs;
}

function nodesBetween(runs, from, to) {
  return runs.map(({ text, start, colour, bold }) => {
    const part = text.slice(Math.max(0, from - start), Math.max(0, to - start));
    if (!part || (!colour && !bold)) return part;
    return h(`span.${colour && `ansi-${colour}`}.${bold ? "ansi-bold" : ""}`, part);
  });
}

/** The folded middle stays in the page, where the browser's own search finds and opens it. */
export function text(content, kind = "") {
  if (!content) return null;
  const runs = styledRuns(content);
  const whole = plain(content);
  const lines = whole.split("\n");
  const from = Math.min(START.characters, lines.slice(0, START.lines).join("\n").length);
  const to = whole.length - Math.min(END.characters, lines.slice(-END.lines).join("\n").length);
  const hasManyLines = lines.length >= START.lines + END.lines + LEAST_FOLDED.lines;
  if (to - from < LEAST_FOLDED.characters && !hasManyLines)
    return h(`pre.${kind}`, nodesBetween(runs, 0, whole.length));

  const middle = h("span.folded", { hidden: "until-found" }, nodesBetween(runs, from, to));
  const label = `Show ${number(to - from)} more characters`;
  const button = h("button.more", { "aria-label": label, onclick: () => middle.removeAttribute("hidden") });
  return h(`pre.${kind}`, nodesBetween(runs, 0, from), button, middle, nodesBetween(runs, to, whole.length));
}

/** Marks each place where a block of text holds what is sought, in either case. A match may span several nodes. */
export function markMatches(block, sought) {
  const pattern = new RegExp(sought.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu");
  const matches = [...block.textContent.matchAll(pattern)];
  if (!matches.length || block.querySelector("mark")) return;

  const nodes = [];
  const walker = document.createTreeWalker(block, NodeFilter.SHOW_TEXT);
  let length = 0;
  while (walker.nextNode()) {
    nodes.push({ node: walker.currentNode, start: length });
    length += walker.currentNode.length;
  }
  // From the last to the first, so that splitting a node leaves the earlier places as they are.
  for (const match of matches.toReversed()) {
    for (const { node, start } of nodes) {
      const from = Math.max(0, match.index - start);
      const to = Math.min(node.length, match.index + match[0].length - start);
      if (from >= to) continue;
      const range = new Range();
      range.setStart(node, from);
      range.setEnd(node, to);
      range.surroundContents(h("mark"));
    }
  }
}

/** Opens whatever folds hide an element. */
export function unfold(element) {
  for (let above = element; above; above = above.parentElement) {
    above.removeAttribute("hidden");
    if (above.tagName === "DETAILS") above.open = true;
  }
}
