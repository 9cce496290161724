// The owner's chat with a resident agent.

import { follow, get, post, Refusal } from "../api.js";
import { add, fill, html } from "../dom.js";
import { dollars, joined, place } from "../format.js";
import { agentState, ago, button, failure, heading, keepingEnd, notice, pill, prose } from "../parts/pieces.js";
import { questionCards } from "../parts/questions.js";
import { pause, watch } from "../watch.js";

const RECONNECT_PAUSE = 2000;
/** Posts that found nobody there come first on a new connection, and the history has them too. */
const BACKLOG_PERIOD = 1500;

/** @param {string} from
 * @param {string} name
 * @param {string} time
 * @param {Child[]} content */
const bubble = (from, name, time, ...content) =>
  html(
    "li",
    { class: "bubble", "data-from": from },
    html("div", "said", content),
    html("span", "facts", `${name} · `, ago(time)),
  );

/** @param {Element} root
 * @param {AbortSignal} signal
 * @param {string} name */
export function showAgent(root, signal, name) {
  const path = `agents/${name}`;
  const [head, trouble, doing] = [html("div"), html("div"), html("p", { class: "doing", role: "status" })];
  const messages = html("ol", {
    class: "messages",
    "data-empty": `Say something to ${name}. /help lists its commands.`,
  });
  const scroller = html("div", { class: "scroller", tabindex: 0, role: "log", "aria-label": "Conversation" }, messages);
  const field = html("textarea", { rows: 1, placeholder: `Message ${name}`, "aria-label": `Message to ${name}` });

  /** @type {PromiseWithResolvers<void>} The history would replace a message that was shown before it came. */
  const loading = Promise.withResolvers();

  /** Returns whether it was taken.
   * @param {string} text */
  async function send(text) {
    await loading.promise;
    const shown = messages.appendChild(bubble("owner", "you", new Date().toISOString(), html("p", "", text)));
    scroller.scrollTop = scroller.scrollHeight;
    fill(trouble);
    try {
      return !!(await post(`${path}/messages`, { text }));
    } catch (error) {
      shown.remove();
      fill(trouble, failure(error));
      return false;
    }
  }

  /** @param {Post} post
   * @param {Element} [twin] Where the history has it, without its buttons and files. */
  function showPost({ text, files, buttons, failed }, twin) {
    // An approval has a card, which goes once it is answered.
    if (buttons.some(([, command]) => command.startsWith("/permit "))) return;
    const choices = buttons.map(([label, command]) => button({ click: () => send(command) }, label));
    const sent = files.map((file) => html("p", "facts", "File: ", html("code", "", file)));
    const content = [prose(text), sent, choices.length > 0 && html("div", "actions", choices)];
    if (twin) fill(twin, content);
    else if (text || files.length)
      add(messages, bubble(failed ? "failure" : "agent", name, new Date().toISOString(), content));
  }

  /** @param {string | null} text */
  function showDoing(text) {
    const stop = button({ class: "quiet", "data-key": "stop", click: () => send("/stop") }, "Stop");
    fill(doing, text !== null && [pill("working"), html("span", "subject", text.replaceAll("`", "")), stop]);
  }

  async function listen() {
    /** @type {Conversation} */
    const history = await get(`${path}/messages`, signal);
    const earlier = history.messages.map(({ from, text, time }) => {
      const who = from === "agent" ? name : from === "owner" ? "you" : from;
      return { from, text, shown: bubble(from, who, time, from === "owner" ? html("p", "", text) : prose(text)) };
    });
    keepingEnd(scroller, () =>
      fill(
        messages,
        earlier.map(({ shown }) => shown),
      ),
    );
    fill(trouble);
    loading.resolve();
    const began = Date.now();
    /** @type {AsyncIterable<Sight>} */
    const sights = follow(`${path}/posts`, signal);
    for await (const sight of sights) {
      keepingEnd(scroller, () => {
        if (sight.type === "doing") return showDoing(sight.text);
        const isBacklog = Date.now() - began < BACKLOG_PERIOD;
        const twin = earlier.findLast(({ from, text }) => isBacklog && from === "agent" && text === sight.text);
        showPost(sight, twin?.shown.firstElementChild ?? undefined);
      });
    }
  }

  /** @param {Event} event */
  async function submit(event) {
    event.preventDefault();
    const text = field.value.trim();
    field.value = "";
    if (text && !(await send(text))) field.value ||= text;
  }
  field.addEventListener(
    "keydown",
    (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && submit(event),
  );

  const composer = html("form", { class: "card composer", submit }, field, html("button", "primary", "Send"));
  root.classList.add("fitted", "narrow");
  fill(
    root,
    head,
    html(
      "div",
      "panel",
      scroller,
      questionCards(signal, ({ agent }) => agent === name),
      doing,
      trouble,
      composer,
    ),
  );
  // On a phone, that would bring up the keyboard.
  if (matchMedia("(pointer: fine)").matches) field.focus();

  /** @returns {Promise<[Agent[], Conversation]>} */
  const load = () => Promise.all([get("agents", signal), get(`${path}/messages?limit=1`, signal)]);
  watch({ signal }, load, ([agents, { session }]) => {
    const agent = agents.find((other) => other.agent === name);
    if (!agent) return;
    const facts = joined(
      ...agent.channels,
      `${dollars(agent.today.cost)} today`,
      `${dollars(agent.total.cost)} in all`,
    );
    const steps = session && [" · ", html("a", { href: place("sessions", session) }, "Steps of this session")];
    fill(
      head,
      heading(name, pill(agentState(agent))),
      html("p", "facts", facts, steps),
      agent.troubles.map((text) => notice("warning", text)),
    );
  });
  (async () => {
    for (; !signal.aborted; await pause(RECONNECT_PAUSE)) {
      await listen().catch((error) => error instanceof Refusal && fill(trouble, failure(error)));
      loading.resolve();
      showDoing(null);
    }
  })();
}
