// Requests that wait for the person's word.

import { get, post } from "../api.js";
import { fill, html } from "../dom.js";
import { lastName, place } from "../format.js";
import { refresh, watch } from "../watch.js";
import { icon } from "./icons.js";
import { button, failure } from "./pieces.js";

const ANSWERS = [
  ["once", "Allow once", "primary"],
  ["session", "For this session", ""],
  ["project", "For this project", ""],
  ["always", "Always", ""],
  ["no", "Deny", "danger"],
];

/** The open questions for which `isWanted` holds. They are drawn apart from the rest of a view, so that a card
 * stays as it is while somebody decides.
 * @param {AbortSignal} signal
 * @param {(question: Question) => boolean} isWanted */
export function questionCards(signal, isWanted) {
  const target = html("div", "stack close questions");
  /** @returns {Promise<Question[]>} */
  const load = async () => (await get("questions", signal)).filter(isWanted);
  watch({ signal, target }, load, (open) => fill(target, open.map(questionCard)));
  return target;
}

/** @param {Question} question */
function questionCard({ number, session, project, agent, request, meaning, offer }) {
  const outcome = html("div");
  const buttons = ANSWERS.map(([answer, name, kind]) => {
    /** @param {MouseEvent} event */
    const click = async ({ detail: clicks }) => {
      // The second half of a double click could land on the next question.
      if (clicks > 1) return;
      await post(`questions/${number}`, { answer }).then(refresh, (error) => fill(outcome, failure(error)));
    };
    return button({ class: kind, "data-key": `${number} ${answer}`, click }, name);
  });
  const asker = html("a", { href: place("sessions", session) }, agent ?? `Session ${session}`);
  return html(
    "article",
    { class: "card question", "aria-label": `Approval for ${request}` },
    html("span", "emblem", icon("shield")),
    html(
      "div",
      "",
      html("p", "facts", asker, !agent && ` in ${lastName(project)}`, " wants to send"),
      html("p", "request", request),
      html("p", "facts", `A yes allows ${meaning}: `, html("code", "", offer.map(({ subject }) => subject).join(", "))),
      html("div", "actions", buttons),
      outcome,
    ),
  );
}
