// Making and updating elements.

export const byId = id => document.getElementById(id);

/** Strings among the children become text, never markup. Falsy children and attributes are left out. */
export function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (value) made.setAttribute(name, value);
  made.append(...children.filter(Boolean));
  return made;
}

const READERS_OWN = ["open", "data-copied"];

/** Makes `shown` like `wanted` in place, so that a selection, the focus and an open fold last through a stream. */
export function patch(shown, wanted) {
  if (shown.nodeName !== wanted.nodeName) return shown.replaceWith(wanted);
  if (shown instanceof Text) {
    if (wanted.data.startsWith(shown.data)) shown.appendData(wanted.data.slice(shown.length));
    else shown.data = wanted.data;
    return;
  }
  if (shown.isEqualNode(wanted)) return;
  for (const name of shown.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && !READERS_OWN.includes(name)) shown.removeAttribute(name);
  }
  for (const {name, value} of wanted.attributes) shown.setAttribute(name, value);
  const old = [...shown.childNodes], fresh = [...wanted.childNodes];
  fresh.forEach((child, index) => old[index] ? patch(old[index], child) : shown.append(child));
  old.slice(fresh.length).forEach(child => child.remove());
}

export async function copy(text, button) {
  // Browsers have navigator.clipboard only on HTTPS and localhost, and a server on a LAN is neither.
  const write = navigator.clipboard ? navigator.clipboard.writeText(text) : copyByCommand(text);
  button.dataset.copied = await write.then(() => "✓", () => "failed");
  setTimeout(() => delete button.dataset.copied, 1500);
}

async function copyByCommand(text) {
  const fill = event => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (!isCopied) throw new Error("The browser did not copy.");
}
