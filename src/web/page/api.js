// Calls the JSON API. Addresses are relative, so that a reverse proxy can put the page under any path.

import { currentToken } from "./token.js";

/** The service has answered, and said no. */
export class Refusal extends Error {
  /** @param {number} status
   * @param {{ error: string, hint?: string | null }} body */
  constructor(status, { error, hint }) {
    super(error);
    this.status = status;
    this.hint = hint;
  }
}

/** @param {string} path
 * @param {RequestInit} options */
async function call(path, options) {
  const headers = { authorization: `Bearer ${encodeURIComponent(currentToken() ?? "")}` };
  const response = await fetch(`api/${path}`, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("unauthorized"));
  // What is not JSON is a proxy's word that the service is down.
  throw new Refusal(response.status, await response.json());
}

/** @param {string} path
 * @param {AbortSignal} [signal] */
export const get = async (path, signal) => (await call(path, { signal })).json();

/** @param {string} path
 * @param {object} body */
export const post = async (path, body = {}) =>
  (await call(path, { method: "POST", body: JSON.stringify(body) })).json();

/** Each value of a stream of JSON Lines.
 * @param {string} path
 * @param {AbortSignal} signal */
export async function* follow(path, signal) {
  const reader = (await call(path, { signal })).body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader?.read(); piece?.value; piece = await reader?.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop() ?? "";
    yield* lines.filter(Boolean).map((line) => JSON.parse(line));
  }
}

/** @param {Record<string, string | number | undefined>} fields */
export const query = (fields) =>
  new URLSearchParams(Object.entries(fields).flatMap(([name, value]) => (value ? [[name, `${value}`]] : [])));
