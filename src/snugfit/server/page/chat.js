// Text from the model and the user only ever becomes textContent.
const byId = (id) => document.getElementById(id);
const PARTS = ["weights", "vision", "cache", "scratch"];
let messages = [];
let attached = [];
let answering = null;

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function addImage(parent, src) {
  return Object.assign(add(parent, "img"), { src, alt: "Attached image" });
}

function showText(parent, text) {
  parent.replaceChildren();
  text.split(/^ *```.*\n?/m).forEach((part, place) => add(parent, place % 2 ? "code" : "span", "", part));
}

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(2)} GiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`;
}

async function call(path, options = {}) {
  const headers = { "content-type": "application/json" };
  if (byId("key").value) headers.authorization = `Bearer ${byId("key").value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) byId("key-field").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function showPlan() {
  try {
    const plan = await (await call("plan")).json();
    byId("problem").textContent = "";
    byId("model").textContent = `${plan.model}, with a context of ${plan.max_model_len.toLocaleString("en")} tokens`;
    byId("attach").hidden = !plan.image_tokens;
    byId("memory").replaceChildren();
    for (const device of plan.devices) {
      const row = add(byId("memory"), "div", "", `${device.name}: ${size(device.total_bytes)} of ${size(device.budget_bytes)}`);
      const bar = add(row, "div", "bar");
      for (const part of PARTS.filter((part) => device[`${part}_bytes`])) {
        add(bar, "i", part).style.width = `${(100 * device[`${part}_bytes`]) / device.budget_bytes}%`;
        add(row, "span", `legend ${part}`, `${part === "scratch" ? "process and scratch" : part} ${size(device[`${part}_bytes`])}`);
        row.append(" ");
      }
    }
  } catch (error) {
    byId("problem").textContent = error.message;
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const whole = (rest + chunk.value).split("\n\n");
    rest = whole.pop();
    for (const data of whole.map((event) => event.slice("data: ".length))) {
      if (data !== "[DONE]") yield JSON.parse(data);
    }
  }
}

async function answer(asked, turn, signal) {
  const [text, speed] = [add(turn, "p"), add(turn, "div", "speed", "Reading…")];
  const temperature = Number(byId("temperature").value);
  const body = JSON.stringify({ messages: asked, temperature, stream: true, stream_options: { include_usage: true } });
  let [tokens, first, ending, written] = [0, 0, "", ""];
  const showSpeed = () => {
    const rate = tokens > 1 ? ` at ${((1000 * (tokens - 1)) / (performance.now() - first)).toFixed(1)} a second` : "";
    speed.textContent = `${tokens} tokens${rate}${ending}`;
  };
  try {
    for await (const event of events(await call("v1/chat/completions", { method: "POST", body, signal }))) {
      if (event.error) throw new Error(event.error.message);
      const turns = byId("turns");
      const wasAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
      first ||= performance.now();
      tokens = event.usage?.completion_tokens ?? tokens + 1;
      showText(text, (written += event.choices[0]?.delta.content ?? ""));
      if (event.choices[0]?.finish_reason === "length") ending = ", cut at the end of the context";
      showSpeed();
      if (wasAtEnd) turns.scrollTop = turns.scrollHeight;
    }
  } catch (error) {
    if (!signal.aborted) throw error;
    ending = ", stopped";
    showSpeed();
  }
  return written;
}

async function send(event) {
  event.preventDefault();
  const [text, images] = [byId("text").value.trim(), attached];
  if (answering || !(text || images.length)) return;
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const [history, message] = [messages, { role: "user", content: parts }];
  const [question, reply] = [add(byId("turns"), "div", "turn user"), add(byId("turns"), "div", "turn assistant")];
  images.forEach((url) => addImage(question, url));
  add(question, "p", "", text);
  compose("", []);
  setAnswering(new AbortController());
  try {
    const pending = answer([...history, message], reply, answering.signal);
    reply.scrollIntoView();
    history.push(message, { role: "assistant", content: await pending });
  } catch (error) {
    question.remove();
    reply.remove();
    compose(text, images);
    byId("problem").textContent = error.message;
  }
  setAnswering(null);
}

function setAnswering(controller) {
  answering = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  if (controller) byId("problem").textContent = "";
}

function compose(text, images) {
  byId("text").value = text;
  attached = images;
  byId("attached").replaceChildren();
  images.forEach((url, place) => {
    const image = Object.assign(addImage(byId("attached"), url), { title: "Click to remove" });
    image.onclick = () => compose(byId("text").value, attached.filter((_, other) => other !== place));
  });
}

function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.onload = () => compose(byId("text").value, [...attached, reader.result]);
    reader.readAsDataURL(file);
  }
  byId("files").value = "";
}

byId("composer").onsubmit = send;
byId("text").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
};
byId("text").onpaste = (event) => {
  if (!byId("attach").hidden) attach(event.clipboardData.files);
};
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = () => attach([...byId("files").files]);
byId("stop").onclick = () => answering?.abort();
byId("key").onchange = showPlan;
byId("clear").onclick = () => {
  answering?.abort();
  messages = [];
  byId("turns").replaceChildren();
  byId("problem").textContent = "";
};
byId("more").open = matchMedia("(min-width: 45rem)").matches;
showPlan();
