// How each kind of event looks, but for calls and their results.

import { html } from "../dom.js";
import { changed, clock, compact, counted, dollars, duration, joined, place, uncoloured } from "../format.js";
import { icon } from "./icons.js";
import { prose } from "./pieces.js";

/** @type {Record<string, string>} */
const SAYINGS = {
  plan_accepted: "The plan is accepted",
  uncompacted: "The compaction was undone",
  set_aside: "The changes were set aside",
  undone: "The apply was undone",
  discarded: "The changes were discarded",
};
/** @type {Record<string, string>} */
const ENDINGS = {
  done: "Done",
  failed: "Failed",
  limit: "Stopped at a limit",
  needs_person: "Waits for an answer",
  interrupted: "Interrupted",
};

/** @param {string} text */
export function output(text) {
  // Safari does not let the keyboard scroll it otherwise.
  const tabindex = text.length > 1000 || text.split("\n").length > 12 ? 0 : undefined;
  return text.trim() && html("pre", { class: "output", tabindex }, uncoloured(text));
}

/** @param {"plain" | "good" | "warning" | "bad"} tone
 * @param {Child[]} words */
const remark = (tone, ...words) =>
  html(
    "p",
    { class: "remark", "data-tone": tone },
    icon(tone === "good" ? "check" : tone === "bad" ? "cross" : "info"),
    html("span", "", words),
  );

/** @param {string} title
 * @param {string} text */
const folded = (title, text) => html("details", "aside", html("summary", "", title), output(text));

/** @param {string} who
 * @param {string} text */
const spoken = (who, text) => html("div", "spoken", html("span", "label", who), html("p", "", text));

/** Whether a replay should stop at it.
 * @param {SessionEvent} event
 * @returns {boolean} */
export function isShown(event) {
  if (event.type === "aside") return isShown(event.event);
  if (event.type === "reply") return event.blocks.some((block) => block.type !== "call" && block.text.trim());
  return event.type !== "pinned";
}

/** @param {SessionEvent} event
 * @returns {Child} */
export function renderEvent(event) {
  switch (event.type) {
    case "started":
    case "resumed":
    case "up":
      return remark("plain", joined(event.type === "resumed" ? "Resumed" : "Started", event.sandbox, event.model));
    case "message":
    case "answer":
      return spoken(event.type, event.text);
    case "question":
    case "plan":
      return html("div", "spoken asking", html("span", "label", event.type), prose(event.text));
    case "reply":
      return event.blocks.map((block) => {
        if (block.type === "call" || !block.text.trim()) return null;
        return block.type === "text" ? prose(block.text) : folded("Thinking", block.text);
      });
    case "preamble":
      return folded(
        `System prompt and ${counted(event.tools.length, "tool")}`,
        `${event.system}\n\nTools: ${event.tools.map(({ name }) => name).join(", ")}`,
      );
    case "nudge":
      return folded("Nudge", event.text);
    case "machine_log":
      return folded(event.source, event.text);
    case "command":
      return html("pre", "output", `$ ${event.arguments.join(" ")}`);
    case "printed":
      return output(event.text);
    case "notice":
      return remark(event.warning ? "warning" : "plain", event.text);
    case "retry":
      return remark("warning", `Trying again in ${event.wait_seconds.toFixed(1)} s: ${event.reason}`);
    case "permission":
      return remark("warning", "Asked to send ", html("code", "", event.request));
    case "forked":
      return remark("plain", "Forked from ", html("a", { href: place("sessions", event.from) }, event.from));
    case "rewound":
      return remark("warning", event.turns ? `Went back ${counted(event.turns, "turn")}` : "The rewind was undone");
    case "compacted":
      return [
        remark("plain", `Compacted from ${compact(event.tokens_before)} tokens to ${compact(event.tokens_after)}`),
        event.summary && folded("Summary", event.summary),
      ];
    case "loop":
      return remark(
        "plain",
        joined(
          "Loop",
          event.plan && `plan: ${event.plan}`,
          event.check && `check: ${event.check}`,
          counted(event.protected_count, "protected file"),
        ),
      );
    case "iteration":
      return html("h2", "milestone", `Iteration ${event.number}`);
    case "iteration_ended": {
      const progress = event.has_progress ? `${counted(event.files, "file")} changed` : "no progress";
      const cost = event.total_cost !== null && `${dollars(event.total_cost)} so far`;
      return [
        event.reply && prose(event.reply),
        remark(
          event.has_progress ? "plain" : "warning",
          joined(`Iteration ${event.number}: ${progress}`, duration(event.milliseconds / 1000), cost),
        ),
        event.failure && remark("bad", event.failure),
      ];
    }
    case "check":
      return [
        event.passed ? remark("good", "The check passed") : remark("bad", "The check failed"),
        output(event.output),
      ];
    case "waiting":
      return remark("warning", `Waiting until ${clock(event.until)}: ${event.reason}`);
    case "checkpoint":
      return remark(
        "plain",
        joined(event.has_work ? changed(event) : "No changes", ...event.outputs.map((file) => `output: ${file}`)),
      );
    case "applied":
      return remark("good", `Applied: ${changed(event)}`);
    case "ended": {
      const tone = event.outcome === "done" ? "good" : event.outcome === "failed" ? "bad" : "warning";
      return remark(
        tone,
        joined(ENDINGS[event.outcome], event.reason ?? (event.exit_code > 0 && `exit code ${event.exit_code}`)),
      );
    }
    default:
      return remark("plain", SAYINGS[event.type] ?? event.type.replaceAll("_", " "));
  }
}
