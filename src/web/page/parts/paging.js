// A list that is kept up to date, a page at a time, from the newest.

import { fill, html } from "../dom.js";
import { watch } from "../watch.js";
import { button } from "./pieces.js";

/** Returns a function that starts it again from the newest.
 * @template T
 * @param {Element} target
 * @param {AbortSignal} signal
 * @param {object} list
 * @param {number} list.size A shorter page is the last.
 * @param {(before: T | undefined) => Promise<T[]>} list.load
 * @param {(items: T[]) => Child} list.render */
export function paged(target, signal, { size, load, render }) {
  let page = new AbortController();
  /** @param {T[]} trail The last item of each newer page. */
  const turnTo = (trail) => {
    page.abort();
    page = new AbortController();
    /** @param {string} name
     * @param {T[]} to */
    const turner = (name, to) => {
      const click = () => {
        turnTo(to);
        target.scrollIntoView();
      };
      return button({ "data-key": name, click }, name);
    };
    /** @param {T[]} items */
    const show = (items) => {
      const newer = trail.length > 0 && turner("Newer", trail.slice(0, -1));
      const older = items.length === size && turner("Older", [...trail, ...items.slice(-1)]);
      fill(target, render(items), (newer || older) && html("div", "pager", newer, older));
    };
    watch({ signal: AbortSignal.any([signal, page.signal]), target }, () => load(trail.at(-1)), show);
  };
  turnTo([]);
  return () => turnTo([]);
}
