// Builds elements. Every string becomes a text node here, so nothing that an agent wrote is ever markup.

// biome-ignore lint/suspicious/noControlCharactersInRegex: these are what it looks for
const HIDING = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

/** @typedef {Record<string, string | number | boolean | undefined | ((event: any) => unknown)>} Attributes */

/** Spells out the characters that could hide or reorder code under review.
 * @param {string} text */
export const visible = (text) =>
  text.replace(HIDING, (character) => {
    const code = character.charCodeAt(0);
    return code < 0x20 ? String.fromCharCode(0x2400 + code) : `\\u{${code.toString(16)}}`;
  });

/** @param {ParentNode} parent
 * @param {Child} child */
export function add(parent, child) {
  if (Array.isArray(child)) for (const one of child) add(parent, one);
  else if (child) parent.append(typeof child === "string" ? visible(child) : child);
}

/** @template {Element} E
 * @param {E} element
 * @param {string | Attributes} attributes Or only its classes. A function listens to the event of that name.
 * @param {Child[]} children */
function build(element, attributes, children) {
  const all = typeof attributes === "string" ? { class: attributes || undefined } : attributes;
  for (const [name, value] of Object.entries(all)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value !== undefined) element.setAttribute(name, `${value}`);
  }
  add(element, children);
  return element;
}

/** @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Attributes} attributes
 * @param {Child[]} children */
export const html = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);

/** @param {keyof SVGElementTagNameMap} tag
 * @param {string | Attributes} attributes
 * @param {Child[]} children */
export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replaces what an element holds. The keyboard stays on the link or button that it was on.
 * @param {Element} parent
 * @param {Child[]} children */
export function fill(parent, ...children) {
  /** @param {Element | null} element */
  const keyOf = (element) => element?.getAttribute("data-key") ?? element?.getAttribute("href");
  const focused = parent.contains(document.activeElement) && keyOf(document.activeElement);
  parent.replaceChildren();
  add(parent, children);
  if (!focused) return;
  const successor = [...parent.querySelectorAll("a, [data-key]")].find((other) => keyOf(other) === focused);
  if (successor instanceof HTMLElement) successor.focus({ preventScroll: true });
}

/** One that index.html has.
 * @param {string} selector */
export const fixture = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
