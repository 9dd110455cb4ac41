// One question and its answer on the page.

import { addCopyButton } from "./clipboard.js";
import { addButton, addElement, addImage, setText } from "./dom.js";
import { MarkdownView } from "./markdown-view.js";

export class ExchangeView {
  constructor(parent, exchange) {
    this.exchange = exchange;
    this.root = addElement(parent, "article");
    addQuestion(this.root, exchange);

    this.turn = addElement(this.root, "div", "turn assistant");
    this.fold = addElement(this.turn, "details", "reasoning");
    addElement(this.fold, "summary", "", "Reasoning");
    this.reasoning = new Text(exchange.reasoning);
    addElement(this.fold, "p").append(this.reasoning);
    this.answer = addElement(this.turn, "div", "answer");
    this.markdown = new MarkdownView(this.answer, exchange.answer);
    this.ending = addElement(this.turn, "p", "ending");

    const footer = addElement(this.turn, "footer");
    this.actions = addElement(footer, "span", "actions");
    this.copy = addCopyButton(footer, "Copy", () => exchange.answer);
    this.speed = addElement(footer, "span", "speed");
  }

  clearAnswer() {
    this.exchange.answer = "";
    this.exchange.reasoning = "";
    this.reasoning.data = "";
    this.markdown = new MarkdownView(this.answer, "");
  }

  append(reasoning, text) {
    this.exchange.reasoning += reasoning;
    this.exchange.answer += text;
    if (reasoning) this.reasoning.appendData(reasoning);
    if (text) this.markdown.append(text);
    this.#showProgress();
  }

  // `actions` has a function for each button's label.
  update(actions) {
    const exchange = this.exchange;
    this.root.classList.toggle("forgotten", exchange.isForgotten);
    this.turn.ariaBusy = String(exchange.ending === "writing");
    this.ending.classList.toggle("problem", !["complete", "stopped"].includes(exchange.ending));
    setText(this.ending, describeEnding(exchange));
    this.actions.replaceChildren();
    for (const [label, action] of Object.entries(actions)) addButton(this.actions, label, action);
    this.#showProgress();
    if (exchange.ending !== "writing") this.markdown.finish();
  }

  #showProgress() {
    const { answer, reasoning, ending, speed } = this.exchange;
    const isWriting = ending === "writing";
    this.fold.hidden = !reasoning;
    this.copy.hidden = isWriting || !answer;
    let activity = "";
    if (isWriting && !answer) activity = reasoning ? "Thinking…" : "Reading…";
    setText(this.speed, `${activity} ${speed}`.trim());
  }
}

function addQuestion(parent, { question, images }) {
  const turn = addElement(parent, "div", "turn user");
  for (const image of images) {
    if (image.url) addImage(turn, image);
    else addElement(turn, "p", "note", `${image.name} was too large to keep, and the model no longer sees it.`);
  }
  addElement(turn, "p", "", question);
}

function describeEnding({ ending, reason, answer, isForgotten }) {
  if (ending === "writing") return "";
  const sentences = [];
  if (ending === "stopped") sentences.push("Stopped.");
  if (ending === "cut") sentences.push("The answer was cut off: the connection ended before it did.");
  if (ending === "full") {
    sentences.push("The context is full.", reason || "The answer was cut off there.");
    sentences.push("A new chat, a shorter question or a larger --max-model-len makes room.");
  }
  if (ending === "refused" || ending === "failed") sentences.push(reason);
  if (isForgotten) sentences.push("The model no longer sees this question and answer.");
  else if (!answer) sentences.push("With no answer, this question is left out of later messages.");
  return sentences.join(" ");
}
