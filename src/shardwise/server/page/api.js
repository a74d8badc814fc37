// Talking to the server. Paths are relative, so that the page works behind a proxy's prefix.

import {lasting, ofTab} from "./storage.js";

let key = ofTab.get("key") ?? lasting.get("key") ?? "";

export const hasKey = () => Boolean(key);

export function setKey(value, isLasting) {
  key = value;
  ofTab.set("key", key);
  lasting.set("key", isLasting && key);
}

/** `kind` is "key", "down", "refused" (the same request would fail again) or "other". */
export class Failure extends Error {
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

async function call(path, options = {}) {
  const headers = {"Content-Type": "application/json"};
  // A header holds bytes, and fetch throws at any other character.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, {...options, headers, cache: "no-store"}).catch(() => {
    throw new Failure("down", "The server could not be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Failure("key", key ? "The API key was not accepted." : "An API key was needed.");
  const error = (await response.json().catch(() => null))?.error;
  if (error?.code === "context_length_exceeded") {
    throw new Failure("refused", "This chat is too long for the model. Shorten the message, or start a new chat.");
  }
  const isRefused = [400, 413].includes(response.status), isDown = !error && response.status >= 502;  // a proxy's
  if (isDown) throw new Failure("down", `The server could not be reached (status ${response.status}).`);
  throw new Failure(isRefused ? "refused" : "other", error?.message ?? `The server answered with status ${response.status}.`);
}

export async function status(model) {
  const path = model ? `status?${new URLSearchParams({model})}` : "status";
  return (await call(path, {signal: AbortSignal.timeout(10_000)})).json().catch(() => {
    throw new Failure("down", "The server's answer could not be read.");
  });
}

/** The events of a streamed reply, up to its proper end. */
export async function* replyEvents(request, signal) {
  const body = JSON.stringify({...request, stream: true, stream_options: {include_usage: true}});
  const response = await call("v1/chat/completions", {method: "POST", body, signal});
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const {done, value} = await reader.read().catch(() => ({done: true}));
    if (done) throw new Failure("down", "The connection to the server was lost.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter(each => each.startsWith("data:"))) {  // the others keep the connection alive
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Failure("other", event.error.message);
      yield event;
    }
  }
}
