// Text from the model and the user only ever becomes textContent, so it is never read as HTML.

// The kinds of memory in a plan, each with its label.
const MEMORY_KINDS = { weights: "weights", vision: "vision", cache: "KV cache", scratch: "process and scratch" };

let messages = []; // the chat so far, as the API takes it
let attachedImages = []; // data URLs, for the next message
let abortController = null; // of the answer that is being written

function byId(id) {
  return document.getElementById(id);
}

function addElement(parent, tag, className = "", text = "") {
  const element = document.createElement(tag);
  element.className = className;
  element.textContent = text;
  parent.append(element);
  return element;
}

function addImage(parent, url) {
  const image = addElement(parent, "img");
  image.src = url;
  image.alt = "Attached image";
  return image;
}

function showText(parent, text) {
  parent.replaceChildren();
  // Every second part lies between two code fences.
  text.split(/^ *```.*\n?/m).forEach((part, index) => {
    const tag = index % 2 === 1 ? "code" : "span";
    addElement(parent, tag, "", part);
  });
}

function showProblem(message) {
  byId("problem").textContent = message;
}

// The API

async function callApi(path, options = {}) {
  const headers = { "content-type": "application/json" };
  const key = byId("key").value;
  if (key) headers.authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) byId("key-field").hidden = false;
  if (!response.ok) {
    const body = await response.json();
    throw new Error(body.error.message);
  }
  return response;
}

async function* serverSentEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let incomplete = "";
  while (true) {
    const chunk = await reader.read();
    if (chunk.done) return;
    const events = (incomplete + chunk.value).split("\n\n");
    incomplete = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data !== "[DONE]") yield JSON.parse(data);
    }
  }
}

// The memory plan

function formatSize(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(2)} GiB`;
  return `${(bytes / 2 ** 20).toFixed(1)} MiB`;
}

function showDevice(device) {
  const title = `${device.name}: ${formatSize(device.total_bytes)} of ${formatSize(device.budget_bytes)}`;
  const row = addElement(byId("memory"), "div", "", title);
  const bar = addElement(row, "div", "bar");
  for (const [kind, label] of Object.entries(MEMORY_KINDS)) {
    const bytes = device[`${kind}_bytes`];
    if (!bytes) continue;
    const segment = addElement(bar, "i", kind);
    segment.style.width = `${(100 * bytes) / device.budget_bytes}%`;
    addElement(row, "span", `legend ${kind}`, `${label} ${formatSize(bytes)}`);
    row.append(" ");
  }
}

async function showPlan() {
  try {
    const response = await callApi("plan");
    const plan = await response.json();
    showProblem("");
    byId("model").textContent = `${plan.model}, with a context of ${plan.max_model_len.toLocaleString("en")} tokens`;
    byId("attach").hidden = !plan.image_tokens;
    byId("memory").replaceChildren();
    for (const device of plan.devices) showDevice(device);
  } catch (error) {
    showProblem(error.message);
  }
}

// The chat

function formatSpeed(tokens, firstTokenAt) {
  if (tokens <= 1) return `${tokens} tokens`;
  const seconds = (performance.now() - firstTokenAt) / 1000;
  return `${tokens} tokens at ${((tokens - 1) / seconds).toFixed(1)} a second`;
}

// Writes the answer into `turn` as it arrives, and returns its text, also if the user stops it.
async function streamAnswer(chat, turn, signal) {
  const turns = byId("turns");
  const paragraph = addElement(turn, "p");
  const speed = addElement(turn, "div", "speed", "Reading…");
  const body = JSON.stringify({
    messages: chat,
    temperature: Number(byId("temperature").value),
    stream: true,
    stream_options: { include_usage: true },
  });
  let text = "";
  let tokens = 0;
  let firstTokenAt = 0;
  let ending = "";
  try {
    const response = await callApi("v1/chat/completions", { method: "POST", body, signal });
    for await (const event of serverSentEvents(response)) {
      if (event.error) throw new Error(event.error.message);
      const wasAtBottom = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
      if (!firstTokenAt) firstTokenAt = performance.now();
      // Each event counts as one token, until the last gives the exact number and no choice.
      tokens = event.usage ? event.usage.completion_tokens : tokens + 1;
      const choice = event.choices[0];
      text += choice?.delta.content ?? "";
      if (choice?.finish_reason === "length") ending = ", cut at the end of the context";
      showText(paragraph, text);
      speed.textContent = formatSpeed(tokens, firstTokenAt) + ending;
      if (wasAtBottom) turns.scrollTop = turns.scrollHeight;
    }
  } catch (error) {
    if (!signal.aborted) throw error;
    speed.textContent = `${formatSpeed(tokens, firstTokenAt)}, stopped`;
  }
  return text;
}

async function send(event) {
  event.preventDefault();
  const text = byId("text").value.trim();
  const images = attachedImages;
  if (abortController || (!text && images.length === 0)) return;

  const imageParts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const message = { role: "user", content: [...imageParts, { type: "text", text }] };
  const history = messages; // "New chat" replaces `messages`, and this answer must not join the new one

  const userTurn = addElement(byId("turns"), "div", "turn user");
  for (const url of images) addImage(userTurn, url);
  addElement(userTurn, "p", "", text);
  const assistantTurn = addElement(byId("turns"), "div", "turn assistant");
  setDraft("", []);
  setAbortController(new AbortController());
  try {
    const answer = streamAnswer([...history, message], assistantTurn, abortController.signal);
    assistantTurn.scrollIntoView();
    history.push(message, { role: "assistant", content: await answer });
  } catch (error) {
    userTurn.remove();
    assistantTurn.remove();
    setDraft(text, images);
    showProblem(error.message);
  }
  setAbortController(null);
}

function setAbortController(controller) {
  abortController = controller;
  const isAnswering = controller !== null;
  byId("send").hidden = isAnswering;
  byId("stop").hidden = !isAnswering;
  if (isAnswering) showProblem("");
}

function newChat() {
  abortController?.abort();
  messages = [];
  byId("turns").replaceChildren();
  showProblem("");
}

// The message that is being written

function setDraft(text, images) {
  byId("text").value = text;
  attachedImages = images;
  byId("attached").replaceChildren();
  images.forEach((url, index) => {
    const image = addImage(byId("attached"), url);
    image.title = "Click to remove";
    image.onclick = () => removeImage(index);
  });
}

function removeImage(index) {
  const remaining = attachedImages.filter((_, other) => other !== index);
  setDraft(byId("text").value, remaining);
}

function attachFiles(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.onload = () => setDraft(byId("text").value, [...attachedImages, reader.result]);
    reader.readAsDataURL(file);
  }
  byId("files").value = ""; // so that the same file can be chosen again
}

byId("composer").onsubmit = send;
byId("text").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
};
byId("text").onpaste = (event) => {
  if (!byId("attach").hidden) attachFiles(event.clipboardData.files);
};
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = () => attachFiles([...byId("files").files]);
byId("stop").onclick = () => abortController?.abort();
byId("key").onchange = showPlan;
byId("clear").onclick = newChat;
byId("more").open = matchMedia("(min-width: 45rem)").matches;
showPlan();
