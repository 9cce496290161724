// Every session, to search and to filter.

import { get, query } from "../api.js";
import { fill, html } from "../dom.js";
import { rows, sessionRow } from "../parts/listing.js";
import { paged } from "../parts/paging.js";
import { chooser, heading } from "../parts/pieces.js";

const PAGE = 50;
/** @type {[string, string][]} */
const SORTS = [
  ["all", "All"],
  ["running", "Running"],
  ["unapplied", "To review"],
  ["asking", "Asking"],
  ["loops", "Loops"],
];

/** @param {Element} target
 * @param {AbortSignal} signal
 * @param {Record<string, string>} filter It is read anew for each request. */
export const listSessions = (target, signal, filter) =>
  paged(target, signal, {
    size: PAGE,
    load: (/** @type {Session | undefined} */ last) =>
      get(`sessions?${query({ ...filter, before: last?.id, limit: PAGE })}`, signal),
    render: (sessions) => rows(sessions.map(sessionRow), "No sessions."),
  });

/** @param {Element} root
 * @param {AbortSignal} signal
 * @param {URLSearchParams} given */
export function showSessions(root, signal, given) {
  const filter = { only: given.get("only") ?? "all", search: given.get("search") ?? "" };
  const list = html("div");
  const restart = listSessions(list, signal, filter);
  /** @param {Partial<typeof filter>} changes */
  const change = (changes) => {
    history.replaceState(null, "", `#/sessions?${query(Object.assign(filter, changes))}`);
    restart();
  };
  const search = html("input", {
    type: "search",
    value: filter.search,
    placeholder: "Search",
    "aria-label": "Search sessions",
  });
  search.addEventListener("input", () => change({ search: search.value }));
  fill(
    root,
    heading(
      "Sessions",
      chooser("Which", SORTS, filter.only, (only) => change({ only })),
      search,
    ),
    list,
  );
}
