// What the browser keeps. Each chat has an entry of its own, so that tabs do not overwrite each other's chats.

const PREFIX = "shardwise.", CHAT = "chat.";

// A browser may refuse storage, or have no more of it. The page then works without.
class Store {
  constructor(area) {
    this.area = area;
  }

  get(name) {
    try {
      return JSON.parse(window[this.area].getItem(PREFIX + name));
    } catch {
      return null;
    }
  }

  /** Whether it was kept. An empty value removes the entry. */
  set(name, value) {
    try {
      if (value) window[this.area].setItem(PREFIX + name, JSON.stringify(value));
      else window[this.area].removeItem(PREFIX + name);
      return true;
    } catch {
      return false;
    }
  }

  names() {
    try {
      return Object.keys(window[this.area]).filter(name => name.startsWith(PREFIX)).map(name => name.slice(PREFIX.length));
    } catch {
      return [];
    }
  }
}

export const lasting = new Store("localStorage"), ofTab = new Store("sessionStorage");

export function newChat(id = `${Date.now()}-${Math.random().toString(36).slice(2)}`) {
  const settings = {model: "", system: "", temperature: "", maxTokens: "", ...lasting.get("settings")};
  return {id, changed: 0, settings, messages: []};
}

export const loadChat = id => lasting.get(CHAT + id);
export const removeChat = id => lasting.set(CHAT + id, null);
export const saveChat = chat => lasting.set(CHAT + chat.id, chat.messages.length ? chat : null);

/** The newest first. */
export function allChats() {
  const chats = lasting.names().filter(name => name.startsWith(CHAT)).map(name => lasting.get(name));
  return chats.filter(Boolean).sort((first, second) => second.changed - first.changed);
}

/** Calls `listener` with the id of each chat that another tab changes. */
export function watchChats(listener) {
  addEventListener("storage", ({key}) => key?.startsWith(PREFIX + CHAT) && listener(key.slice((PREFIX + CHAT).length)));
}
