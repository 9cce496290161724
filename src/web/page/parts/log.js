// A session's events, fetched a page at a time as they are needed.

import { get } from "../api.js";

export const PAGE = 100;
const MOST_KEPT = 5000;

export class Log {
  /** @type {Map<number, SessionRecord>} */
  #records = new Map();
  #path;
  #signal;

  /** @param {string} session
   * @param {AbortSignal} signal */
  constructor(session, signal) {
    this.#path = `sessions/${session}/events`;
    this.#signal = signal;
  }

  /** @param {number} first
   * @param {number} last */
  async range(first, last) {
    if (this.#records.size > MOST_KEPT) this.#records.clear();
    const found = [];
    for (let sequence = first; sequence <= last; sequence++) {
      if (!this.#records.has(sequence)) {
        /** @type {SessionRecord[]} */
        const page = await get(`${this.#path}?after=${sequence - 1}&limit=${PAGE}`, this.#signal);
        for (const record of page) if (!this.#records.has(record.sequence)) this.#records.set(record.sequence, record);
      }
      const record = this.#records.get(sequence);
      if (record) found.push(record);
    }
    return found;
  }

  /** Replaces one that was cut with the whole of it.
   * @param {number} sequence */
  async complete(sequence) {
    this.#records.set(sequence, await get(`${this.#path}/${sequence}`, this.#signal));
  }
}
