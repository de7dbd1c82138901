// Episodes side by side: those of a group, or one task's before and after.

import { card, figure, fill, h, link, rewardTag, tag } from "./dom.js";
import { signs } from "./episodes.js";
import { count, decimal, meanFormat, number, signed, words } from "./format.js";
import { body, callTags, role } from "./messages.js";
import { plain, text } from "./text.js";
import { trainingNote } from "./tokens.js";

function message(said) {
  if (said.call) return h("div.message.reply", body(said), callTags(said.call));
  return h(`div.message.${said.role}`, h("header", h("b", role(said))), body(said));
}

function scoreLine({ name, audit, value, evidence }) {
  const label = audit ? `${name} (audit)` : name;
  return h("p", h("b", `${label} ${number(value)} `), h("span.dim", plain(evidence)));
}

/** `lead` goes under its header. */
function memberCard(member, run, lead, showsInstruction) {
  const messages = member.messages.map(message);
  if (member.gap) messages.splice(member.gap.at, 0, h("p.dim", `${count(member.gap.count, "message")} left out`));
  const place = { run, id: member.episode_id };
  const hasKind = member.failure && member.failure !== "unclassified";
  return h(
    "section.card.member",
    h("header", h("span.mono.cut", link("episode", place, member.episode_id)), rewardTag(member)),
    lead,
    showsInstruction && text(member.instruction),
    messages,
    member.other_chains > 0 && h("p", link("episode", place, `and ${count(member.other_chains, "more chain")}`)),
    h("div.scores", member.scores.map(scoreLine)),
    h("div.tags", hasKind && tag(words(member.failure), "bad"), signs(member)),
  );
}

/** The members' one instruction. Null if they differ. */
function sharedInstruction(members) {
  const [{ instruction }] = members;
  const isShared = instruction && members.every((member) => member.instruction === instruction);
  return isShared ? card("Instruction", text(instruction)) : null;
}

/** The one advantage that RL trained an episode with. Null if there were none, or several. */
function advantageOf({ training }) {
  const values = new Set(training.uses.filter((use) => !use.drill).map((use) => use.advantage));
  return values.size === 1 ? [...values][0] : null;
}

function advantageBar(member, largest) {
  const value = advantageOf(member);
  if (value == null) return h("p.dim.training", trainingNote(member.training));
  const bar = h(`div.swing.${value < 0 ? "down" : "up"}`, { style: { "--share": Math.abs(value) / (largest || 1) } });
  return h("div.advantage", h("span.dim", "advantage"), bar, h("b", signed(value, decimal)));
}

export function group(main, { run, id }, context) {
  const results = h("div.results");
  fill(main, results);
  const format = meanFormat(context.runNamed(run));
  return ({ members, total }) => {
    const largest = Math.max(...members.map((member) => Math.abs(advantageOf(member) ?? 0)));
    const [{ task_id: task }] = members;
    const facts = [
      task && link("episodes", { run, task }, `task ${task}`),
      figure(
        "episodes",
        { run, group: id },
        `${count(total.episodes, "episode")}, mean reward ${format(total.reward)}`,
      ),
    ];
    const instruction = sharedInstruction(members);
    const notes = new Set(members.map((member) => trainingNote(member.training)));
    const isAlike = notes.size === 1 && advantageOf(members[0]) == null;
    const lead = (member) => !isAlike && advantageBar(member, largest);
    const cards = members.map((member) => memberCard(member, run, lead(member), !instruction));
    fill(
      results,
      h("div.heading", h("h1", "Group ", h("span.mono", id)), h("span.facts.dim", facts)),
      instruction,
      isAlike && h("p.dim.training", "The same holds for each episode. ", [...notes]),
      total.episodes > members.length && h("p.dim", `These are the best ${members.length}.`),
      h("div.members", cards),
    );
  };
}

export function pair(main, { run, vs = run }) {
  const results = h("div.results");
  fill(main, results);
  return ({ before, after }) => {
    const instruction = sharedInstruction([before, after]);
    const title = (label, name) => (vs === run ? label : `${label}: ${name}`);
    const side = (label, member, name) =>
      h("div.side", h("h2", title(label, name)), memberCard(member, name, null, !instruction));
    const all = link("episodes", { run, task: after.task_id }, "all its episodes");
    fill(
      results,
      h("div.heading", h("h1", "Task ", h("span.mono", after.task_id)), h("span.facts", all)),
      instruction,
      h("div.halves.pair", side("Before", before, vs), side("After", after, run)),
    );
  };
}
