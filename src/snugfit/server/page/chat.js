// A chat as plain data: a list of exchanges, each a question with its answer.

export function newExchange(question, images) {
  return {
    question,
    images, // each has a name and a data URL, which is null if the browser could not store it
    answer: "",
    reasoning: "",
    speed: "",
    ending: "writing", // then "complete", "stopped", "cut", "full", "refused" or "failed"
    reason: "", // the error behind the ending
    isForgotten: false, // left out to make room in the context
  };
}

// The exchanges before the last that the model is shown. One with no answer would only repeat its question and images.
export function history(exchanges) {
  return exchanges.slice(0, -1).filter((exchange) => exchange.answer && !exchange.isForgotten);
}

export function forgetOlderHalf(exchanges) {
  const earlier = history(exchanges);
  for (const exchange of earlier.slice(0, Math.ceil(earlier.length / 2))) exchange.isForgotten = true;
}

// The messages that ask for the last exchange's answer.
export function messagesFor(exchanges) {
  const earlier = history(exchanges).flatMap((exchange) => [userMessage(exchange), assistantMessage(exchange)]);
  return [...earlier, userMessage(exchanges.at(-1))];
}

function userMessage({ question, images }) {
  const parts = images.filter(({ url }) => url).map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (parts.length === 0) return { role: "user", content: question };
  return { role: "user", content: [...parts, { type: "text", text: question }] };
}

function assistantMessage({ answer, reasoning }) {
  const message = { role: "assistant", content: answer };
  if (reasoning) message.reasoning = reasoning;
  return message;
}
