// Numbers, times and addresses as text.

const compactly = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const clockOf = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const momentOf = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const dayOf = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", timeZone: "UTC" });
// biome-ignore lint/suspicious/noControlCharactersInRegex: a colour code starts with one
const COLOUR = /\x1b\[[0-9;]*[mK]/g;

/** @param {number | null | undefined} amount */
export const dollars = (amount) =>
  amount == null ? "–" : `$${amount.toFixed(amount >= 0.00005 && amount < 0.01 ? 4 : 2).replace("-0.00", "0.00")}`;

/** @param {number} count */
export const compact = (count) => compactly.format(count);

/** @param {number} count
 * @param {string} noun */
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number} count */
export const bytes = (count) =>
  count < 1000 ? `${count} B` : `${compact(count).replace(/(?=\D$)/, " ")}B`.replace("BB", "GB");

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** @param {string} time */
export function age(time) {
  const minutes = Math.floor((Date.now() - Date.parse(time)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 2880 ? `${Math.floor(minutes / 60)} h ago` : `${Math.floor(minutes / 1440)} days ago`;
}

/** @param {string} time */
export const clock = (time) => clockOf.format(Date.parse(time));

/** @param {string} time */
export const moment = (time) => momentOf.format(Date.parse(time));

/** @param {string} date As in 2027-03-01. */
export const day = (date) => dayOf.format(Date.parse(date));

/** @param {string} path */
export const lastName = (path) => path.split("/").findLast(Boolean) ?? path;

/** @param {(string | false | null | undefined)[]} facts */
export const joined = (...facts) => facts.filter(Boolean).join(" · ");

/** @param {{ files: number, commits: number }} work */
export const changed = ({ files, commits }) =>
  `${counted(files, "file")} changed${commits ? `, ${counted(commits, "commit")}` : ""}`;

/** A program's output without its colours and carriage returns.
 * @param {string} output */
export const uncoloured = (output) => output.replace(COLOUR, "").replace(/\r\n?/g, "\n").trimEnd();

/** The address of a view.
 * @param {string[]} segments */
export const place = (...segments) => `#/${segments.map(encodeURIComponent).join("/")}`;
