// Changes rendered text in place, so that the reader's selection, focus and scrolling survive.

// Makes the children of `element` equal to those of `wanted`. Those of an element with data-keep stay as they are.
export function patch(element, wanted) {
  if ("keep" in element.dataset) return;
  const children = [...element.childNodes];
  const wantedChildren = [...wanted.childNodes];
  for (const extra of children.slice(wantedChildren.length)) extra.remove();
  wantedChildren.forEach((wantedChild, index) => {
    const child = children[index];
    if (!child) element.append(wantedChild);
    else if (child instanceof Text && wantedChild instanceof Text) patchText(child, wantedChild.data);
    else if (child.cloneNode().isEqualNode(wantedChild.cloneNode())) patch(child, wantedChild);
    else child.replaceWith(wantedChild);
  });
}

function patchText(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}

// Runs `change`, which alters `root` from `first` on. Selected text that it moves to other nodes is selected again.
export function keepingSelection(first, root, change) {
  const selection = getSelection();
  const changing = new Range();
  changing.selectNodeContents(root);
  changing.setStartBefore(first);
  const range = selection.rangeCount ? selection.getRangeAt(0) : null;
  if (!range || range.collapsed || !changing.isPointInRange(range.endContainer, range.endOffset)) return change();

  const selected = range.toString();
  const before = new Range();
  before.selectNodeContents(root);
  before.setEnd(range.startContainer, range.startOffset);
  const oldStart = before.toString().length;
  change();
  if (range.toString() === selected) return;
  const start = nearestIndex(root.textContent, selected, oldStart);
  if (start >= 0) selection.setBaseAndExtent(...pointAt(root, start), ...pointAt(root, start + selected.length));
}

function nearestIndex(text, part, position) {
  const found = [text.lastIndexOf(part, position), text.indexOf(part, position)].filter((index) => index >= 0);
  return found.sort((a, b) => Math.abs(a - position) - Math.abs(b - position))[0] ?? -1;
}

// The text node that holds a character of root.textContent, and the offset in it.
function pointAt(root, offset) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  let node = walker.nextNode();
  while (offset > node.length) {
    offset -= node.length;
    node = walker.nextNode();
  }
  return [node, offset];
}
