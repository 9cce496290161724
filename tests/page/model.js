// A scripted model, in OpenAI's chat format. Each conversation follows the script whose task it was last given.

import { once } from "node:events";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

/** @typedef {{ text?: string, calls?: [name: string, given: object][] }} Reply */
/** @typedef {Record<string, (model: string) => Reply[]>} Scripts */

/** Any other path is a web site that agrees to everything.
 * @param {Scripts} scripts */
export async function startModel(scripts) {
  let count = 0;
  const server = createServer(async (request, response) => {
    if (!request.url?.startsWith("/v1/")) return response.end("accepted");
    const { model, messages } = /** @type {{ model: string, messages: { role: string, content: unknown }[] }} */ (
      await json(request)
    );
    /** @param {(typeof messages)[number] | undefined} message */
    const taskIn = (message) =>
      Object.keys(scripts).find((task) => message?.role === "user" && `${message.content}`.includes(task));
    const start = messages.findLastIndex(taskIn);
    const step = messages.slice(start).filter(({ role }) => role === "assistant").length;
    const { text, calls = [] } = scripts[taskIn(messages[start]) ?? ""]?.(model)[step] ?? { text: "Noted." };
    const tool_calls = calls.map(([name, given], index) => ({
      index,
      id: `call_${++count}`,
      function: { name, arguments: JSON.stringify(given) },
    }));
    const choice = { delta: { content: text, tool_calls }, finish_reason: calls.length ? "tool_calls" : "stop" };
    const usage = { prompt_tokens: 21_000 + 3700 * step, completion_tokens: 900 };
    response.setHeader("content-type", "text/event-stream");
    response.end(`data: ${JSON.stringify({ choices: [choice], usage })}\n\ndata: [DONE]\n\n`);
  });
  return { server, port: await listen(server) };
}

/** Returns the free port that it has taken.
 * @param {import("node:http").Server} server */
export async function listen(server) {
  await once(server.listen(0, "127.0.0.1"), "listening");
  return /** @type {import("node:net").AddressInfo} */ (server.address()).port;
}
