// Keeps the end of the chat in view as it grows, unless the reader has scrolled up.

import { byId } from "./dom.js";

const NEAR_PIXELS = 40;

const scroller = byId("scroller");
let isFollowing = true;
let lastTop = 0;

export function scrollToEnd() {
  isFollowing = true;
  scroller.scrollTop = scroller.scrollHeight;
}

export function followGrowth() {
  scroller.onscroll = () => {
    if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_PIXELS) isFollowing = true;
    else if (scroller.scrollTop < lastTop) isFollowing = false;
    lastTop = scroller.scrollTop;
  };
  scroller.onclick = ({ target }) => {
    if (target.matches("summary")) isFollowing = false; // reasoning is read from its start
  };
  const observer = new ResizeObserver(() => isFollowing && scrollToEnd());
  observer.observe(byId("turns"));
  observer.observe(scroller);
}
