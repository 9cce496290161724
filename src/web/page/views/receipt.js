// What a session did, on one screen.

import { get } from "../api.js";
import { fill, html } from "../dom.js";
import { compact, dollars } from "../format.js";
import { figures } from "../parts/pieces.js";
import { watch } from "../watch.js";

const MOST_LINES = 200;
/** A receipt reads all of a session's requests. */
const PERIOD = 5000;

/** @param {[text: string, count: number][]} entries */
function lines(entries) {
  const items = entries
    .slice(0, MOST_LINES)
    .map(([text, count]) => html("li", "", html("code", "", text), count > 1 && html("span", "facts", ` × ${count}`)));
  const rest = entries.length > MOST_LINES && html("li", "facts", `and ${entries.length - MOST_LINES} more`);
  return entries.length ? html("ul", "", items, rest) : html("span", "facts", "None");
}

/** @type {import("./session.js").Tab} */
export function showReceipt(panel, signal, { id }) {
  watch(
    { signal, target: panel, period: PERIOD },
    () => get(`sessions/${id}/receipt`, signal),
    (/** @type {Receipt} */ receipt) => {
      const { cost, tokens, model_requests: asked, files } = receipt;
      const denied = Object.values(receipt.denials).reduce((total, count) => total + count, 0);
      const tiles = figures("tiles", [
        ["Cost", cost === null && asked ? "unknown" : dollars(cost ?? 0)],
        ["Tokens", compact(tokens)],
        ["Model requests", compact(asked)],
        ["Denied requests", compact(denied)],
      ]);
      const ledger = figures("card ledger", [
        ["Files", [html("p", "", receipt.changes), files.length > 0 && lines(files.map((file) => [file, 1]))]],
        ["Hosts", lines(Object.entries(receipt.hosts))],
        ["Secrets used", lines(Object.entries(receipt.secrets))],
        ["Outside writes", lines(Object.entries(receipt.writes))],
        [
          "Denials",
          [
            lines(Object.entries(receipt.denials)),
            Object.keys(receipt.remedies)
              .slice(0, MOST_LINES)
              .map((remedy) => html("code", "remedy", remedy)),
          ],
        ],
      ]);
      fill(panel, html("div", "stack close", tiles, ledger));
    },
  );
}
