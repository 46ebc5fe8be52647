// The state of the page lives in its address, so that a link or the back button restores it.

import { page } from "./data.js";

/** @type {State} */
const DEFAULTS = {
  view: "",
  zoom: "",
  search: "",
  invert: "",
  thread: "",
  cause: "",
  class: "",
  statement: "",
  session: "",
  finding: "",
  range: "",
  lock: "",
  width: "",
  theme: "",
};

export const opening = { ...DEFAULTS, ...page.opening };

function readAddress() {
  if (location.hash.length < 2) return { ...opening };
  const given = new URLSearchParams(location.hash.slice(1));
  const entries = Object.keys(DEFAULTS).map((key) => [key, given.get(key) ?? ""]);
  return /** @type {State} */ (Object.fromEntries(entries));
}

export const state = readAddress();

/** @type {{keys: (keyof State)[], react: () => void}[]} */
const watchers = [];

/** Calls `react` now, and when one of `keys` changes. Watchers run in the order of their arrival.
 * @param {(keyof State)[]} keys @param {() => void} react */
export function watch(keys, react) {
  watchers.push({ keys, react });
  react();
}

/** @param {Partial<State>} change */
function apply(change) {
  const before = { ...state };
  Object.assign(state, change);
  for (const { keys, react } of watchers) {
    if (keys.some((key) => before[key] !== state[key])) react();
  }
}

/** @param {Partial<State>} change */
export function addressWith(change) {
  const set = Object.entries({ ...state, ...change }).filter(([, value]) => value);
  return `#${new URLSearchParams(set)}`;
}

/** The gesture that made the newest entry of the history, while it goes on. */
let gestureUnderWay = "";

export function endGesture() {
  gestureUnderWay = "";
}

/** @param {Partial<State>} change @param {"pushState" | "replaceState"} how */
export function record(change, how) {
  try {
    history[how](null, "", addressWith(change));
  } catch {
    // A sandboxed preview has no history. The page still works there.
  }
  apply(change);
}

/** One step for the back button. The updates of one gesture, such as typing, are one step together.
 * @param {Partial<State>} change */
export function update(change, gesture = "") {
  if (addressWith(change) === addressWith({})) return;
  const goesOn = gesture !== "" && gesture === gestureUnderWay;
  gestureUnderWay = gesture;
  record(change, goesOn ? "replaceState" : "pushState");
}

/** A change that starts from no filter, zoom or search. @param {Partial<State>} change */
export function afresh(change) {
  return { ...DEFAULTS, theme: state.theme, lock: state.lock, ...change };
}

addEventListener("popstate", () => {
  endGesture();
  apply(readAddress());
});
