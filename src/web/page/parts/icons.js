// Line drawings on a grid of 24.

import { svg } from "../dom.js";

const RING = "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18";
const PATHS = {
  home: "M4 20v-9l8-7 8 7v9h-5v-6H9v6z",
  list: "M9 6h11M9 12h11M9 18h11M4 6h1M4 12h1M4 18h1",
  flag: "M5 21V4h14l-3 4.5 3 4.5H5",
  chart: "M4 20h16M7 16v-5m5 5V5m5 11V9",
  theme: `${RING}v18m0-13 6-3m-6 8 8.5-4M12 18l9-4.5`,
  leave: "M10 4H5v16h5m5-12 4 4-4 4m4-4H9",
  task: "M4 5h16v11h-9l-4 4v-4H4z",
  loop: "M4 11a5 5 0 0 1 5-5h10l-3-3m3 3-3 3m4 4a5 5 0 0 1-5 5H5l3 3m-3-3 3-3",
  box: "m12 3 8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  agent: "M12 4a4 4 0 1 0 0 8 4 4 0 0 0 0-8M5 20a7 5 0 0 1 14 0",
  shell: "m5 7 5 5-5 5m8 1h6",
  file: "M6 3h8l4 4v14H6zm7 0v5h5",
  edit: "m4 20 1-4L16 5l3 3L8 19zM14 7l3 3",
  web: `${RING}c-5 5-5 13 0 18 5-5 5-13 0-18M3 12h18`,
  tool: "M9 3v5m6-5v5M6 8h12v4a6 6 0 0 1-12 0zm6 10v3",
  branch: "M6 3v13a2 2 0 0 0 2 2h10M6 9h12m-3-3 3 3-3 3m0 3 3 3-3 3",
  shield: "m12 3 7 3v6c0 4-3 7-7 9-4-2-7-5-7-9V6zm0 5v4m0 3v.5",
  check: "m5 13 4 4L19 7",
  cross: "M6 6l12 12M18 6 6 18",
  info: `${RING}m0 8v5m0-8.5V8`,
  first: "M6 5v14M18 5l-8 7 8 7z",
  last: "M18 5v14M6 5l8 7-8 7z",
  back: "m15 5-7 7 7 7",
  next: "m9 5 7 7-7 7",
  play: "m7 4 13 8-13 8z",
  pause: "M8 5v14m8-14v14",
};

/** @typedef {keyof typeof PATHS} Icon */

/** @param {Icon} name */
export const icon = (name) =>
  svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
