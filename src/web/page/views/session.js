// One session, or a named sandbox: what it is, and a tab for each side of it.

import { get } from "../api.js";
import { fill, html } from "../dom.js";
import { counted, dollars, duration, joined, lastName, place } from "../format.js";
import { pillsOf, titleOf } from "../parts/listing.js";
import { ago } from "../parts/pieces.js";
import { questionCards } from "../parts/questions.js";
import { watch } from "../watch.js";
import { showChanges } from "./changes.js";
import { showNetwork } from "./network.js";
import { showReceipt } from "./receipt.js";
import { listSessions } from "./sessions.js";
import { showSteps } from "./steps.js";

const LIVE_PERIOD = 500;

/** It may return a function that is to hear each later state of the session.
 * @typedef {(panel: HTMLElement, signal: AbortSignal, session: Session) => ((session: Session) => unknown) | void} Tab */

/** @type {Tab} */
const showLodgers = (panel, signal, { id }) => void listSessions(panel, signal, { within: id });

/** @param {Session} session
 * @returns {[path: string, name: string, show: Tab][]} */
function tabsOf({ id, within, agent, work }) {
  /** @type {ReturnType<typeof tabsOf>} */
  const all = [
    ["", "Steps", showSteps],
    ["changes", "Changes", showChanges],
    ["network", "Network", showNetwork],
    ["receipt", "Receipt", showReceipt],
    ["sessions", "Sessions", showLodgers],
  ];
  return all.filter(([path]) =>
    path === "sessions" ? within === id : path !== "changes" || !agent || work === "unapplied",
  );
}

/** @param {Session} session */
function summary(session) {
  const { id, agent, sandbox, within, loop } = session;
  const facts = [
    html("code", "", id),
    agent
      ? html("a", { href: place("agents", agent) }, agent)
      : html("span", { title: session.project }, lastName(session.project)),
    within && within !== id && sandbox && html("a", { href: place("sessions", within) }, `in ${sandbox}`),
    loop?.race && html("a", { href: place("races") }, `attempt ${loop.attempt} of a race`),
    loop && joined(counted(loop.iterations, "iteration"), duration(loop.seconds)),
    ago(session.started),
    session.cost !== null && dollars(session.cost),
  ].filter(Boolean);
  return [
    html(
      "div",
      "heading",
      html("h1", "", within === id && sandbox ? sandbox : titleOf(session)),
      html("span", "pills", pillsOf(session)),
    ),
    html(
      "p",
      "facts",
      facts.map((fact, index) => [index > 0 && " · ", fact]),
    ),
  ];
}

/** @param {Element} root
 * @param {AbortSignal} signal
 * @param {string} name
 * @param {string} tab */
export function showSession(root, signal, name, tab) {
  const [head, panel] = [html("div"), html("div", "panel")];
  const tabs = html("nav", { class: "tabs", "aria-label": "Session" });
  root.classList.toggle("fitted", tab === "");
  fill(root, html("div", "masthead", head, tabs), panel);

  /** @type {ReturnType<Tab>} */
  let update;
  watch(
    { signal, target: head, period: LIVE_PERIOD },
    () => get(`sessions/${name}`, signal),
    (/** @type {Session} */ session) => {
      fill(head, summary(session));
      if (!tabs.hasChildNodes()) {
        const all = tabsOf(session);
        fill(
          tabs,
          all.map(([path, label]) =>
            html("a", { href: place("sessions", session.id, path), "aria-current": path === tab && "page" }, label),
          ),
        );
        update = all.find(([path]) => path === tab)?.[2](panel, signal, session);
        tabs.before(
          questionCards(
            signal,
            (open) =>
              [session.id, session.within].includes(open.session) || (!!open.agent && open.agent === session.agent),
          ),
        );
      }
      return update?.(session);
    },
  );
}
