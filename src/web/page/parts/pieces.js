// The small pieces that every view is made of.

import { Refusal } from "../api.js";
import { fill, html } from "../dom.js";
import { age, moment } from "../format.js";

const FENCE = /^```[^\n`]*\n([\s\S]*?)^```[ \t]*$\n?/m;
/** In a longer text, looking for the end of each fence could hang the page. */
const FORMATTED_CHARACTERS = 30_000;
const SPAN = /(`[^`\n]+`|\*\*[^*\n]+\*\*)/;

/** @param {import("../dom.js").Attributes} attributes
 * @param {Child[]} children */
export const button = (attributes, ...children) => html("button", { type: "button", ...attributes }, children);

/** @param {string} state
 * @param {string} label */
export const pill = (state, label = state) => html("span", { class: "pill", "data-state": state }, label);

/** @param {Agent} agent */
export const agentState = ({ troubles, waiting }) => (troubles.length ? "unwell" : waiting ? "working" : "ready");

/** @param {string} time */
export const ago = (time) => html("time", { class: "age", datetime: time, title: moment(time) }, age(time));

/** @param {Child[]} children */
export const empty = (...children) => html("div", "empty", children);

/** @param {string} title
 * @param {Child[]} controls */
export const heading = (title, ...controls) => html("div", "heading", html("h1", "", title), controls);

/** @param {string} title
 * @param {Child} content
 * @param {Child} [beside] */
export const section = (title, content, beside) =>
  html("section", { "aria-label": title }, html("div", "caption", html("h2", "", title), beside), content);

/** @param {string} kind
 * @param {[name: string, value: Child][]} pairs */
export const figures = (kind, pairs) =>
  html(
    "dl",
    kind,
    pairs.map(([name, value]) => html("div", "", html("dt", "", name), html("dd", "", value))),
  );

/** @param {"good" | "warning" | "bad" | "plain"} tone
 * @param {Child[]} children */
export const notice = (tone, ...children) =>
  html("div", { class: "notice", "data-tone": tone, role: tone === "bad" ? "alert" : undefined }, children);

/** @param {unknown} error */
export const failure = (error) =>
  error instanceof Refusal
    ? notice("bad", html("strong", "", error.message), error.hint && prose(error.hint))
    : notice("bad", html("strong", "", "steading does not answer."));

/** Text with its code and bold words set off. Nothing in it becomes a link or a picture.
 * @param {string} text */
export function prose(text) {
  if (text.length > FORMATTED_CHARACTERS) return html("div", "prose", text);
  /** @param {string} piece
   * @param {number} index */
  const span = (piece, index) => {
    if (index % 2 === 0) return piece;
    return piece.startsWith("`") ? html("code", "", piece.slice(1, -1)) : html("strong", "", piece.slice(2, -2));
  };
  const blocks = text
    .replaceAll("\r\n", "\n")
    .split(FENCE)
    .map((block, index) =>
      index % 2 ? html("pre", "", block) : block.trim() && html("p", "", block.trim().split(SPAN).map(span)),
    );
  return html("div", "prose", blocks);
}

/** Buttons of which one is chosen.
 * @param {string} label
 * @param {[value: string, name: string][]} options
 * @param {string} first
 * @param {(value: string) => void} choose */
export function chooser(label, options, first, choose) {
  const group = html("div", { class: "chooser", role: "group", "aria-label": label });
  /** @param {string} chosen */
  const show = (chosen) => {
    const buttons = options.map(([value, name]) => {
      const click = () => {
        show(value);
        choose(value);
      };
      return button({ "data-key": name, "aria-pressed": `${value === chosen}`, click }, name);
    });
    fill(group, buttons);
  };
  show(first);
  return group;
}

/** Keeps a scrolling element at its end through `change`, if that is where it was.
 * @param {Element} scroller
 * @param {() => void} change */
export function keepingEnd(scroller, change) {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 80;
  change();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}
