// Keeps the token. Unlike a cookie, local storage is not shared with other ports of this host.

const address = new URL(location.href);
let token = address.searchParams.get("token") ?? recall("token");

/** A browser may be set to store nothing.
 * @param {string} name */
export function recall(name) {
  try {
    return localStorage.getItem(name);
  } catch {
    return null;
  }
}

/** Returns whether it is stored.
 * @param {string} name
 * @param {string | null} value */
export function remember(name, value) {
  try {
    if (value === null) localStorage.removeItem(name);
    else localStorage.setItem(name, value);
    return true;
  } catch {
    return false;
  }
}

export const currentToken = () => token;

/** Call it once the token is known to be right, so that a bad link cannot sign anybody out. */
export function keepToken() {
  if (remember("token", token)) history.replaceState(null, "", location.pathname + location.hash);
}

/** @param {string | null} given */
export function tryToken(given) {
  token = given;
}
