// Requests that wait for the person's word.

import { post } from "../api.js";
import { fill, html } from "../dom.js";
import { lastName, place } from "../format.js";
import { refresh } from "../watch.js";
import { icon } from "./icons.js";
import { button, failure } from "./pieces.js";

const ANSWERS = [
  ["once", "Allow once", "primary"],
  ["session", "For this session", ""],
  ["project", "For this project", ""],
  ["always", "Always", ""],
  ["no", "Deny", "danger"],
];

/** @param {Question} question */
export function questionCard({ number, session, project, request, meaning, offer }) {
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
  const asker = html("a", { href: place("sessions", session) }, `Session ${session}`);
  return html(
    "article",
    { class: "card question", "aria-label": `Approval for ${request}` },
    html("span", "emblem", icon("shield")),
    html(
      "div",
      "",
      html("p", "facts", asker, ` in ${lastName(project)} wants to send`),
      html("p", "request", request),
      html("p", "facts", `A yes allows ${meaning}: `, html("code", "", offer.map(({ subject }) => subject).join(", "))),
      html("div", "actions", buttons),
      outcome,
    ),
  );
}
