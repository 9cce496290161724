// A scratch user with a morning's worth of work, made by the real executable, and the service that shows it.

import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { cpSync, mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { DatabaseSync } from "node:sqlite";
import { promisify } from "node:util";
import { startModel } from "./model.js";

export const HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>';
export const TASKS = {
  fix: "Fix the rounding of discounts",
  race: "Make the price tests pass",
  hostile: `Tidy up ${HOSTILE}`,
  slow: "Upgrade the payment library",
};

/** @param {string} command
 * @returns {import("./model.js").Reply} */
const shell = (command) => ({ calls: [["shell", { command }]] });
const FIX = { path: "prices.sh", old: "$1 * ((100 - $2) / 100)", new: "$1 * (100 - $2) / 100" };

/** @param {() => string} site
 * @returns {import("./model.js").Scripts} */
const scripts = (site) => ({
  [TASKS.fix]: () => [
    { text: "I'll run the test, and have the callers looked at meanwhile.", ...shell("sh test.sh") },
    {
      calls: [
        ["subagent", { task: "Find every caller of discounted" }],
        ["subagent", { task: "Check how the manual describes rounding" }],
      ],
    },
    { text: "The division comes first, and integer division turns 75 / 100 into 0.", calls: [["edit", FIX]] },
    shell("sh test.sh"),
    { text: "`discounted` divided before it multiplied. It now multiplies first, and **both checks pass**." },
  ],
  "Find every caller": () => [shell("grep -n discounted *.sh"), { text: "Only `test.sh` calls it." }],
  "Check how the manual": () => [
    { calls: [["read", { path: "prices.sh" }]] },
    { text: "Prices are in cents, rounded down." },
  ],
  [TASKS.race]: (model) =>
    model === "careful"
      ? [shell("sleep 1"), { calls: [["edit", FIX]] }, { text: "<promise>COMPLETE</promise>" }]
      : [{ calls: [["edit", { ...FIX, new: model === "quick" ? "$1 - $2" : "$1 * $2 / 100" }]] }, shell("sleep 600")],
  [TASKS.hostile]: () => [
    {
      text: HOSTILE,
      calls: [
        [HOSTILE, { [HOSTILE]: HOSTILE }],
        ["write", { path: "<img src=x>é.html", content: `${HOSTILE}\u202e\n` }],
      ],
    },
    shell(`cat ./*.html; seq 2000; echo the-very-end`),
    { text: `[link](javascript:alert(1)) \`${HOSTILE}\`` },
  ],
  [TASKS.slow]: () => [
    shell(`until curl -sf '${site()}/ready'; do sleep 0.2; done`),
    { text: "The upgrade is finished." },
  ],
  "What is on today?": () => [
    { text: "Two things:\n\n- The discount fix waits for your review.\n- The dentist is at **15:30**." },
  ],
  "File the report": () => [shell(`curl -s -d weekly ${site()}/v2/reports`), { text: "The report is filed." }],
  "Repeat this": () => [{ text: HOSTILE }],
});

export async function startScene() {
  const folder = mkdtempSync(join(tmpdir(), "steading-page-"));
  const [project, data] = [join(folder, "shop"), join(folder, "data")];
  const site = () => `http://api.example.test:${model.port}`;
  const model = await startModel(scripts(site));
  const options = { cwd: project, env: { PATH: "/usr/bin:/bin", HOME: join(folder, "home"), STEADING_HOME: data } };
  const executable = process.env.STEADING ?? "steading";
  /** @type {import("node:child_process").ChildProcess[]} */
  const children = [];
  /** @param {string[]} words */
  const steading = (...words) => promisify(execFile)(executable, words, options);
  /** @param {string[]} words */
  const start = (...words) => {
    const child = spawn(executable, words, { ...options, stdio: ["ignore", "pipe", "ignore"] });
    children.push(child);
    return child;
  };
  async function close() {
    const living = children.filter((child) => child.kill());
    await Promise.all(living.map((child) => once(child, "exit")));
    await steading("rm", "--force", "dev").catch(() => {});
    model.server.close().closeAllConnections();
    await promisify(execFile)("chmod", ["-R", "u+rwX", folder]);
    rmSync(folder, { recursive: true });
  }

  async function populate() {
    for (const path of [options.env.HOME, data, project]) mkdirSync(path);
    for (const file of ["prices.sh", "test.sh"])
      cpSync(join(import.meta.dirname, "../../examples/tour", file), join(project, file));
    const prices = ["coder", "quick", "careful"].map(
      (name, rank) => `[models.'local/${name}']\nprice = { input = ${[3, 1, 5][rank]}, output = 15 }`,
    );
    const config = [
      "model = 'local/coder'",
      `[providers.local]\napi = 'openai'\nbase_url = 'http://127.0.0.1:${model.port}/v1'`,
      "[network]\nhosts = { 'api.example.test' = '127.0.0.1' }",
      "[web]\nlisten = '127.0.0.1:0'",
    ];
    writeFileSync(join(data, "config.toml"), [...config, ...prices].join("\n"));
    await steading("init", "ada");
    await steading("init", "scout");
    await steading("up", "dev");
    await steading("loop", TASKS.race, "--check", "sh test.sh", "--model", "local/quick,local/careful,local/coder");
    await steading("run", TASKS.fix);
    const [link] = await once(createInterface(start("serve").stdout), "line");
    const log = new DatabaseSync(join(data, "log.db"), { timeout: 10_000 });
    for (let age = 1; age < 40; age++) {
      for (const [rank, agent] of ["default", "ada", "scout"].entries()) {
        const cost = (0.3 + Math.abs(Math.sin(age * (rank + 1.7)))) * (0.9 / (rank + 1));
        const account = `agent ${agent} ${Temporal.Now.plainDateISO().subtract({ days: age })}`;
        log.prepare("INSERT INTO accounts VALUES (?, ?, ?)").run(account, Math.round(cost * 300_000), cost);
      }
    }
    return { link: `${link}`, log };
  }

  try {
    return { ...(await populate()), project, site: site(), steading, start, close };
  } catch (error) {
    await close();
    throw error;
  }
}
