// A conversation's messages.

import { count, h, link, number, tag, words } from "./dom.js";

const [LONG_CHARACTERS, LONG_LINES] = [2400, 24];
const expanded = new Set(); // so that a live episode, which is drawn again, keeps them whole
const INLINE_IMAGE = /^data:image\/(png|jpeg|gif|webp);base64,/;

/** A long text shows its start and end, until it is asked for whole. */
export function text(content, kind = "") {
  if (!content) return null;
  const lines = content.split("\n");
  const start = lines.slice(0, LONG_LINES - 8).join("\n").slice(0, LONG_CHARACTERS - 800);
  const end = lines.slice(-4).join("\n").slice(-400);
  const hidden = content.length - start.length - end.length;
  if (hidden < 200 || expanded.has(content) || (content.length <= LONG_CHARACTERS && lines.length <= LONG_LINES)) return h(`pre.${kind}`, content);
  const expand = () => {
    expanded.add(content);
    block.replaceChildren(content);
  };
  const block = h(`pre.${kind}`, start, h("button.more", { onclick: expand }, `Show ${number(hidden)} more characters`), end);
  return block;
}

function toolCall({ name, arguments: given }) {
  let fields;
  try {
    const value = JSON.parse(given);
    // JSON.parse rounds long numbers, and then the text is the truer account.
    if (value?.constructor === Object && !/[:,[]\s*-?\d{16}/.test(given)) fields = Object.entries(value);
  } catch {}
  const field = ([key, value]) => [h("dt", key), h("dd", text(typeof value === "string" ? value : JSON.stringify(value)))];
  return h("div.action", h("b", name), fields ? h("dl", fields.map(field)) : text(given));
}

/** An image at an address is never fetched. */
const image = ({ url }) => (INLINE_IMAGE.test(url) ? h("img", { src: url, alt: "an image in the message" }) : h("p.dim", `image: ${url.slice(0, 300)}`));

export const body = (message) => [
  text(message.reasoning, "reasoning"),
  text(message.content),
  message.images.map(image),
  message.tool_calls.map(toolCall),
  !message.reasoning && !message.content && !message.images.length && !message.tool_calls.length && h("p.dim", "(empty)"),
];

export function callTags(call) {
  return [
    call.status !== "delivered" && tag(call.status, "bad"),
    call.finish_reason === "length" && tag("cut off", "warn"),
    call.malformed && tag("malformed call", "bad"),
  ];
}

export const role = (message) => (message.role === "tool" ? `result${message.name ? ` of ${message.name}` : ""}` : message.role);

function recall({ namespace, action, records, error }) {
  const said = [action && words(action), records.length > 0 && `records ${records.join(" ")}`, error].filter(Boolean);
  return said.length > 0 && h("p.dim", `Memory ${namespace}: ${said.join(", ")}`);
}

/** `marks` has, by call id, what is said of that call: failures, findings and sub-agents. */
export function message(own, turn, place, marks) {
  const { call } = own;
  const facts = call && [count(call.completion_tokens, "token"), call.trainable ? `weights ${call.weight_version}` : call.model, `${call.seconds.toFixed(1)} s`];
  return h(
    `article.message.${call ? "reply" : own.role}`,
    { "data-call": call?.call_id, "aria-current": call && call.call_id === place.call && "true" },
    h(
      "header",
      call ? link("episode", { ...place, call: call.call_id }, h("b", `turn ${turn}`)) : h("b", role(own)),
      call && [callTags(call), marks.get(call.call_id), h("span.dim.facts", facts.join(" · "))],
    ),
    call?.added.map((added) => h("details", h("summary", "What the gateway added to the prompt"), text(added.content))),
    call?.memory && recall(call.memory),
    body(own),
    call?.error && text(call.error, "error"),
    call?.ignored.length > 0 && h("p.dim", `Ignored in the request: ${call.ignored.map(words).join(", ")}`),
  );
}
