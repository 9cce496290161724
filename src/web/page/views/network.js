// Every request that a session made, and what the gate decided.

import { get, query } from "../api.js";
import { fill, html } from "../dom.js";
import { bytes, clock, compact, dollars, joined, moment } from "../format.js";
import { rows } from "../parts/listing.js";
import { paged } from "../parts/paging.js";
import { chooser, pill } from "../parts/pieces.js";

const PAGE = 100;

/** @param {NetworkEntry} entry */
function requestRow(entry) {
  const { time, method, url, decision, status, secrets, milliseconds, tokens, cost, remedy } = entry;
  const traffic = `${bytes(entry.sent_bytes ?? 0)} sent, ${bytes(entry.received_bytes ?? 0)} received, ${milliseconds} ms`;
  const facts = joined(
    entry.reason,
    entry.detail,
    secrets && `added ${secrets.join(", ")}`,
    decision === "allowed" && milliseconds !== undefined && traffic,
    !!tokens && `${compact(tokens)} tokens`,
    !!cost && dollars(cost),
    entry.error,
  );
  return html(
    "li",
    "row request-row",
    html("time", { class: "facts", datetime: time, title: moment(time) }, clock(time)),
    html(
      "span",
      "what",
      html("code", "", html("b", "", method), " ", url),
      html("span", "facts", facts),
      remedy && html("code", "remedy", remedy),
    ),
    pill(decision, joined(decision, decision === "allowed" && status?.toString())),
  );
}

/** @type {import("./session.js").Tab} */
export function showNetwork(panel, signal, { id }) {
  let only = "";
  const list = html("div");
  const restart = paged(list, signal, {
    size: PAGE,
    load: (/** @type {NetworkEntry | undefined} */ last) =>
      get(`sessions/${id}/requests?${query({ only, before: last?.number, limit: PAGE })}`, signal),
    render: (entries) => rows(entries.map(requestRow), only ? "No request was denied." : "No requests."),
  });
  const which = chooser(
    "Which",
    [
      ["", "All"],
      ["denied", "Denied"],
    ],
    only,
    (chosen) => {
      only = chosen;
      restart();
    },
  );
  fill(panel, html("div", "stack close", which, list));
}
