// The elements for messages, chats and ranks. A button names its action in `data-action`.

import {element} from "./dom.js";
import {rendered} from "./markdown.js";

const NOTES = {
  length: "Cut off at the max tokens in Settings.",
  context: "Cut off, because the model's context is full. Start a new chat to go on.",
  stopped: "Stopped.",
};

export const shortName = model => model.split("/").findLast(Boolean) ?? "";

const button = (action, label) => element("button", {class: "small", "data-action": action}, label);

function noteOn({end, failure, content, reasoning}) {
  if (end === "stop") return content ? "" : "The model gave no answer.";
  if (end === "failed") return `${content || reasoning ? "Cut off" : "Not answered"}. ${failure.message}`;
  return NOTES[end] ?? "Unfinished. Its page was closed, or is still writing it in another tab.";
}

function detailsOf({model, firstSeconds, tokensPerSecond}) {
  const times = [`first token after ${firstSeconds?.toFixed(2)} s`, tokensPerSecond && `${tokensPerSecond.toFixed(1)} tokens/s`];
  return firstSeconds === undefined ? "" : [shortName(model), ...times].filter(Boolean).join(" · ");
}

/** `started` is the time of the request, while the reply is being written. */
export function messageView(message, isLast, started) {
  const {role, content, reasoning} = message;
  if (role === "user") return element("article", {class: "user", "aria-label": "You"}, content);
  const isRunning = isLast && started !== undefined, note = isRunning ? "" : noteOn(message);
  const seconds = Math.floor((performance.now() - started) / 1000);
  const summary = element("summary", {}, isRunning && !content ? `Thinking… ${seconds} s` : "Reasoning");
  return element(
    "article",
    {class: "assistant", "aria-label": "Reply", "aria-busy": isRunning},
    reasoning && element("details", {}, summary, element("div", {}, reasoning)),
    element("div", {class: "text"}, content && rendered(content)),
    isRunning && !content && !reasoning && element("p", {class: "waiting"}, `Waiting for the model… ${seconds} s`),
    note && element("p", {class: message.failure ? "note failed" : "note"}, note),
    element(
      "footer",
      {},
      !isRunning && content && button("copyReply", "Copy"),
      !isRunning && isLast && button("retry", "Retry"),
      !isRunning && isLast && button("edit", "Edit my message"),
      element("span", {class: "hint"}, detailsOf(message)),
    ),
  );
}

export function chatView({id, messages}, isCurrent) {
  const title = messages[0].content.trim().slice(0, 80);
  return element(
    "li",
    {"data-id": id},
    element("button", {class: "title", "data-action": "open", "aria-current": isCurrent}, title),
    element("button", {class: "small", "data-action": "remove", "aria-label": `Delete ${title}`}, "Delete"),
  );
}

const size = bytes => bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(2)} GB`;

export function rankView(rank, index) {
  const resident = rank.resident_bytes ? `, ${size(rank.resident_bytes)} of host memory` : "";
  return element("li", {}, `Rank ${index} on ${rank.device}: ${size(rank.weight_bytes)} of weights${resident}`);
}
