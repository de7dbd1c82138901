// A group's episodes side by side, the most reinforced first.

import { card, count, fill, h, link, number, rewardTag, tag, words } from "./dom.js";
import { confessedTag, failureTag } from "./episodes.js";
import { body, callTags, role, text } from "./messages.js";

function advantage(value, largest) {
  if (value == null) return h("p.dim", "Unscored, so it is out of the baseline.");
  const bar = h(`div.swing.${value < 0 ? "down" : "up"}`, { style: { "--share": Math.abs(value) / largest } });
  return h("div.advantage", h("span.dim", "advantage"), bar, h("b", `${value > 0 ? "+" : ""}${value.toFixed(2)}`));
}

function member(own, run, largest, shared) {
  const said = own.messages.map((one) => h(`div.message.${one.call ? "reply" : one.role}`, !one.call && h("header", h("b", role(one))), body(one), one.call && callTags(one.call)));
  if (own.gap) said.splice(own.gap.at, 0, h("p.dim", `${count(own.gap.count, "message")} left out`));
  const score = (one) => h("p", h("b", `${one.name}${one.audit ? " (audit)" : ""} ${number(one.value)} `), h("span.dim", one.evidence));
  return h(
    "section.card.member",
    h("header", h("span.mono.cut", link("episode", { run, id: own.episode_id }, own.episode_id)), rewardTag(own.reward)),
    advantage(own.advantage, largest),
    !shared && text(own.asked),
    said,
    h("div.scores", own.scores.map(score)),
    h("div.tags", own.status !== "done" && tag(own.status), own.failure !== "unclassified" && failureTag(own.failure), own.findings.map((kind) => tag(words(kind), "warn")), confessedTag(own)),
  );
}

export function group(main, { run, id }) {
  fill(main, h("div.results"));
  return ({ members, size, scored, mean }) => {
    const largest = Math.max(...members.map((own) => Math.abs(own.advantage ?? 0)));
    const [{ asked, task_id: task }] = members;
    const shared = members.every((own) => own.asked === asked);
    const facts = [task && link("episodes", { run, task }, task), link("episodes", { run, group: id }, count(size, "episode")), h("span", `mean reward ${number(mean)}`)];
    fill(
      main.firstChild,
      h("div.heading", h("h1", "Group ", h("span.mono", id)), h("span.facts.dim", facts)),
      scored > 1 && !largest && h("div.verdict", h("p", h("b", "tied"), h("span", "All have one reward, so this group gives no gradient."))),
      shared && asked && card("Instruction", text(asked)),
      size > members.length && h("p.dim", `These are the first ${members.length}.`),
      h("div.members", members.map((own) => member(own, run, largest || 1, shared))),
    );
  };
}
