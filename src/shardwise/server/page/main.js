// The page's state, and what each control does.

import {hasKey, setKey, status} from "./api.js";
import {Connection} from "./connection.js";
import {byId, copy, patch} from "./dom.js";
import {newReply, writeReply} from "./reply.js";
import {allChats, lasting, loadChat, newChat, ofTab, removeChat, saveChat, watchChats} from "./storage.js";
import {chatView, messageView, rankView, shortName} from "./views.js";

const SETTINGS = ["system", "temperature", "maxTokens"];
const DOUBLE_TAP_MILLISECONDS = 350;
const log = byId("log"), prompt = byId("prompt"), send = byId("send");
const running = new Map();  // by the chat's id: a reply goes on while another chat is shown
const connection = new Connection(showModels, () => chat.messages.at(-1)?.failure?.kind === "key" && actions.retry());
let chat, undo, lastClick = -Infinity;

function open(id) {
  chat = running.get(id)?.chat ?? loadChat(id) ?? newChat(id);
  ofTab.set("current", chat.id);
  setDraft(ofTab.get(`draft.${chat.id}`) ?? "");
  showModels();
  showChat();
}

function save(changed) {
  byId("unsaved").hidden = saveChat(changed);
}

function setDraft(text) {
  if (prompt.value !== text) prompt.value = text;
  ofTab.set(`draft.${chat.id}`, text);
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight + 2}px`;  // with its borders
}

function setSetting(name, value) {
  chat.settings[name] = value;
  lasting.set("settings", chat.settings);
  save(chat);
}

function showModels() {
  const {models} = connection, select = byId("model");
  select.disabled = !models.length;
  // On a phone, an owner's name would leave no room for the model's.
  const label = name => models.filter(each => shortName(each) === shortName(name)).length > 1 ? name : shortName(name);
  select.replaceChildren(...(models.length ? models : ["shardwise"]).map(name => new Option(label(name), name)));
  if (models.includes(chat.settings.model)) select.value = chat.settings.model;
}

function viewOf(index) {
  return messageView(chat.messages[index], index === chat.messages.length - 1, running.get(chat.id)?.started);
}

function showChat() {
  log.replaceChildren(...chat.messages.map((_, index) => viewOf(index)));
  send.textContent = running.has(chat.id) ? "Stop" : "Send";
  log.scrollTop = log.scrollHeight;
}

/** It follows the reply only if the reader has not scrolled away. */
function showLastMessage() {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
  patch(log.lastChild, viewOf(chat.messages.length - 1));
  send.textContent = running.has(chat.id) ? "Stop" : "Send";
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

async function answer() {
  const own = chat, reply = newReply(connection.models.length ? byId("model").value : own.settings.model);
  const run = {chat: own, controller: new AbortController(), started: performance.now()};
  const isLive = () => running.get(own.id) === run;
  own.messages.push(reply);
  own.changed = Date.now();
  own.settings.model = reply.model;
  running.set(own.id, run);
  save(own);
  showChat();
  let saved = run.started;
  const draw = () => {
    if (!isLive()) return;
    const now = performance.now();
    if (own === chat) showLastMessage();
    if (now - saved > 2000) {
      save(own);
      saved = now;
    }
    setTimeout(draw, Math.max(50, 4 * (performance.now() - now)));  // a long reply must not take all of the page's time
  };
  draw();
  await writeReply(own, run.controller.signal);
  if (!isLive()) return;
  running.delete(own.id);
  save(own);
  if (own === chat) showLastMessage();
  if (reply.failure || !byId("trouble").hidden) connection.check();
}

/** Ends a chat's reply, and keeps it from being saved or shown again. */
function abandon(id) {
  const run = running.get(id);
  if (!run) return;
  run.chat.messages.at(-1).end = "stopped";
  run.controller.abort();
  running.delete(id);
}

function submit() {
  if (running.has(chat.id) || !prompt.value.trim()) return;
  chat.messages.push({role: "user", content: prompt.value});
  setDraft("");
  offerUndo(null);
  answer();
}

/** Of what is about to be done to `changed`. */
function offerUndo(changed, message = "") {
  undo = structuredClone(changed);
  byId("undo").hidden = !changed;
  byId("undo").firstChild.textContent = message;
}

const actions = {
  copyCode: button => copy(button.closest("figure").querySelector("code").textContent.replace(/\n$/, ""), button),
  copyReply: button => copy(chat.messages[[...log.children].indexOf(button.closest("article"))].content, button),
  retry() {
    offerUndo(chat.messages.at(-1).content ? chat : null, "The reply was replaced.");
    chat.messages.pop();
    answer();
    prompt.focus();
  },
  edit() {
    offerUndo(chat.messages.at(-1).content ? chat : null, "The reply was removed.");
    const [asked] = chat.messages.splice(-2);
    setDraft([asked.content, prompt.value].filter(Boolean).join("\n\n"));
    save(chat);
    showChat();
    prompt.focus();
  },
  open(button) {
    open(button.parentNode.dataset.id);
    byId("chats").close();
    prompt.focus();
  },
  remove(button) {
    const {id} = button.parentNode.dataset, live = running.get(id)?.chat;
    abandon(id);
    offerUndo(live ?? loadChat(id), "The chat was deleted.");
    removeChat(id);
    if (id === chat.id) open();
    byId("chats").close();
    byId("undo").lastChild.focus();
  },
};

document.addEventListener("click", ({target}) => {
  const button = target.closest("[data-action]");
  if (button) actions[button.dataset.action](button);
});

document.addEventListener("keydown", event => {
  // An open dialog or an input method takes it first.
  if (event.key !== "Escape" || event.repeat || event.isComposing || document.querySelector("dialog[open]")) return;
  running.get(chat.id)?.controller.abort();
});

send.onclick = event => {
  // The button changes between Send and Stop, so the second click of a pair would undo the first.
  if (event.detail > 1 || (event.detail && event.timeStamp - lastClick < DOUBLE_TAP_MILLISECONDS)) return prompt.focus();
  lastClick = event.timeStamp;
  if (running.has(chat.id)) running.get(chat.id).controller.abort();
  else submit();
  prompt.focus();
};

prompt.oninput = () => setDraft(prompt.value);
prompt.onkeydown = event => {
  const isComposing = event.isComposing || event.keyCode === 229;  // Safari tells only by the code
  // A phone has no Shift+Enter, so there Enter adds a line.
  if (event.key !== "Enter" || event.shiftKey || isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  submit();
};

byId("undo").lastChild.onclick = () => {
  abandon(undo.id);
  save(undo);
  open(undo.id);
  offerUndo(null);
  prompt.focus();
};

byId("new-chat").onclick = () => {
  if (chat.messages.length) open();
  prompt.focus();
};

byId("model").onchange = ({target}) => setSetting("model", target.value);

byId("open-chats").onclick = () => {
  byId("chat-list").replaceChildren(...allChats().map(each => chatView(each, each.id === chat.id)));
  byId("chats").showModal();
};

byId("open-settings").onclick = async () => {
  for (const name of SETTINGS) byId(name).value = chat.settings[name];
  byId("forget-key").hidden = !hasKey();
  byId("ranks").replaceChildren();
  byId("settings").showModal();
  const {ranks} = await status(byId("model").value).catch(() => ({ranks: []}));
  byId("ranks").replaceChildren(...ranks.map(rankView));
};

for (const name of SETTINGS) byId(name).oninput = ({target}) => target.validity.valid && setSetting(name, target.value);

byId("forget-key").onclick = () => {
  setKey("", false);
  byId("settings").close();
  connection.check();
};

watchChats(id => {
  if (id !== chat.id || running.has(id)) return;
  chat = loadChat(id) ?? newChat(id);
  showModels();
  showChat();
});

// Leaving the page breaks its connections, which is no fault of the server's.
addEventListener("pagehide", () => {
  for (const run of running.values()) {
    save(run.chat);
    run.controller.abort();
  }
});

open(ofTab.get("current") ?? allChats()[0]?.id);
connection.check();
