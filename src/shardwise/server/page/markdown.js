// Rendering a reply. Its text is not trusted: whatever the model has read can dictate it.
// The parser passes no HTML, the sanitizer keeps only the tags below, and the page's policy forbids the rest again.

import {element} from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";
import DOMPurify from "./vendor/purify.es.mjs";

const LINK = /^(?:https?:\/\/|mailto:)/i;
const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: LINK,
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const parser = new MarkdownIt({breaks: true, linkify: true});
const {rules} = parser.renderer, {escapeHtml} = parser.utils;
parser.linkify.set({fuzzyLink: false});  // or setup.py would be a link
parser.validateLink = url => LINK.test(url);

// Loading an image would send its address, and any secret in that, to another host.
rules.image = (tokens, index) => {
  const image = tokens[index];
  return `<a href="${escapeHtml(image.attrGet("src"))}">Image: ${escapeHtml(image.content || image.attrGet("src"))}</a>`;
};
// The policy forbids style attributes.
rules.th_open = rules.td_open = (tokens, index) => {
  const cell = tokens[index], side = cell.attrGet("style")?.split(":")[1];
  return side ? `<${cell.tag} align="${side}">` : `<${cell.tag}>`;
};
// It is the only way to break a line in a table's cell.
rules.text = (tokens, index) => escapeHtml(tokens[index].content).replace(/&lt;br ?\/?&gt;/g, "<br>");

export function rendered(text) {
  const content = DOMPurify.sanitize(parser.render(text), ALLOWED);
  for (const link of content.querySelectorAll("a[href]")) {
    Object.assign(link, {target: "_blank", rel: "noopener noreferrer", title: link.href});
  }
  for (const block of content.querySelectorAll("pre")) {
    const language = block.querySelector("code").className.replace("language-", "");
    const button = element("button", {class: "small", "data-action": "copyCode", "aria-label": "Copy code"}, "Copy");
    const figure = element("figure", {}, element("figcaption", {class: "hint"}, element("span", {}, language), button));
    block.replaceWith(figure);
    figure.append(block);
  }
  return content;
}
