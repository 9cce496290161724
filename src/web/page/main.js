// The frame around the views: signing in, navigation and the theme.

import { get, Refusal } from "./api.js";
import { fill, fixture, html } from "./dom.js";
import { age, place } from "./format.js";
import { icon } from "./parts/icons.js";
import { agentState, button, empty } from "./parts/pieces.js";
import { currentToken, keepToken, recall, remember, tryToken } from "./token.js";
import { showAgent } from "./views/agent.js";
import { showOverview } from "./views/overview.js";
import { showRaces } from "./views/races.js";
import { showSession } from "./views/session.js";
import { showSessions } from "./views/sessions.js";
import { showSignIn } from "./views/sign-in.js";
import { showSpending } from "./views/spending.js";
import { watch } from "./watch.js";

const THEMES = ["auto", "light", "dark"];
/** @type {[path: string, name: string, icon: import("./parts/icons.js").Icon][]} */
const PLACES = [
  ["", "Overview", "home"],
  ["sessions", "Sessions", "list"],
  ["races", "Races", "flag"],
  ["spending", "Spending", "chart"],
];

const main = fixture("main");
let visit = new AbortController();
/** @type {AbortController | undefined} */
let signedIn;
/** @type {{ agents: Agent[], questions: Question[] }} */
let around = { agents: [], questions: [] };

function route() {
  const [path = "", search] = location.hash.replace(/^#\/?/, "").split("?");
  const [section = "", subject, tab] = path.split("/");
  return { section, subject, tab, search: new URLSearchParams(search) };
}

function showView() {
  visit.abort();
  visit = new AbortController();
  const { section, subject, tab, search } = route();
  const [root, signal] = [html("div", "view"), visit.signal];
  fill(main, root);
  showFrame();
  if (section === "") showOverview(root, signal);
  else if (section === "sessions" && subject) showSession(root, signal, subject, tab ?? "");
  else if (section === "sessions") showSessions(root, signal, search);
  else if (section === "agents" && subject) showAgent(root, signal, subject);
  else if (section === "races") showRaces(root, signal);
  else if (section === "spending") showSpending(root, signal);
  else fill(root, empty("There is no such page."));
}

function showFrame() {
  const { section, subject } = route();
  const waiting = around.questions.length;
  const name = subject ?? PLACES.find(([path]) => path === section)?.[1] ?? "";
  document.title = `${waiting ? `(${waiting}) ` : ""}${name} · steading`;
  const badge = waiting > 0 && html("span", "badge", `${waiting}`, html("span", "unseen", " waiting"));
  fill(
    fixture("#places"),
    PLACES.map(([path, label, picture]) =>
      html(
        "a",
        { href: place(path), "aria-current": path === section && "page" },
        icon(picture),
        label,
        !path && badge,
      ),
    ),
  );
  fill(
    fixture("#residents"),
    around.agents.length > 0 && html("p", "label", "Agents"),
    around.agents.map((agent) => {
      const isCurrent = section === "agents" && subject === agent.agent;
      const state = html("span", { class: "dot", "data-state": agentState(agent), title: agentState(agent) });
      return html("a", { href: place("agents", agent.agent), "aria-current": isCurrent && "page" }, state, agent.agent);
    }),
  );
}

/** @param {string} theme */
function showControls(theme) {
  document.documentElement.dataset.theme = theme;
  const change = () => {
    const next = THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length] ?? "auto";
    remember("theme", next);
    showControls(next);
  };
  const leave = () => {
    remember("token", null);
    tryToken(null);
    signOut();
  };
  fill(
    fixture("#controls"),
    button({ class: "quiet", "data-key": "theme", click: change }, icon("theme"), html("span", "", `Theme: ${theme}`)),
    button({ class: "quiet", id: "leave", click: leave }, icon("leave"), html("span", "", "Sign out")),
  );
}

/** Returns whether the token was taken. */
async function signIn() {
  if (!currentToken()) return false;
  try {
    await get("questions");
    keepToken();
  } catch (error) {
    if (error instanceof Refusal && error.status === 401) return false;
  }
  signedIn = new AbortController();
  delete document.body.dataset.locked;
  const load = async () => {
    const [agents, questions] = await Promise.all([get("agents"), get("questions")]);
    return { agents, questions };
  };
  watch({ signal: signedIn.signal }, load, (latest) => {
    around = latest;
    showFrame();
  });
  showView();
  return true;
}

function signOut() {
  signedIn?.abort();
  signedIn = undefined;
  visit.abort();
  document.body.dataset.locked = "";
  document.title = "steading";
  showSignIn(main, signIn);
}

addEventListener("unauthorized", () => signedIn && signOut());
addEventListener("hashchange", () => {
  if (!signedIn) return;
  showView();
  main.scrollTop = 0;
  if (!main.contains(document.activeElement)) main.focus();
});
fixture("#skip").addEventListener("click", () => main.focus());
setInterval(() => {
  for (const time of document.querySelectorAll("time.age")) time.textContent = age(time.getAttribute("datetime") ?? "");
}, 30_000);

showControls(recall("theme") ?? "auto");
if (!(await signIn())) signOut();
