// Streams the model's answer into an exchange and its view, and records how it ended.

import { ApiError, streamChat } from "./api.js";

export async function writeAnswer(view, request, signal) {
  const exchange = view.exchange;
  let finishReason = null;
  let tokens = 0;
  let firstTokenAt = 0;
  try {
    for await (const chunk of streamChat(request, signal)) {
      if (!firstTokenAt) {
        firstTokenAt = performance.now();
        view.clearAnswer(); // only now, so that a retry that fails keeps what there was
      }
      // Each chunk counts as one token, until the last gives the exact number and no choice.
      tokens = chunk.usage?.completion_tokens ?? tokens + 1;
      exchange.speed = formatSpeed(tokens, firstTokenAt);
      const choice = chunk.choices[0];
      finishReason = choice?.finish_reason ?? finishReason;
      view.append(choice?.delta.reasoning ?? "", choice?.delta.content ?? "");
    }
    exchange.ending = endingOf(finishReason);
  } catch (error) {
    exchange.ending = endingOfError(error);
    exchange.reason = error instanceof ApiError ? error.message : "The server's answer could not be read.";
  }
  if (signal.aborted && !finishReason) exchange.ending = "stopped";
}

function endingOf(finishReason) {
  if (!finishReason) return "cut";
  return finishReason === "length" ? "full" : "complete"; // the page sets no max_tokens
}

function endingOfError(error) {
  if (error.code === "context_length_exceeded") return "full";
  return [400, 413].includes(error.status) ? "refused" : "failed";
}

function formatSpeed(tokens, firstTokenAt) {
  const seconds = (performance.now() - firstTokenAt) / 1000;
  if (tokens <= 1 || seconds === 0) return "";
  return `${tokens} tokens at ${((tokens - 1) / seconds).toFixed(1)} a second`;
}
