// What the user can do with the chat, and the controls that do it.

import { writeAnswer } from "./answer.js";
import { forgetOlderHalf, history, messagesFor, newExchange } from "./chat.js";
import { byId, isRepeatedClick, setText } from "./dom.js";
import { acceptImages, getDraft, setDraft } from "./draft.js";
import { ExchangeView } from "./exchange-view.js";
import { followGrowth, scrollToEnd } from "./scrolling.js";
import { refreshStatus, watchServer } from "./server-status.js";
import { loadState, saveState } from "./storage.js";

let views = [];
let answering = null; // the AbortController of the answer that is being written

function exchanges() {
  return views.map((view) => view.exchange);
}

function send() {
  const { text, images } = getDraft();
  if (answering || (!text.trim() && images.length === 0) || !checkTemperature()) return;
  views.push(new ExchangeView(byId("turns"), newExchange(text.trim(), images)));
  setDraft({ text: "", images: [] });
  answerLast();
}

async function answerLast() {
  if (!checkTemperature()) return;
  const view = views.at(-1);
  const request = { messages: messagesFor(exchanges()) };
  if (byId("temperature").value) request.temperature = byId("temperature").valueAsNumber;
  const controller = new AbortController();
  answering = controller;
  Object.assign(view.exchange, { ending: "writing", reason: "" });
  afterAction();
  scrollToEnd();
  refreshStatus();

  await writeAnswer(view, request, controller.signal);
  if (answering !== controller) return; // a new chat has begun
  answering = null;
  update();
  refreshStatus();
}

function forgetAndRetry() {
  if (!checkTemperature()) return;
  forgetOlderHalf(exchanges());
  answerLast();
}

// Takes the last question back into the draft.
function editLast() {
  const { root, exchange } = views.pop();
  const draft = getDraft();
  root.remove();
  setDraft({ text: `${exchange.question}\n\n${draft.text}`.trim(), images: [...exchange.images, ...draft.images] });
  afterAction();
}

function newChat() {
  answering?.abort();
  answering = null;
  views = [];
  byId("turns").replaceChildren();
  afterAction();
}

// The ways on from the last exchange, by their labels.
function actionsFor({ ending, answer }) {
  if (ending === "writing" || (ending === "complete" && answer)) return {};
  const earlier = history(exchanges());
  const mayHaveTooManyImages = ending === "refused" && earlier.some(({ images }) => images.length);
  const actions = {};
  if (earlier.length && (ending === "full" || mayHaveTooManyImages)) actions["Forget older turns"] = forgetAndRetry;
  actions["Retry"] = answerLast;
  actions["Edit"] = editLast;
  return actions;
}

function checkTemperature() {
  const field = byId("temperature");
  if (field.checkValidity()) return true;
  byId("more").open = true;
  field.focus();
  setText(byId("problem"), "The temperature must be from 0 to 2, or empty for the model's own.");
  return false;
}

// The button that was pressed may be gone, and the focus with it.
function afterAction() {
  setText(byId("problem"), "");
  byId("text").focus();
  update();
}

function update() {
  for (const view of views) view.update(view === views.at(-1) ? actionsFor(view.exchange) : {});
  setText(byId("send"), answering ? "Stop" : "Send");
  save();
}

function save() {
  const settings = { key: byId("key").value, temperature: byId("temperature").value };
  return saveState({ exchanges: exchanges(), draft: getDraft(), ...settings });
}

function restore(state) {
  byId("key").value = state.key;
  byId("key-field").hidden = !state.key;
  byId("temperature").value = state.temperature;
  setDraft(state.draft);
  const lost = state.draft.images.filter(({ url }) => !url);
  setText(byId("problem"), lost.map(({ name }) => `${name} was too large to keep. Attach it again.`).join(" "));
  for (const exchange of state.exchanges) {
    if (exchange.ending === "writing") exchange.ending = "cut";
    views.push(new ExchangeView(byId("turns"), exchange));
  }
  update();
}

function renderPlainAnswers() {
  for (const view of views) {
    if (view.exchange.ending !== "writing") view.markdown.finish();
  }
}

byId("send").onclick = (event) => {
  if (isRepeatedClick(event)) byId("text").focus();
  else if (answering) answering.abort();
  else send();
};
byId("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) answering?.abort();
};
byId("clear").onclick = newChat;
byId("key").onchange = refreshStatus;
byId("more").open = matchMedia("(min-width: 45rem)").matches;

addEventListener("beforeunload", (event) => {
  if (!save() && views.length) event.preventDefault(); // the browser then asks before it leaves
});
document.addEventListener("visibilitychange", save); // a phone may discard a hidden tab with no other event

const state = loadState();
if (state) restore(state);
acceptImages();
followGrowth();
watchServer(renderPlainAnswers);
