// The row of filters. Each is a part of the address, so any choice can be linked to.

import { go, h, link, words } from "./dom.js";

const FIELDS = {
  search: "Search messages, evidence and ids",
  task: "Task, or shell/*",
  phase: "Phase",
  min_reward: "Reward ≥",
  max_reward: "Reward ≤",
  weight_version: "Weights",
};
const MENUS = ["outcome", "tier", "finding", "failure"];

export function filters(view, params, choices, menus = MENUS) {
  const submit = (event) => {
    event.preventDefault();
    go(view, { ...params, ...Object.fromEntries(new FormData(event.currentTarget)), page: null });
  };
  const { name: focused, selectionStart, selectionEnd } = document.activeElement ?? {};
  const field = ([name, label]) =>
    h("input", { name, value: params[name], placeholder: label, "aria-label": label, title: label, autocomplete: "off", inputmode: /reward|version/.test(name) && "decimal" });
  const menu = (name) =>
    h(
      `select.${params[name] ? "set" : ""}`,
      { name, "aria-label": name },
      h("option", { value: "" }, name[0].toUpperCase() + name.slice(1)),
      choices[name].map((value) => h("option", { value, selected: value === params[name] }, value === "any" ? `any ${name}` : words(value))),
    );
  const given = Object.keys(params).filter((name) => !["run", "sort", "page"].includes(name));
  const others = given.filter((name) => !(name in FIELDS) && !menus.includes(name) && !(view === "suspects" && name === "suspect"));
  const form = h(
    "form.filters",
    { onsubmit: submit, onchange: (event) => event.target.tagName === "SELECT" && submit(event) },
    Object.entries(FIELDS).map(field),
    menus.map(menu),
    h("button", "Filter"),
    others.map((name) => link(view, { ...params, [name]: null, page: null }, h("span.tag.accent", `${words(name)}: ${params[name]} ×`))),
    given.length > 0 && link(view, { run: params.run }, "Clear"),
  );
  queueMicrotask(() => {
    form.elements[focused]?.focus();
    form.elements[focused]?.setSelectionRange?.(selectionStart, selectionEnd);
  });
  return form;
}
