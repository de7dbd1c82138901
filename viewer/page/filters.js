// The row of filters. Each is a part of the address, so any choice can be linked to.

import { get, go, h, link, tag } from "./dom.js";
import { phaseName, words } from "./format.js";

const INPUTS = {
  search: "Search all text",
  task: "Task",
  min_reward: "Reward ≥",
  max_reward: "Reward ≤",
  weight_version: "Weights",
};
const NO_FILTERS = ["run", "sort", "page", "value"];

function input(name, label, value) {
  return h("input", {
    name,
    value,
    placeholder: label,
    "aria-label": label,
    autocomplete: "off",
    list: name === "task" && "tasks",
    inputmode: /reward|version/.test(name) && "decimal",
  });
}

function select(name, values, chosen) {
  const offered = !chosen || values.includes(chosen) ? values : [...values, chosen];
  const label = (value) => (value === "any" ? `any ${name}` : phaseName(words(value)));
  return h(
    `select.${chosen ? "set" : ""}`,
    { name, "aria-label": name },
    h("option", { value: "" }, name[0].toUpperCase() + name.slice(1)),
    offered.map((value) => h("option", { value, selected: value === chosen }, label(value))),
  );
}

/** A filter that came with a link, and has no control of its own. A click removes it. */
function chip(view, params, name) {
  const isField = name === "field";
  const text = isField ? `${params.field}: ${params.value ?? "unknown"}` : `${words(name)}: ${params[name]}`;
  const without = { ...params, [name]: null, value: isField ? null : params.value, page: null };
  return link(view, without, tag(`${text} ×`, "accent"));
}

/** A new form takes the old one's place, and the user may be typing. */
function keepFocus(form) {
  const { name, selectionStart, selectionEnd } = document.activeElement ?? {};
  setTimeout(() => {
    form.elements[name]?.focus();
    form.elements[name]?.setSelectionRange?.(selectionStart, selectionEnd);
  });
}

export async function filters(view, params, { signal }, menus) {
  const { choices } = await get("choices", { run: params.run }, signal);
  function submit(event) {
    event.preventDefault();
    go(view, { ...params, ...Object.fromEntries(new FormData(event.currentTarget)), page: null });
  }
  const given = Object.keys(params).filter((name) => !NO_FILTERS.includes(name));
  const hasControl = (name) => name in INPUTS || menus.includes(name) || (view === "suspects" && name === "suspect");
  const tasks = choices.task.map((value) => h("option", { value }));
  const form = h(
    "form.filters",
    { onsubmit: submit, onchange: (event) => event.target.tagName === "SELECT" && submit(event) },
    Object.entries(INPUTS).map(([name, label]) => input(name, label, params[name])),
    h("datalist", { id: "tasks" }, tasks),
    menus.map((name) => select(name, choices[name], params[name])),
    h("button", "Filter"),
    given.filter((name) => !hasControl(name)).map((name) => chip(view, params, name)),
    given.length > 0 && link(view, { run: params.run }, "Clear"),
  );
  keepFocus(form);
  return form;
}
