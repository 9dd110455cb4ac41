// Small helpers for building the page. Text only ever becomes textContent here, so it is never read as HTML.

export function byId(id) {
  return document.getElementById(id);
}

export function addElement(parent, tag, className = "", text = "") {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.textContent = text;
  parent.append(element);
  return element;
}

export function addImage(parent, image) {
  const element = addElement(parent, "img");
  element.src = image.url;
  element.alt = image.name;
}

export function addButton(parent, label, onClick) {
  const button = addElement(parent, "button", "", label);
  button.type = "button";
  button.onclick = (event) => {
    if (!isRepeatedClick(event)) onClick();
  };
  return button;
}

// The first click of a double click may put another button under the second.
export function isRepeatedClick(event) {
  return event.detail > 1;
}

// Setting the same text again would drop a selection, and make a screen reader repeat it.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
