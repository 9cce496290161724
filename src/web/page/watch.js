// Keeps what is shown up to date, for as long as it is shown.

import { Refusal } from "./api.js";
import { fill, fixture } from "./dom.js";
import { failure } from "./parts/pieces.js";

const USUAL_PERIOD = 2000;
const offline = fixture("#offline");

/** Has every view look again now. */
export const refresh = () => dispatchEvent(new Event("refresh"));
document.addEventListener("visibilitychange", refresh);

/** Ends early at a refresh.
 * @param {number} milliseconds */
export function pause(milliseconds) {
  const over = new AbortController();
  return new Promise((resolve) => {
    setTimeout(resolve, milliseconds);
    addEventListener("refresh", resolve, { signal: over.signal });
  }).then(() => over.abort());
}

/** Calls `show` with what `load` gives, and again whenever that has changed. A refusal is shown in `target`.
 * @template T
 * @param {{ signal: AbortSignal, target?: Element, period?: number }} options
 * @param {() => Promise<T>} load
 * @param {(data: T) => unknown} show */
export async function watch({ signal, target, period = USUAL_PERIOD }, load, show) {
  for (let shown = ""; !signal.aborted; await pause(period)) {
    if (document.hidden && shown) continue;
    try {
      const data = await load();
      const latest = JSON.stringify(data);
      offline.textContent = "";
      if (latest !== shown && !signal.aborted) await show(data);
      shown = latest;
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof Refusal)) offline.textContent = "steading does not answer. Trying again…";
      else if (shown !== error.message && target) fill(target, failure(error));
      if (error instanceof Refusal) shown = error.message;
    }
  }
}
