// Elements, links and requests. A string always becomes a text node: nothing in this page parses markup.

import { number } from "./format.js";

function build(element, classes, rest) {
  element.classList.add(...classes.filter(Boolean));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

/** Sets the children. Null, false and "" are none. A child that stays is not moved, so the reader's place holds. */
export function fill(element, ...children) {
  const nodes = children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : new Text(child)));
  const wanted = new Set(nodes);
  for (const child of [...element.childNodes]) if (!wanted.has(child)) child.remove();
  let next = element.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else element.insertBefore(node, next);
  }
  return element;
}

/** Makes keep(data, build), which builds an element only once for the same data. */
export function keeper() {
  const kept = new Map();
  return (data, build) => {
    const key = JSON.stringify(data);
    if (!kept.has(key)) kept.set(key, build());
    return kept.get(key);
  };
}

/** h("a.tag.good", {href}, "text"). */
export function h(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  return build(document.createElement(tag), classes, rest);
}

export function svg(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, rest);
}

function query(params) {
  const given = Object.entries(params).filter(([, value]) => value != null && value !== "");
  return new URLSearchParams(given).toString();
}

export const href = (view, params) => `#/${view}?${query(params)}`;
export const link = (view, params, ...children) => h("a", { href: href(view, params) }, children);
export const go = (view, params) => (location.hash = href(view, params));

/** A number that links to what is behind it. It keeps the colour of text, or a table would be all blue. */
export const figure = (view, params, text) => h("a.figure", { href: href(view, params) }, text);

/** The server's refusal, or its silence. The message is for the user. */
export class Refusal extends Error {}

export async function get(view, params, signal) {
  let response, text;
  try {
    response = await fetch(`api/${view}?${query(params)}`, { signal });
    text = await response.text();
  } catch {
    throw new Refusal("The viewer does not answer. Is `rolltap view` still running?");
  }
  if (response.ok) return JSON.parse(text);
  throw new Refusal(text.startsWith("{") ? JSON.parse(text).error : `The viewer answered ${response.status}.`);
}

export const tag = (text, tone = "") => h(`span.tag.${tone}`, text);
export const empty = (...text) => h("p.empty", text);
export const card = (title, ...body) => h("section.card", h("h2", title), body);

export function rewardTag({ reward, failed }) {
  if (reward == null) return tag("unscored");
  return h(`span.tag.reward.${failed ? "bad" : "good"}`, number(reward));
}

export function progress(left, label) {
  if (!left) return null;
  return h("span.progress", h("progress", { value: 1 - left }), `${label}… ${Math.floor(100 * (1 - left))}%`);
}

/** A column has a `title`, a `cell(row)`, and perhaps a `kind`: its classes. */
export function table(columns, rows, rowOf = (_, cells) => h("tr", cells)) {
  const shown = columns.filter(Boolean);
  const head = shown.map(({ title, kind = "" }) => h(`th.${kind}`, title));
  const cells = (row) => shown.map(({ cell, kind = "", hint }) => h(`td.${kind}`, { title: hint?.(row) }, cell(row)));
  const body = rows.map((row) => rowOf(row, cells(row)));
  return h("table", h("thead", h("tr", head)), h("tbody", body));
}

export const tableCard = (name, ...body) => h(`section.card.table.${name}`, body);

/** `options` are pairs of a value and its label. */
export function menu(label, options, chosen, choose) {
  return h(
    "select",
    { "aria-label": label, onchange: (event) => choose(event.target.value) },
    options.map(([value, text]) => h("option", { value, selected: value === chosen }, text)),
  );
}
