// Rows for sessions, agents and sandboxes.

import { html } from "../dom.js";
import { counted, dollars, joined, lastName, place } from "../format.js";
import { icon } from "./icons.js";
import { agentState, ago, empty, pill } from "./pieces.js";

/** @type {Partial<Record<Work, string>>} */
const WORK = { unapplied: "to review", applied: "applied", set_aside: "set aside", discarded: "discarded" };

/** @param {Child[]} items
 * @param {Child} otherwise */
export const rows = (items, otherwise) => (items.length ? html("ul", "card rows", items) : empty(otherwise));

/** @param {{ href: string, picture: import("./icons.js").Icon, title: string, facts: Child, pills: Child, cost: number | null }} parts */
function row({ href, picture, title, facts, pills, cost }) {
  const text = html("span", "what", html("span", "title", title), html("span", "facts", facts));
  const figures = [html("span", "pills", pills), html("span", "cost", dollars(cost))];
  return html("li", "", html("a", { class: "row", href }, html("span", "emblem", icon(picture)), text, figures));
}

/** @param {Session} session */
export const titleOf = ({ title, loop }) => (loop ? title.replace(/^loop: /, "") : title) || "Untitled";

/** @param {Session} session */
export const pillsOf = ({ work, state }) => [WORK[work] && pill(work, WORK[work]), pill(state)];

/** @param {Session} session */
export function sessionRow(session) {
  const { id, loop, agent, sandbox } = session;
  const facts = joined(
    agent ?? lastName(session.project),
    sandbox && `in ${sandbox}`,
    loop?.race && `attempt ${loop.attempt}`,
    loop && counted(loop.iterations, "iteration"),
    !!loop?.tasks && `${loop.tasks - loop.open_tasks} of ${counted(loop.tasks, "task")}`,
  );
  return row({
    href: place("sessions", id),
    picture: loop?.race ? "flag" : loop ? "loop" : agent ? (session.within ? "agent" : "box") : "task",
    title: titleOf(session),
    facts: [html("code", "", id), ` · ${facts} · `, ago(session.started)],
    pills: pillsOf(session),
    cost: session.cost,
  });
}

/** @param {Agent} agent */
export const agentRow = (agent) =>
  row({
    href: place("agents", agent.agent),
    picture: "agent",
    title: agent.agent,
    facts: agent.troubles.join("; ") || joined(...agent.channels, `${dollars(agent.today.cost)} today`),
    pills: pill(agentState(agent)),
    cost: agent.total.cost,
  });

/** @param {Sandbox} sandbox */
export const sandboxRow = ({ id, name, project, sandbox, image, ports, programs, state, cost }) =>
  row({
    href: place("sessions", id),
    picture: "box",
    title: name,
    facts: joined(lastName(project), sandbox, image, ...ports.map((port) => `port ${port}`), programs.join(", ")),
    pills: pill(state),
    cost,
  });
