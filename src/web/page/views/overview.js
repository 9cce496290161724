// What one opens in the morning.

import { get } from "../api.js";
import { fill, html } from "../dom.js";
import { dollars } from "../format.js";
import { chart, sum } from "../parts/chart.js";
import { agentRow, rows, sandboxRow, sessionRow } from "../parts/listing.js";
import { figures, heading, prose, section } from "../parts/pieces.js";
import { questionCards } from "../parts/questions.js";
import { watch } from "../watch.js";

const COUNTED = 100;
const LISTED = 5;
const DAYS = 14;

/** @param {Element} root
 * @param {AbortSignal} signal */
export function showOverview(root, signal) {
  const [tiles, work, places] = [html("div"), html("div", "stack"), html("div", "stack")];
  const questions = section(
    "Waiting for your approval",
    questionCards(signal, () => true),
  );
  const today = new Date().toLocaleDateString(undefined, { weekday: "long", month: "long", day: "numeric" });
  fill(root, heading("Overview", html("p", "facts", today)), tiles, questions, html("div", "columns", work, places));

  /** @param {string} only
   * @param {number} limit */
  const sessions = (only, limit) => get(`sessions?only=${only}&limit=${limit}`, signal);
  /** @returns {Promise<[Session[], Session[], Session[], Session[], Session[], Question[], Day[]]>} */
  const loadWork = () =>
    Promise.all([
      sessions("running", COUNTED),
      sessions("unapplied", COUNTED),
      sessions("asking", LISTED),
      sessions("loops", LISTED),
      sessions("all", 4 * LISTED),
      get("questions", signal),
      get("spending?days=7", signal),
    ]);
  watch({ signal, target: work }, loadWork, ([running, unapplied, asking, loops, latest, open, week]) => {
    /** @param {Session[]} all */
    const count = (all) => `${all.length}${all.length === COUNTED ? "+" : ""}`;
    const [spent, lately] = [dollars(week.at(-1)?.cost), html("small", "", ` ${dollars(sum(week).cost)} in 7 days`)];
    fill(
      tiles,
      figures("tiles", [
        ["Running", count(running)],
        ["Approvals", `${open.length}`],
        ["To review", count(unapplied)],
        ["Spent today", [spent, lately]],
      ]),
    );
    const listed = new Set();
    /** Each session is in only the first list that it fits.
     * @param {string} title
     * @param {string} only
     * @param {Session[]} all */
    const list = (title, only, all, most = LISTED) => {
      const fresh = all.filter(({ id }) => !listed.has(id)).slice(0, most);
      for (const { id } of fresh) listed.add(id);
      const more = html("a", { href: `#/sessions?only=${only}`, "aria-label": `${title}: see all` }, "See all");
      return fresh.length > 0 && section(title, rows(fresh.map(sessionRow), null), more);
    };
    fill(
      work,
      list("Running", "running", running, COUNTED),
      list("Stopped with a question", "asking", asking),
      list("To review", "unapplied", unapplied),
      list("Loops", "loops", loops),
      list("Recent sessions", "all", latest),
      latest.length === 0 && section("Sessions", rows([], prose("None yet. `steading run TASK` starts one."))),
    );
  });
  /** @returns {Promise<[Agent[], Sandbox[], Day[]]>} */
  const loadPlaces = () =>
    Promise.all([get("agents", signal), get("sandboxes", signal), get(`spending?days=${DAYS}`, signal)]);
  watch({ signal, target: places }, loadPlaces, ([agents, sandboxes, days]) =>
    fill(
      places,
      section("Agents", rows(agents.map(agentRow), prose("None yet. `steading init` makes one."))),
      section("Sandboxes", rows(sandboxes.map(sandboxRow), prose("None yet. `steading up NAME` makes one."))),
      section("Spending", chart(days, "cost"), html("a", { href: "#/spending" }, "Details")),
    ),
  );
}
