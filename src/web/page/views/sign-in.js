// For a browser that has no token, or a wrong one.

import { fill, html } from "../dom.js";
import { notice, prose } from "../parts/pieces.js";
import { tryToken } from "../token.js";

/** @param {Element} root
 * @param {() => Promise<boolean>} signIn */
export function showSignIn(root, signIn) {
  const field = html("input", {
    id: "token",
    required: true,
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: "false",
  });
  const outcome = html("div");
  /** @param {SubmitEvent} event */
  const submit = async (event) => {
    event.preventDefault();
    tryToken(field.value.trim().replace(/^.*token=(\w+).*$/, "$1"));
    if (!(await signIn())) fill(outcome, notice("bad", "That is not the token."));
  };
  const advice = prose(
    "Open the link that `steading serve` printed, or paste it here. `steading serve --link` prints it again.",
  );
  const controls = [html("label", { for: "token" }, "Link or token"), field, html("button", "primary", "Sign in")];
  fill(root, html("form", { class: "card sign-in", submit }, html("h1", "", "Sign in"), advice, controls, outcome));
  field.focus();
}
