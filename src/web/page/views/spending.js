// What models have cost over time.

import { get } from "../api.js";
import { fill, html } from "../dom.js";
import { compact, dollars } from "../format.js";
import { chart, colourOf, sum, totalsOf } from "../parts/chart.js";
import { chooser, empty, figures, heading, section } from "../parts/pieces.js";
import { refresh, watch } from "../watch.js";

/** @type {[string, string][]} */
const PERIODS = [
  ["7", "Week"],
  ["30", "Month"],
  ["90", "Quarter"],
  ["365", "Year"],
];

/** @param {Day[]} days
 * @param {keyof Spending} measure */
function byAgent(days, measure) {
  const whole = sum(days)[measure] || 1;
  const lines = totalsOf(days, measure).map((spent, rank) => {
    const cells = [`${Math.round((100 * spent[measure]) / whole)}%`, compact(spent.tokens), dollars(spent.cost)];
    const name = html("th", { scope: "row" }, html("span", `swatch ${colourOf(rank)}`), spent.name);
    return html(
      "tr",
      "",
      name,
      cells.map((cell) => html("td", "", cell)),
    );
  });
  const head = html(
    "tr",
    "",
    ["Agent", "Share", "Tokens", "Cost"].map((name) => html("th", { scope: "col" }, name)),
  );
  return lines.length
    ? html("div", "card", html("table", "", html("thead", "", head), html("tbody", "", lines)))
    : empty("Nothing was spent.");
}

/** @param {Element} root
 * @param {AbortSignal} signal */
export function showSpending(root, signal) {
  const chosen = { period: "30", measure: "cost" };
  /** @param {keyof typeof chosen} name */
  const choose = (name) => (/** @type {string} */ value) => {
    chosen[name] = value;
    refresh();
  };
  const body = html("div", "stack tall");
  const measures = chooser(
    "Measure",
    [
      ["cost", "Dollars"],
      ["tokens", "Tokens"],
    ],
    chosen.measure,
    choose("measure"),
  );
  fill(root, heading("Spending", measures, chooser("Period", PERIODS, chosen.period, choose("period"))), body);

  /** @returns {Promise<[Day[], keyof Spending]>} */
  const load = async () => [
    await get(`spending?days=${chosen.period}`, signal),
    chosen.measure === "cost" ? "cost" : "tokens",
  ];
  watch({ signal, target: body }, load, ([days, measure]) => {
    const [spell, amounts] = [measure === "cost" ? dollars : compact, days.map((day) => day[measure])];
    const total = sum(days)[measure];
    const tiles = figures("tiles", [
      ["Today", spell(amounts.at(-1) ?? 0)],
      [`${days.length} days`, spell(total)],
      ["Daily average", spell(total / days.length)],
      ["Highest day", spell(Math.max(...amounts))],
    ]);
    fill(body, tiles, chart(days, measure), section("By agent", byAgent(days, measure)));
  });
}
