// A run of events as a tree: a result goes with its call, and a subagent's steps go under the call that started it.

import { add, html } from "../dom.js";
import { clock, moment } from "../format.js";
import { isShown, output, renderEvent } from "./events.js";
import { icon } from "./icons.js";
import { patchLine } from "./patch.js";
import { button, pill, prose } from "./pieces.js";

/** @type {Map<string, import("./icons.js").Icon>} */
const PICTURES = new Map([
  ["shell", "shell"],
  ["read", "file"],
  ["open", "file"],
  ["write", "edit"],
  ["edit", "edit"],
  ["subagent", "branch"],
  ["web_fetch", "web"],
  ["web_search", "web"],
  ["http_request", "web"],
]);
/** Their results are long, and rarely of interest. */
const QUIET = ["read", "open", "close", "skill", "web_fetch", "ask", "plan"];
const SUBJECTS = ["command", "task", "path", "url", "query", "name"];

/** @typedef {{ card: HTMLDetailsElement, status: Element, steps?: Timeline }} Step */

export class Timeline {
  element = html("ol", "timeline");
  /** @type {Map<string, Step>} By the call's id. */
  #steps = new Map();
  #complete;

  /** @param {(record: SessionRecord) => unknown} complete Fetches the whole of a record that was cut. */
  constructor(complete) {
    this.#complete = complete;
  }

  /** Returns the element that now shows it.
   * @param {SessionRecord} record
   * @param {SessionEvent} event The record's, or one within that.
   * @returns {Element | undefined} */
  add(record, event = record) {
    if (!isShown(event)) return;
    if (event.type === "aside") return this.#branch(record, event.of, event.event);
    const rest =
      record.is_cut &&
      event.type !== "preamble" &&
      button({ class: "quiet", click: () => this.#complete(record) }, "Show the rest");
    if (event.type === "tool_call") return this.#begin(record, event, rest).card;
    if (event.type === "tool_result") return this.#finish(record, event, rest);
    return this.#entry(record, [renderEvent(event), rest]);
  }

  /** @param {SessionRecord} record
   * @param {Child} content */
  #entry({ time, sequence }, content) {
    const stamp = html("time", { datetime: time, title: `Event ${sequence} · ${moment(time)}` }, clock(time));
    return this.element.appendChild(html("li", "", stamp, html("div", "entry", content)));
  }

  /** @param {SessionRecord} record
   * @param {Omit<ToolCall, "type">} call
   * @param {Child} [rest] */
  #begin(record, { id, name, arguments: given }, rest) {
    const { subject, details } = describe(name, given);
    const status = html("span", "status", pill("pending", "no result yet"));
    const summary = html(
      "summary",
      "",
      icon(PICTURES.get(name) ?? "tool"),
      html("b", "", name),
      html(name === "subagent" ? "span" : "code", "subject", subject),
      status,
    );
    const card = html("details", { class: "card fold step", open: !QUIET.includes(name) }, summary, details, rest);
    /** @type {Step} */
    const step = { card, status };
    this.#entry(record, card);
    this.#steps.set(id, step);
    return step;
  }

  /** Its call may lie before the events that are shown.
   * @param {SessionRecord} record
   * @param {string} id
   * @param {string} name */
  #step(record, id, name) {
    return this.#steps.get(id) ?? this.#begin(record, { id, name, arguments: "" });
  }

  /** @param {SessionRecord} record
   * @param {ToolResult} result
   * @param {Child} rest */
  #finish(record, { call_id, text, image, failed }, rest) {
    const { card, status, steps } = this.#step(record, call_id, "result");
    const [ending = "", code = "0"] = /\n?\[exit code (\d+)\]\s*$/.exec(text) ?? [];
    const shown = text.slice(0, text.length - ending.length);
    status.replaceChildren(failed || code !== "0" ? pill("failed", failed ? "failed" : `exit ${code}`) : icon("check"));
    card.open ||= failed;
    // A subagent's last words are usually its whole report.
    const lastWords = steps?.element.querySelector(":scope > li:last-child:has(> .entry > .prose:only-child)");
    if (lastWords?.lastChild?.textContent === prose(shown).textContent) lastWords.remove();
    add(card, [
      steps ? html("div", "report", html("span", "label", "Report"), prose(shown)) : output(shown),
      image && output(`[an image: ${image.media_type}]`),
      rest,
    ]);
    return card;
  }

  /** @param {SessionRecord} record
   * @param {string} id
   * @param {SessionEvent} event */
  #branch(record, id, event) {
    const step = this.#step(record, id, id === "summary" ? "summary" : "subagent");
    if (id === "summary") step.status.replaceChildren();
    if (!step.steps) {
      step.steps = new Timeline(this.#complete);
      step.card.append(step.steps.element);
      // Its first message is its task, which the call shows.
      if (event.type === "message") return step.card;
    }
    return step.steps.add(record, event);
  }
}

/** @param {string} name
 * @param {string} given As the model wrote them, which may not be JSON. */
function describe(name, given) {
  /** @type {[string, unknown][]} */
  let fields;
  try {
    fields = Object.entries(JSON.parse(given));
  } catch {
    return { subject: "", details: output(given) };
  }
  const main = SUBJECTS.map((key) => fields.find(([other, value]) => other === key && typeof value === "string")).find(
    Boolean,
  );
  const details = fields
    .filter((field) => field !== main)
    .map(([key, value]) => {
      if (!["write", "edit"].includes(name) || typeof value !== "string" || !/^(old|new|content)/.test(key)) {
        return output(`${key}: ${typeof value === "string" ? value : JSON.stringify(value, null, 2)}`);
      }
      const kind = key.startsWith("old") ? "removed" : "added";
      return html(
        "div",
        "lines",
        value
          .replace(/\n$/, "")
          .split("\n")
          .map((text) => patchLine({ kind, text })),
      );
    });
  return { subject: `${main?.[1] ?? ""}`, details };
}
