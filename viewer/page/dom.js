// Elements, links and formats. A string always becomes a text node: nothing in this page parses markup.

function build(element, classes, rest) {
  if (classes.length) element.setAttribute("class", classes.join(" "));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

/** Replaces the children. Null, false and "" are none. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

/** h("a.tag.good", {href}, "text"). */
export function h(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  return build(document.createElement(tag), classes.filter(Boolean), rest);
}

export function svg(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes.filter(Boolean), rest);
}

export function query(params) {
  return new URLSearchParams(Object.entries(params).filter(([, value]) => value != null && value !== "")).toString();
}

export const href = (view, params) => `#/${view}?${query(params)}`;
export const link = (view, params, ...children) => h("a", { href: href(view, params) }, children);
export const go = (view, params) => (location.hash = href(view, params));

export async function get(view, params, signal) {
  const response = await fetch(`api/${view}?${query(params)}`, { signal });
  const text = await response.text();
  if (response.ok) return text;
  throw new RangeError(text.startsWith("{") ? JSON.parse(text).error : `the viewer answered ${response.status}`);
}

const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 3 });
const TIME = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "medium" });

export const number = (value) =>
  value == null ? "–" : value && Math.abs(value) < 0.001 ? value.toExponential(1) : NUMBER.format(value);
export const percent = (value) => (value == null ? "–" : value > 0 && value < 0.001 ? "<0.1%" : `${+(100 * value).toFixed(1)}%`);
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");
export const time = (iso) => (iso ? TIME.format(new Date(iso)) : "–");

export const tag = (text, tone = "") => h(`span.tag.${tone}`, text);
export const empty = (...text) => h("p.empty", text);
export const card = (title, ...body) => h("section.card", h("h2", title), body);
export const rewardTag = (value) =>
  value == null ? tag("unscored") : h(`span.tag.reward.${value >= 0.5 ? "good" : "bad"}`, number(value));
export const progress = (left, label) =>
  left > 0 && h("span.progress", h("progress", { value: 1 - left }), `${label}… ${Math.floor(100 * (1 - left))}%`);
