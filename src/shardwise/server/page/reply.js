// Getting one reply.
//
// A chat's messages alternate between the user's and replies. A reply's `end` is "stop", "length" (of the settings),
// "context", "stopped" or "failed", and is missing while it is written or if its tab was closed meanwhile.

import {replyEvents} from "./api.js";

export const newReply = model => ({role: "assistant", content: "", reasoning: "", model});

/** Many templates need roles that alternate, so a message that got no answer joins the next. */
function history({settings, messages}) {
  const sent = settings.system.trim() ? [{role: "system", content: settings.system}] : [];
  for (const {role, content} of messages.filter((_, index) => messages[index + 1]?.failure?.kind !== "refused")) {
    if (content && sent.at(-1)?.role === role) sent.at(-1).content += `\n\n${content}`;
    else if (content) sent.push({role, content});
  }
  return sent;
}

/** Fills in the chat's last message. It does not throw: the message says how it ended. */
export async function writeReply(chat, signal) {
  const reply = chat.messages.at(-1), number = text => text === "" ? undefined : Number(text);
  const request = {
    model: reply.model || undefined,
    messages: history(chat),
    temperature: number(chat.settings.temperature),
    max_tokens: number(chat.settings.maxTokens),
  };
  const started = performance.now();
  let first, reason, tokens = 0;
  try {
    for await (const {choices: [choice], usage} of replyEvents(request, signal)) {
      const now = performance.now();
      reply.content += choice?.delta.content ?? "";
      reply.reasoning += choice?.delta.reasoning ?? "";
      reason = choice?.finish_reason ?? reason;
      tokens = usage?.completion_tokens ?? tokens + 1;
      first ??= now;
      reply.firstSeconds = (first - started) / 1000;
      if (now - first > 100) reply.tokensPerSecond = (tokens - 1) * 1000 / (now - first);
    }
    reply.end = reason !== "length" ? "stop" : tokens === request.max_tokens ? "length" : "context";
  } catch ({kind, message}) {
    Object.assign(reply, signal.aborted ? {end: "stopped"} : {end: "failed", failure: {kind, message}});
  }
}
