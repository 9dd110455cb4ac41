// Markdown that grows. The server renders it, and text that it has not rendered yet is shown plain.
//
// The work is linear in the text. Only the last blocks are sent, and those again only when they have grown by a share.

import { renderMarkdown } from "./api.js";
import { addCopyButton } from "./clipboard.js";
import { addElement, setText } from "./dom.js";
import { keepingSelection, patch } from "./patch.js";

const MAX_CHARACTERS = 2 ** 16; // what the server takes at once
const OPEN_BLOCKS = 2; // more text can join the last block to the one before, as when "2" becomes "2."
const MIN_GROWTH = 1 / 16;
const PAUSE_MILLISECONDS = 80;

export class MarkdownView {
  #source; // from the first open block on
  #numRendered = 0; // characters of the source
  #nextLength = 1; // of the source, at which it is rendered again
  #openBlocks = [];
  #plain = new Text();
  #isRendering = false;
  #isFinished = false;
  #isRefused = false;

  constructor(parent, text) {
    parent.replaceChildren();
    this.root = addElement(parent, "div", "markdown");
    this.note = addElement(parent, "p", "note");
    this.tail = addElement(this.root, "span", "plain");
    this.tail.append(this.#plain);
    this.#source = text;
    this.#plain.data = text;
  }

  append(text) {
    this.#source += text;
    this.#plain.appendData(text);
    this.#renderWhileDue();
  }

  // May be called again, to render what the server could not be reached for.
  finish() {
    this.#isFinished = true;
    this.#renderWhileDue();
  }

  get #isDue() {
    if (this.#isRefused) return false;
    return this.#source.length >= (this.#isFinished ? this.#numRendered + 1 : this.#nextLength);
  }

  async #renderWhileDue() {
    if (this.#isRendering || !this.#isDue) return;
    this.#isRendering = true;
    try {
      while (this.#isDue && this.root.isConnected) {
        await this.#render();
        if (!this.#isFinished) await new Promise((resume) => setTimeout(resume, PAUSE_MILLISECONDS));
      }
      if (!this.#isRefused) setText(this.note, "");
    } catch (error) {
      if (error.status === 400) this.#refuse(error.message);
      else if (this.#isFinished) setText(this.note, "Some of this is shown as plain text until the server answers.");
    }
    this.#isRendering = false;
  }

  async #render() {
    let text = this.#source.slice(0, MAX_CHARACTERS);
    const isPartial = text.length < this.#source.length;
    this.#nextLength = text.length * (1 + MIN_GROWTH);
    if (!this.#isFinished) text = text.trimEnd(); // rendering would drop the space before the next word
    const blocks = await renderMarkdown(text);
    keepingSelection(this.#openBlocks[0] ?? this.tail, this.root, () => this.#show(blocks, text.length));

    // Where the text was too long to send, the block before the last is closed too, as it may be what fills it.
    const numClosed = Math.max(0, blocks.length - (isPartial ? 1 : OPEN_BLOCKS));
    const closedLength = numClosed ? startOfLine(text, blocks[numClosed].line) : 0;
    this.#openBlocks.splice(0, numClosed);
    this.#source = this.#source.slice(closedLength);
    this.#numRendered = text.length - closedLength;
    this.#nextLength -= closedLength * (1 + MIN_GROWTH);
    if (isPartial && !numClosed) this.#refuse(`A block has over ${MAX_CHARACTERS.toLocaleString("en")} characters.`);
  }

  #show(blocks, numRendered) {
    this.tail.remove();
    for (const extra of this.#openBlocks.splice(blocks.length)) extra.remove();
    blocks.forEach((block, index) => {
      this.#openBlocks[index] ??= addElement(this.root, "div");
      patch(this.#openBlocks[index], elementFor(block.html));
      activateCopyButtons(this.#openBlocks[index]);
    });
    this.#plain.data = this.#source.slice(numRendered);
    if (this.#plain.length || !this.#isFinished) endOfText(this.root).append(this.tail);
  }

  #refuse(reason) {
    this.#isRefused = true;
    setText(this.note, `The rest is shown as plain text. ${reason}`);
  }
}

// This is the only HTML that the page takes, and the server has escaped all of the model's text in it.
function elementFor(html) {
  const element = document.createElement("div");
  element.innerHTML = html;
  for (const pre of element.querySelectorAll("pre")) {
    const figure = document.createElement("figure");
    pre.replaceWith(figure);
    addElement(figure, "figcaption").dataset.keep = "";
    figure.append(pre);
  }
  return element;
}

function activateCopyButtons(block) {
  for (const caption of block.querySelectorAll("figcaption:empty")) {
    addCopyButton(caption, "Copy code", () => caption.nextElementSibling.textContent);
  }
}

// The element in which the text most likely goes on.
function endOfText(element) {
  const last = element.lastElementChild;
  const goesOn = last?.matches("div, p, ul, ol, li, blockquote, figure, pre, pre > code, h1, h2, h3, h4, h5, h6");
  return goesOn ? endOfText(last) : element;
}

function startOfLine(text, line) {
  const lineEnd = /\r\n?|\n/g;
  for (let count = 0; count < line; count++) lineEnd.exec(text);
  return lineEnd.lastIndex;
}
