// Keeps the page's state in sessionStorage, which outlives a reload and Back, and ends with the tab.

import { byId, setText } from "./dom.js";

const NAME = `snugfit ${location.pathname}`; // a proxy may put several servers on one origin

export function loadState() {
  try {
    return JSON.parse(sessionStorage.getItem(NAME));
  } catch {
    return null; // storage is turned off, which the first save reports
  }
}

// Returns whether all of it was kept. If not, the page says what a reload would lose.
export function saveState(state) {
  let problem = "";
  if (!tryToStore(JSON.stringify(state))) {
    const hasKeptText = tryToStore(JSON.stringify(state, (key, value) => (key === "url" ? null : value)));
    problem = hasKeptText
      ? "The browser has no room to store this chat's images. A reload would keep only its text."
      : "The browser cannot store this chat. A reload would lose its latest messages.";
  }
  setText(byId("storage-problem"), problem);
  return !problem;
}

function tryToStore(json) {
  try {
    sessionStorage.setItem(NAME, json);
    return true;
  } catch {
    return false;
  }
}
