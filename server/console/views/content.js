// A receipt's content as indented JSON, with the source text of every key and value preserved.

/** @import { ChildItem } from "../dom.js" */
/** @import { JsonNode } from "../json.js" */

import { h, preserveLineBreaks } from "../dom.js";
import { decodeDssePayload, getChildPath, getNodeText, isScalar } from "../json.js";
import { buildSearchUrl } from "../router.js";

/** Longer JSON is rendered as plain text, because one element for each value would make the page slow. */
const MAX_INDENTED_LENGTH = 100_000;
/** A longer scalar gets no search link. */
const MAX_LINKED_LENGTH = 200;
/** Matches a path that is empty or needs escapes, which the search box's syntax cannot express. */
const UNSEARCHABLE_PATH_PATTERN = /[=<>^\\]|^$|[!~ ]$/;

/** @type {(node: JsonNode, path: string) => HTMLElement} */
function renderScalar(node, path) {
  const attributes = { class: node.raw[0] === '"' ? "string" : "literal" };
  if (node.raw.length > MAX_LINKED_LENGTH || UNSEARCHABLE_PATH_PATTERN.test(path))
    return h("span", attributes, node.raw);
  return h("a", { ...attributes, href: buildSearchUrl({ where: `${path}=${getNodeText(node)}` }) }, node.raw);
}

/** @type {(node: JsonNode, path: string, indent: string) => ChildItem[]} */
function renderIndented(node, path, indent) {
  if (isScalar(node)) return [renderScalar(node, path)];
  const childIndent = `${indent}  `;
  const content = node.children.flatMap((child, index) => [
    new Text(`${index === 0 ? "" : ","}\n${childIndent}`),
    ...(child.key ? [h("span", { class: "key" }, child.key.raw), ": "] : []),
    ...renderIndented(child, getChildPath(path, child), childIndent),
  ]);
  const openingBracket = node.raw[0];
  const closingBracket = node.raw.slice(-1);
  return [openingBracket, ...content, content.length > 0 && new Text(`\n${indent}`), closingBracket];
}

/** @param {JsonNode} node */
const renderSourceBlock = (node) => h("pre", { class: "json" }, preserveLineBreaks(node.raw));

/** @param {JsonNode} node */
function renderSearchableBlock(node) {
  if (node.raw.length > MAX_INDENTED_LENGTH) return renderSourceBlock(node);
  return h("pre", { class: "json" }, renderIndented(node, "", ""));
}

/**
 * Renders `receipt` with each scalar linked to a search. A DSSE envelope is collapsed beneath its payload.
 * @param {JsonNode} receipt
 */
export function renderReceiptContent(receipt) {
  const payload = decodeDssePayload(receipt);
  if (!payload) return renderSearchableBlock(receipt);
  const summary = h("summary", {}, "This is the payload of a signed envelope. Show the envelope as it was logged");
  return h("div", {}, renderSearchableBlock(payload), h("details", {}, summary, renderSourceBlock(receipt)));
}
