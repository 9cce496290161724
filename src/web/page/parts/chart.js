// Spending by the day, as bars that are stacked by the agent.

import { fill, html, svg } from "../dom.js";
import { compact, day, dollars, joined } from "../format.js";

/** Further agents share the last. */
const COLOURS = 6;
const LABELLED_DAYS = 5;

/** @typedef {keyof Spending} Measure */

/** Each agent's sums, the largest first.
 * @param {Day[]} days
 * @param {Measure} measure */
export function totalsOf(days, measure) {
  const byAgent = Map.groupBy(
    days.flatMap(({ agents }) => Object.entries(agents)),
    ([name]) => name,
  );
  return [...byAgent]
    .map(([name, entries]) => ({ name, ...sum(entries.map(([, spent]) => spent)) }))
    .sort((one, other) => other[measure] - one[measure]);
}

/** @param {Spending[]} all */
export const sum = (all) =>
  all.reduce((total, one) => ({ cost: total.cost + one.cost, tokens: total.tokens + one.tokens }), {
    cost: 0,
    tokens: 0,
  });

/** @param {number} rank */
export const colourOf = (rank) => `series-${Math.min(rank, COLOURS - 1)}`;

/** A round number above `most`, whose half is round too.
 * @param {number} most */
function ceiling(most) {
  const power = 10 ** Math.floor(Math.log10(most));
  return power * ([1, 2, 3, 4, 6, 8].find((factor) => factor * power >= most) ?? 10);
}

/** @param {Day[]} days
 * @param {Measure} measure */
export function chart(days, measure) {
  const spell = measure === "cost" ? dollars : compact;
  const agents = totalsOf(days, measure).map(({ name }) => name);
  const top = ceiling(Math.max(...days.map((one) => one[measure])) || 2);
  const width = 100 / days.length;
  const readout = html("p", { class: "readout", "aria-live": "polite" });

  const bars = days.map((one, index) => {
    let below = 0;
    const parts = agents.map((name, rank) => {
      const height = (100 * Math.max(0, one.agents[name]?.[measure] ?? 0)) / top;
      below += height;
      const box = {
        x: `${(index + 0.16) * width}%`,
        y: `${100 - below}%`,
        width: `${0.68 * width}%`,
        height: `${height}%`,
      };
      return height > 0 && svg("rect", { class: colourOf(rank), ...box });
    });
    const column = svg("rect", { class: "column", x: `${index * width}%`, width: `${width}%`, height: "100%" });
    return svg("g", { pointerenter: () => point(index) }, column, parts);
  });
  const rules = [0, 0.5, 1].map((share) => {
    const y = `${100 * (1 - share)}%`;
    return [
      svg("line", { x2: "100%", y1: y, y2: y }),
      svg("text", { class: "level", y, dx: -8, dy: 4 }, spell(top * share)),
    ];
  });
  const labels = days.map((one, index) => {
    const isLabelled = (days.length - 1 - index) % Math.ceil(days.length / LABELLED_DAYS) === 0;
    return isLabelled && svg("text", { x: `${(index + 0.5) * width}%`, y: "100%", dy: 18 }, day(one.day));
  });

  let pointed = days.length - 1;
  /** @param {number} index */
  function point(index) {
    const one = days[index];
    if (!one) return;
    bars[pointed]?.classList.remove("pointed");
    bars[index]?.classList.add("pointed");
    pointed = index;
    const shares = Object.entries(one.agents).map(([name, spent]) => `${name} ${spell(spent[measure])}`);
    fill(readout, html("b", "", `${day(one.day)}: ${spell(one[measure])}`), " ", joined(...shares));
  }
  point(pointed);
  /** @param {KeyboardEvent} event */
  const keydown = ({ key }) => point(pointed + (key === "ArrowRight" ? 1 : key === "ArrowLeft" ? -1 : 0));
  const label = `Spending in the last ${days.length} days. The arrow keys read out each day.`;
  const plot = html(
    "div",
    { class: "plot", tabindex: 0, role: "img", "aria-label": label, "data-key": "chart", keydown },
    svg("svg", {}, rules, bars, labels),
  );
  return html("div", "card chart", readout, plot);
}
