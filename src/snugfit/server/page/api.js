// Calls to the server. Each failure is an ApiError, whose message is for the user.

import { byId } from "./dom.js";

export class ApiError extends Error {
  constructor(message, status = 0, code = null) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

export async function getPlan() {
  return readJson(await call("plan"));
}

export async function renderMarkdown(text) {
  const response = await call("markdown", { text: text.toWellFormed() });
  return (await readJson(response)).blocks;
}

// Yields each chunk of a chat completion.
export async function* streamChat(request, signal) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", body, signal);
  for await (const line of lines(response)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ApiError(chunk.error.message, 0, chunk.error.code);
    yield chunk;
  }
}

// Ends quietly if the connection breaks. The caller knows that by the missing finish_reason.
async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let incomplete = "";
  while (true) {
    const chunk = await reader.read().catch(() => ({ done: true }));
    if (chunk.done) return;
    const complete = (incomplete + chunk.value).split("\n");
    incomplete = complete.pop();
    yield* complete;
  }
}

async function call(path, body, signal) {
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers: headers(), signal };
  const response = await fetch(path, options).catch(failToReach);
  if (response.ok) return response;
  if (response.status === 401) byId("key-field").hidden = false;
  const answer = await response.json().catch(() => null); // a proxy's error is not JSON
  const message = answer?.error?.message ?? `The server answered with status ${response.status}.`;
  throw new ApiError(message, response.status, answer?.error?.code);
}

function headers() {
  const key = byId("key").value.trim();
  if (/[^ -\xff]/.test(key)) throw new ApiError("The API key has a character that cannot be sent.");
  const result = { "content-type": "application/json" };
  if (key) result.authorization = `Bearer ${key}`;
  return result;
}

function readJson(response) {
  return response.json().catch(failToReach);
}

function failToReach() {
  throw new ApiError("The server cannot be reached. Is it still running?");
}
