// Buttons that copy text.

import { addButton, addElement } from "./dom.js";

const FEEDBACK_MILLISECONDS = 1500;

export function addCopyButton(parent, label, getText) {
  const button = addButton(parent, "", async () => {
    button.dataset.label = (await copy(getText())) ? "Copied" : "The browser refused";
    setTimeout(() => (button.dataset.label = label), FEEDBACK_MILLISECONDS);
  });
  button.className = "copy";
  button.dataset.label = label; // the style sheet draws it, so that it is no part of selected text
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copyBySelecting(text);
  }
}

// A page that came over plain HTTP from another machine has no navigator.clipboard.
function copyBySelecting(text) {
  const focused = document.activeElement;
  const field = addElement(document.body, "textarea", "offscreen", text);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused.focus();
  return isCopied;
}
