// Each race's attempts, side by side.

import { get, query } from "../api.js";
import { fill, html } from "../dom.js";
import { dollars, duration, joined, lastName, place, uncoloured } from "../format.js";
import { titleOf } from "../parts/listing.js";
import { paged } from "../parts/paging.js";
import { ago, button, empty, failure, figures, heading, pill, prose, section } from "../parts/pieces.js";
import { renderChanges } from "./changes.js";

/** As many as the API gives at a time. */
const PAGE = 10;

/** @param {Element} root
 * @param {AbortSignal} signal */
export function showRaces(root, signal) {
  /** @type {Map<string, Element>} They outlast the cards, which are drawn anew whenever an attempt moves on. */
  const diffs = new Map();

  /** @param {Race} race */
  function compare({ attempts }) {
    for (const { id } of attempts) {
      const shown = get(`sessions/${id}/diff`, signal).then(renderChanges, failure);
      shown.then((content) => fill(diffOf(id), content));
    }
  }

  /** @param {string} id */
  function diffOf(id) {
    const diff = diffs.get(id) ?? html("div", "stack close");
    diffs.set(id, diff);
    return diff;
  }

  /** @param {Race["attempts"][number]} attempt
   * @param {boolean} hasWon */
  function attemptCard({ id, state, cost, loop }, hasWon) {
    const name = html("h3", "", html("a", { href: place("sessions", id) }, `Attempt ${loop.attempt}`));
    return html(
      "article",
      `card attempt${hasWon ? " won" : ""}`,
      html("div", "caption", name, hasWon ? pill("done", "won") : pill(state === "interrupted" ? "stopped" : state)),
      html("p", "facts", joined(loop.agent !== "builtin" && loop.agent, loop.model)),
      figures("figures", [
        ["Iterations", `${loop.iterations}`],
        ["Files", `${loop.files}`],
        ["Time", duration(loop.seconds)],
        ["Cost", dollars(cost)],
      ]),
      loop.complaint && html("pre", "output", uncoloured(loop.complaint)),
      diffOf(id),
      html("a", { href: place("sessions", id, "changes") }, hasWon ? "Review and apply" : "Review"),
    );
  }

  /** @param {Race} race */
  function raceSection(race) {
    const [first] = race.attempts;
    if (!first) return null;
    const facts = html(
      "p",
      "facts",
      `${lastName(first.project)} · `,
      ago(first.started),
      " · check: ",
      html("code", "", first.loop.check),
    );
    const cards = html(
      "div",
      "attempts",
      race.attempts.map((attempt) => attemptCard(attempt, attempt.id === race.winner)),
    );
    const comparer = button({ "data-key": race.name, click: () => compare(race) }, "Compare changes");
    return section(titleOf(first), html("div", "stack close", facts, cards), comparer);
  }

  const list = html("div", "stack races");
  fill(root, heading("Races"), list);
  paged(list, signal, {
    size: PAGE,
    load: (/** @type {Race | undefined} */ last) => get(`races?${query({ before: last?.oldest })}`, signal),
    render: (races) =>
      races.length
        ? races.map(raceSection)
        : empty(prose("No races. `steading loop TASK --check COMMAND --race 3` starts one.")),
  });
}
