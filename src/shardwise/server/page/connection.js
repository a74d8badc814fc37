// Whether the server can be used: asking for the key, and waiting for a server that is down or loading.

import {hasKey, setKey, status} from "./api.js";
import {byId} from "./dom.js";

const RETRY_MILLISECONDS = 2000;

export class Connection {
  models = [];
  #checks = 0;
  #timer;

  /** `onModels` is called whenever the list has been read, and `onLogin` when a typed key is accepted. */
  constructor(onModels, onLogin) {
    this.onModels = onModels;
    byId("login").onsubmit = async event => {
      event.preventDefault();
      setKey(byId("key").value.trim(), byId("remember").checked);
      if (await this.check()) onLogin();
    };
    byId("key").oninput = () => this.#show("This server needs an API key.", true);
  }

  /** Whether the server is ready. */
  async check() {
    const turn = ++this.#checks;
    clearTimeout(this.#timer);
    const found = await status().catch(failure => failure);
    if (turn !== this.#checks) return false;  // a later check has the say
    if (found.is_started) {
      this.models = found.chat_models;
      this.#show(this.models.length ? "" : "This server has no model that can chat.", false);
      this.onModels();
      return true;
    }
    if (found.kind === "key") {
      this.#show(hasKey() ? "The server did not accept this API key." : "This server needs an API key.", true);
      return false;
    }
    const message = found.kind === "down" ? "The server cannot be reached. Trying again…" : found.message;
    this.#show(message ?? "The server is loading its models…", false);
    this.#timer = setTimeout(() => this.check(), RETRY_MILLISECONDS);
    return false;
  }

  #show(message, asksForKey) {
    const login = byId("login"), wasAsking = !login.hidden, hadFocus = login.contains(document.activeElement);
    if (byId("error").textContent !== message) byId("error").textContent = message;
    byId("trouble").hidden = !message;
    login.hidden = !asksForKey;
    if (!asksForKey) byId("key").value = "";
    if (asksForKey && !wasAsking && !byId("prompt").value) byId("key").focus();  // never in the middle of a sentence
    if (!asksForKey && hadFocus) byId("prompt").focus();
  }
}
