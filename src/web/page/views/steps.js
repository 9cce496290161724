// A session as it happens, or replayed step by step. Only the events near the position are ever loaded.

import { fill, html } from "../dom.js";
import { isShown } from "../parts/events.js";
import { icon } from "../parts/icons.js";
import { Log, PAGE } from "../parts/log.js";
import { button, failure, keepingEnd } from "../parts/pieces.js";
import { Timeline } from "../parts/timeline.js";
import { pause } from "../watch.js";

/** A session that is left open drops its older events from the page. */
const MOST_SHOWN = 2000;
const REPLAY_PERIOD = 700;

/** @type {import("./session.js").Tab} */
export function showSteps(panel, signal, { id }) {
  const log = new Log(id, signal);
  const scroller = html("div", { class: "scroller", tabindex: 0, role: "region", "aria-label": "Steps" });
  const [counter, trouble] = [html("span", "counter"), html("div")];
  const slider = html("input", { type: "range", min: 1, "aria-label": "Position in the session" });
  const player = control("play", "Replay", () => (playing ? stop() : play()));
  /** The numbers of the first and last events that are shown, and of the last that there is. */
  let [first, position, length] = [1, 0, 0];
  let [isLive, latestMove] = [true, 0];
  /** @type {object | undefined} */
  let playing;
  /** @type {Timeline | undefined} */
  let timeline;

  /** Shows the events from `start` to `end`. Returns the element of the last one that was drawn.
   * @param {number} start
   * @param {number} end */
  async function draw(start, end, isAfresh = false) {
    const move = ++latestMove;
    const records = await log.range(start, end);
    if (move !== latestMove) return;
    const kept = start === first && end >= position && !isAfresh ? timeline : undefined;
    const drawn = kept ?? new Timeline(complete);
    const fresh = kept ? records.filter(({ sequence }) => sequence > position) : records;
    [first, position, timeline] = [start, end, drawn];
    let latest;
    keepingEnd(scroller, () => {
      latest = fresh.map((record) => drawn.add(record)).findLast(Boolean);
      const earlier = button(
        { class: "earlier", "data-key": "earlier", click: () => attempt(showEarlier) },
        "Show earlier steps",
      );
      if (!kept) fill(scroller, start > 1 && earlier, drawn.element);
    });
    showPosition();
    return /** @type {Element | undefined} */ (latest);
  }

  function showPosition() {
    slider.max = `${length}`;
    if (!slider.matches(":active")) slider.value = `${position}`;
    counter.textContent = `${position.toLocaleString("en")} / ${length.toLocaleString("en")}`;
  }

  /** @param {number} end */
  function startFor(end) {
    const goesOn = timeline && end >= first && end <= position + PAGE && end - first < MOST_SHOWN;
    return goesOn ? first : Math.max(1, end - PAGE + 1);
  }

  /** @param {number} end */
  async function seek(end) {
    isLive = end >= length;
    const latest = await draw(startFor(end), end);
    scroller.querySelector(".current")?.classList.remove("current");
    if (isLive) scroller.scrollTop = scroller.scrollHeight;
    else latest?.classList.add("current");
    if (!isLive) latest?.scrollIntoView({ block: "nearest" });
  }

  /** @param {1 | -1} direction */
  async function step(direction) {
    let next = position + direction;
    for (; next > 1 && next < length; next += direction) {
      if ((await log.range(next, next)).some((record) => isShown(record))) break;
    }
    if (next >= 1 && next <= length) await seek(next);
  }

  async function showEarlier() {
    const fromEnd = scroller.scrollHeight - scroller.scrollTop;
    await draw(Math.max(1, first - PAGE), isLive ? length : position);
    scroller.scrollTop = scroller.scrollHeight - fromEnd;
  }

  /** @param {SessionRecord} record */
  const complete = ({ sequence }) =>
    attempt(async () => {
      const fromStart = scroller.scrollTop;
      await log.complete(sequence);
      await draw(first, isLive ? length : position, true);
      scroller.scrollTop = fromStart;
    });

  async function play() {
    const run = {};
    playing = run;
    dress(player, "pause", "Pause");
    if (position >= length) await seek(1);
    while (position < length) {
      await pause(REPLAY_PERIOD);
      if (playing !== run || signal.aborted) return;
      await step(1);
    }
    stop();
  }

  function stop() {
    playing = undefined;
    dress(player, "play", "Replay");
  }

  /** @param {() => unknown} action */
  async function attempt(action) {
    try {
      fill(trouble);
      await action();
    } catch (error) {
      stop();
      fill(trouble, failure(error));
    }
  }

  /** @param {import("../parts/icons.js").Icon} picture
   * @param {string} name
   * @param {() => unknown} action */
  function control(picture, name, action) {
    return dress(button({ class: "quiet", click: () => attempt(action) }), picture, name);
  }

  /** @param {() => unknown} move */
  const byHand = (move) => () => {
    stop();
    return move();
  };
  slider.addEventListener("input", () => attempt(byHand(() => seek(slider.valueAsNumber))));
  const controls = [
    control(
      "first",
      "First step",
      byHand(() => seek(1)),
    ),
    control(
      "back",
      "Previous step",
      byHand(() => step(-1)),
    ),
    player,
    control(
      "next",
      "Next step",
      byHand(() => step(1)),
    ),
    control(
      "last",
      "Latest step",
      byHand(() => seek(length)),
    ),
  ];
  fill(
    panel,
    scroller,
    trouble,
    html("div", { class: "card player", role: "group", "aria-label": "Replay" }, controls, slider, counter),
  );

  return async ({ events }) => {
    length = events;
    if (isLive) await draw(startFor(length), length);
    showPosition();
  };
}

/** @param {HTMLButtonElement} control
 * @param {import("../parts/icons.js").Icon} picture
 * @param {string} name */
function dress(control, picture, name) {
  [control.title, control.ariaLabel] = [name, name];
  fill(control, icon(picture));
  return control;
}
