// A session's diff, and applying it.

import { get, post } from "../api.js";
import { fill, html } from "../dom.js";
import { changed } from "../format.js";
import { patchFiles } from "../parts/patch.js";
import { button, empty, failure, notice, prose } from "../parts/pieces.js";
import { refresh } from "../watch.js";

/** @param {Changes} changes */
const sizeOf = ({ parts }) =>
  changed({
    files: parts.flatMap(({ files }) => files).length,
    commits: parts.flatMap(({ commits }) => commits).length,
  });

/** @param {Changes} changes */
export const renderChanges = ({ parts }) =>
  parts.length === 0
    ? empty("No changes.")
    : parts.map(({ review, commits, patch, is_cut }) => [
        review.map(({ path, reason }) => notice("warning", "Review ", html("code", "", path), `: ${reason}`)),
        is_cut && notice("warning", prose("This diff is too large to show whole. `steading diff` prints all of it.")),
        commits.length > 0 &&
          html(
            "ul",
            "card commits",
            commits.map((subject) => html("li", "", html("span", "label", "commit"), subject)),
          ),
        patchFiles(patch),
      ]);

/** @type {import("./session.js").Tab} */
export function showChanges(panel, signal, session) {
  const [bar, diff] = [html("div", "heading"), html("div", "stack close", empty("Looking…"))];
  const outcome = html("div", { "aria-live": "polite" });
  fill(panel, html("div", "stack close", bar, outcome, diff));
  let [shown, canUndo] = ["", false];

  async function load() {
    try {
      /** @type {Changes} */
      const changes = await get(`sessions/${session.id}/diff`, signal);
      fill(
        bar,
        html(
          "p",
          "what",
          changes.parts.length > 0 && html("b", "", sizeOf(changes)),
          html("span", "facts", session.project),
        ),
        actions(changes),
      );
      fill(diff, renderChanges(changes));
    } catch (error) {
      fill(diff, failure(error));
    }
  }

  /** @param {Changes} changes */
  function actions({ parts }) {
    const { state, work, sandbox } = session;
    const isUnfinished = state === "running" && !sandbox;
    const canApply = parts.length > 0 && !isUnfinished && work !== "applied";
    const versions = parts.map(({ version }) => version);
    return [
      isUnfinished && html("span", "facts", "As of its latest checkpoint. Apply once it has ended."),
      button({ "data-key": "reload", click: load }, "Reload"),
      (work === "applied" ? parts.length > 0 : canUndo) &&
        button({ "data-key": "act", click: () => act("undo", {}) }, "Undo"),
      canApply && button({ class: "primary", "data-key": "act", click: () => act("apply", { versions }) }, "Apply"),
    ];
  }

  let isBusy = false;
  /** @param {"apply" | "undo"} action
   * @param {object} body */
  async function act(action, body) {
    if (isBusy) return;
    isBusy = true;
    fill(outcome, notice("plain", "Working…"));
    try {
      /** @type {Changes} */
      const { remarks } = await post(`sessions/${session.id}/${action}`, body);
      fill(outcome, notice("good", prose(remarks)));
      // A named sandbox's state stays as it is, so nothing else would reload it.
      canUndo = action === "apply" && !!session.sandbox;
      if (session.sandbox) await load();
    } catch (error) {
      fill(outcome, failure(error));
    }
    isBusy = false;
    refresh();
  }

  return (latest) => {
    // Not at each event: a diff must not change while somebody reads it.
    const standing = latest.sandbox ?? `${latest.state} ${latest.work}`;
    session = latest;
    if (standing !== shown) load();
    shown = standing;
  };
}
