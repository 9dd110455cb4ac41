// Keeps the side panel true to the server, which may stop, or start again with another model.

import { getPlan } from "./api.js";
import { byId, setText } from "./dom.js";
import { showMemory } from "./memory.js";

const POLL_MILLISECONDS = 5000;

let shownPlan = ""; // as JSON
let numCalls = 0;
let onConnect;

export function watchServer(whenConnected) {
  onConnect = whenConnected;
  const refreshIfVisible = () => document.hidden || refreshStatus();
  setInterval(refreshIfVisible, POLL_MILLISECONDS);
  document.addEventListener("visibilitychange", refreshIfVisible);
  refreshStatus();
}

export async function refreshStatus() {
  const call = ++numCalls;
  try {
    const plan = await getPlan();
    if (call === numCalls) showPlan(plan);
  } catch (error) {
    if (call === numCalls) showProblem(error.message);
  }
}

function showPlan(plan) {
  const json = JSON.stringify(plan);
  if (json === shownPlan) return;
  shownPlan = json;
  setText(byId("server-problem"), "");
  setText(byId("model"), `${plan.model}, with a context of ${plan.max_model_len.toLocaleString("en")} tokens`);
  byId("attach").hidden = !plan.image_tokens;
  showMemory(plan);
  onConnect();
}

function showProblem(message) {
  shownPlan = "";
  setText(byId("server-problem"), message);
  setText(byId("model"), "");
  byId("memory").replaceChildren();
}
