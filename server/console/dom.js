// Element construction. Every string is inserted as text, never as markup, with its invisible characters escaped.

/** @typedef {Node | string | false | null | undefined} ChildItem */
/** @typedef {ChildItem | ChildItem[]} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: never) => unknown)>} Attributes */

/** Captures a control or format character (bidirectional controls included), a line separator or a lone surrogate. */
const INVISIBLE_CHARACTER_PATTERN = /([\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Cs}])/gu;

/** @param {string} character */
function escapeCharacter(character) {
  const codeUnits = character.split("");
  return codeUnits.map((codeUnit) => `\\u${codeUnit.charCodeAt(0).toString(16).padStart(4, "0")}`).join("");
}

/**
 * Replaces each invisible character in `text` with its JSON escape sequence.
 * @param {string} text
 */
export const escapeInvisible = (text) => text.replace(INVISIBLE_CHARACTER_PATTERN, escapeCharacter);

/**
 * Appends `text` to `parent`. Each escape sequence is wrapped in a `mark`, so that literal text cannot imitate one.
 * @param {Element} parent
 * @param {string} text
 */
function appendText(parent, text) {
  // split() puts the captured characters at the odd indexes.
  for (const [index, part] of text.split(INVISIBLE_CHARACTER_PATTERN).entries()) {
    parent.append(index % 2 === 1 ? h("mark", { class: "escape" }, escapeCharacter(part)) : part);
  }
}

/**
 * Replaces the children of `parent`, skipping any that is false, null or undefined.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function setChildren(parent, ...children) {
  parent.replaceChildren();
  for (const child of children.flat()) {
    if (typeof child === "string") appendText(parent, child);
    else if (child) parent.append(child);
  }
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function initializeElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") {
      element.addEventListener(name.replace(/^on/, ""), /** @type {EventListener} */ (value));
    } else if (value !== undefined && value !== false) {
      element.setAttribute(name, value === true ? "" : escapeInvisible(String(value)));
    }
  }
  setChildren(element, ...children);
  return element;
}

/**
 * Creates an HTML element, hyperscript style. A function in `attributes`, such as `onclick`, becomes an event listener.
 * @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[T]}
 */
export function h(tag, attributes = {}, ...children) {
  return initializeElement(document.createElement(tag), attributes, children);
}

/**
 * Creates an SVG element, with the same conventions as `h`.
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function createSvgElement(tag, attributes, ...children) {
  return initializeElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Splits `text` into children whose line breaks are not escaped, for an element that preserves white space.
 * @param {string} text
 */
export const preserveLineBreaks = (text) =>
  text.split(/\r?\n/).flatMap((line, index) => (index === 0 ? [line] : [new Text("\n"), line]));
