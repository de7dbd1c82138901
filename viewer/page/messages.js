// A conversation's messages.

import { h, link, tag } from "./dom.js";
import { count, seconds, words } from "./format.js";
import { text } from "./text.js";

const INLINE_IMAGE = /^data:image\/(png|jpeg|gif|webp);base64,/;
const LONG_NUMBER = /[:,[]\s*-?\d{16}/;

/** A tool call's arguments by name. Null if its text is the truer account, as where JSON.parse would round a number. */
function argumentsOf(json) {
  try {
    const value = JSON.parse(json);
    return value?.constructor === Object && !LONG_NUMBER.test(json) ? Object.entries(value) : null;
  } catch {
    return null;
  }
}

function toolCall(call) {
  const rows = argumentsOf(call.arguments)?.map(([name, value]) => {
    const shown = typeof value === "string" ? value : JSON.stringify(value);
    return [h("dt", name), h("dd", text(shown))];
  });
  return h("div.action", h("b", call.name), rows ? h("dl", rows) : text(call.arguments));
}

/** An image at an address is never fetched. */
function image({ url }) {
  if (INLINE_IMAGE.test(url)) return h("img", { src: url, alt: "an image in the message" });
  return h("p.dim", `image: ${url.slice(0, 300)}`);
}

export function body({ reasoning, content, images, tool_calls }) {
  const parts = [text(reasoning, "reasoning"), text(content), ...images.map(image), ...tool_calls.map(toolCall)];
  return parts.some(Boolean) ? parts : h("p.dim", "(empty)");
}

export function callTags(call) {
  return [
    call.route && tag(`route ${call.route}`, "accent"),
    !call.route && call.purpose !== "task" && tag(`${call.purpose} call`),
    call.status !== "delivered" && tag(call.status, "bad"),
    call.finish_reason === "length" && tag("cut off", "warn"),
    call.malformed && tag("malformed call", "bad"),
  ];
}

export function role(message) {
  if (message.role !== "tool") return message.role;
  return message.name ? `result of ${message.name}` : "result";
}

function recall({ namespace, action, records, error }) {
  const said = [action && words(action), records.length > 0 && `records ${records.join(" ")}`, error].filter(Boolean);
  return said.length > 0 && h("p.dim", `Memory ${namespace}: ${said.join(", ")}`);
}

function callFacts(call) {
  const isScripted = !call.trainable && !call.sampled_tokens && call.status === "delivered";
  if (isScripted) return null;
  const isPolicy = call.trainable && !call.route;
  const source = isPolicy ? `weights ${call.weight_version}` : call.model;
  const facts = [count(call.sampled_tokens, "token"), source, seconds(call.seconds)];
  return h("span.dim.facts", facts.filter(Boolean).join(" · "));
}

/** A message that came in a request. */
export const given = (message) =>
  h(`article.message.${message.role}`, h("header", h("b", role(message))), body(message));

/** The frame of one turn, as text or as tokens. */
export function turn(number, callId, place, header, ...content) {
  const title = link("episode", { ...place, call: callId }, h("b", `turn ${number}`));
  const attributes = { "data-call": callId, "aria-current": callId === place.call && "true" };
  return h("article.message.reply", attributes, h("header", title, header), content);
}

/** `marks` are what is said of its call: failures, findings and sub-agents. */
export function reply(message, number, place, marks) {
  const { call } = message;
  return turn(
    number,
    call.call_id,
    place,
    [callTags(call), marks, callFacts(call)],
    call.added.map((added) => h("details", h("summary", "What the gateway added to the prompt"), text(added.content))),
    call.memory && recall(call.memory),
    body(message),
    text(call.error, "error"),
    call.ignored.length > 0 && h("p.dim", `Ignored in the request: ${call.ignored.map(words).join(", ")}`),
  );
}
