// A git patch, file by file.

import { add, html } from "../dom.js";
import { counted } from "../format.js";
import { button } from "./pieces.js";

/** Files after this many lines start closed, and a file shows this many more at a time. */
const LINES_AT_ONCE = 1500;
/** @type {Record<string, string>} */
const ESCAPES = { n: "\n", t: "\t", r: "\r" };

/** @typedef {{ kind: "added" | "removed" | "same" | "hunk", text: string, before?: number, after?: number }} Line */
/** @typedef {{ path: string, notes: string[], lines: Line[] }} FilePatch */

/** Git quotes an unusual name, with its bytes in octal.
 * @param {string} name */
function unquoted(name) {
  if (!name.startsWith('"')) return name.replace(/\t$/, "");
  const spelt = name
    .slice(1, -1)
    .replace(/\\([0-7]{3}|.)/g, (_, code) =>
      code.length === 3 ? String.fromCharCode(Number.parseInt(code, 8)) : (ESCAPES[code] ?? code),
    );
  return new TextDecoder().decode(Uint8Array.from(spelt, (character) => character.charCodeAt(0)));
}

/** @param {string} text One file's patch, after its first words.
 * @returns {FilePatch} */
function parse(text) {
  const [names = "", ...rest] = text.replace(/\n$/, "").split("\n");
  /** @type {FilePatch} The two names are the same, unless a later line tells of a rename. */
  const file = { path: unquoted(names.slice((names.length + 1) / 2)).slice(2), notes: [], lines: [] };
  let [before, after] = [0, 0];
  for (const line of rest) {
    const hunk = /^@@ -(\d+)\S* \+(\d+)/.exec(line);
    if (hunk) {
      [before, after] = [Number(hunk[1]), Number(hunk[2])];
      file.lines.push({ kind: "hunk", text: line });
    } else if (file.lines.length === 0) {
      if (line.startsWith("rename to ")) file.path = unquoted(line.slice("rename to ".length));
      else if (!/^(index|---|\+\+\+|similarity) /.test(line)) file.notes.push(plainly(line));
    } else if (line[0] === "+") file.lines.push({ kind: "added", text: line.slice(1), after: after++ });
    else if (line[0] === "-") file.lines.push({ kind: "removed", text: line.slice(1), before: before++ });
    else if (line[0] === " ") file.lines.push({ kind: "same", text: line.slice(1), before: before++, after: after++ });
    else file.lines.push({ kind: "hunk", text: line });
  }
  return file;
}

/** @param {string} note */
const plainly = (note) =>
  note
    .replace(/^Binary files .*/, "binary")
    .replace(/ mode 100644$/, (mode) => (note.includes("file") ? "" : mode))
    .replace("file mode 100755", "executable")
    .replace("file mode 120000", "symbolic link");

/** @param {Line} line */
export function patchLine({ kind, text, before, after }) {
  const tag = kind === "added" ? "ins" : kind === "removed" ? "del" : "span";
  const numbers = html("span", { class: "numbers", "data-before": before, "data-after": after });
  return html("div", `line ${kind}`, numbers, html(tag, "", text));
}

/** @param {FilePatch} file
 * @param {boolean} isOpen */
function filePatch({ path, notes, lines }, isOpen) {
  const body = html("div", "lines");
  /** @param {number} start */
  const extend = (start) => {
    const end = start + LINES_AT_ONCE;
    const more = button({ class: "quiet", click: () => extend(end) }, `${counted(lines.length - end, "more line")}`);
    body.querySelector("button")?.remove();
    add(body, [lines.slice(start, end).map(patchLine), end < lines.length && more]);
  };
  /** @param {Line["kind"]} wanted */
  const count = (wanted) => lines.filter(({ kind }) => kind === wanted).length;
  const summary = html(
    "summary",
    "",
    html("code", "subject", path),
    html("span", "facts", notes.join(" · ")),
    html("span", "tally", html("span", "good", `+${count("added")}`), " ", html("span", "bad", `−${count("removed")}`)),
  );
  if (isOpen) extend(0);
  const toggle = () => body.hasChildNodes() || extend(0);
  return html("details", { class: "card fold", open: isOpen, toggle }, summary, body);
}

/** @param {string} patch */
export function patchFiles(patch) {
  let shown = 0;
  // A file's own lines all have a mark before them, so none can pose as the start of another file.
  return `\n${patch}`
    .split("\ndiff --git ")
    .slice(1)
    .map(parse)
    .map((file) => {
      const isOpen = shown < LINES_AT_ONCE;
      shown += file.lines.length;
      return filePatch(file, isOpen);
    });
}
