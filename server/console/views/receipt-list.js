// A list of receipts, with a preview of the first fields of each.

/** @import { Child } from "../dom.js" */
/** @import { Receipt } from "../types.js" */

import { h } from "../dom.js";
import { abbreviateHash, truncateText } from "../format.js";
import { decodeDssePayload, iterateScalars } from "../json.js";
import { buildReceiptUrl } from "../router.js";
import { renderBadge, renderTimestamp } from "./components.js";

const MAX_PREVIEW_FIELDS = 6;
const MAX_PATH_LENGTH = 40;
const MAX_VALUE_LENGTH = 48;
const MAX_HASH_LENGTH = 12;

/** @param {Receipt} receipt */
function renderPreview({ receipt }) {
  const fields = [];
  for (const [path, value] of iterateScalars(decodeDssePayload(receipt) ?? receipt)) {
    if (fields.length === MAX_PREVIEW_FIELDS) return [...fields, h("span", { class: "path" }, "…")];
    const isHash = /^[0-9a-f]{64}$/.test(value);
    const pathElement = h("bdi", { class: "path" }, truncateText(path, MAX_PATH_LENGTH));
    const valueElement = h("bdi", {}, truncateText(value, isHash ? MAX_HASH_LENGTH : MAX_VALUE_LENGTH));
    fields.push(h("span", {}, pathElement, " ", valueElement));
  }
  return fields;
}

/**
 * Returns the earliest placement of `receipt` that matches `query`, or its first placement if none does.
 * @param {Receipt} receipt
 * @param {[string, string][]} query Normalized by the replica, so its times and the placements' compare as strings.
 */
function findMatchingPlacement({ placements }, query) {
  // "~" sorts after every timestamp.
  const { writer, kind, from = "", to = "~" } = Object.fromEntries(query);
  const match = placements.find((placement) => {
    const matchesWriter = writer === undefined || placement.writer === writer;
    const matchesKind = kind === undefined || placement.kind === kind;
    return matchesWriter && matchesKind && from <= placement.time && placement.time < to;
  });
  return match ?? placements[0];
}

/**
 * Renders `receipt` as a list item, with the time, writer and kind of its placement that matches `query`.
 * @param {Receipt} receipt
 * @param {Child} [actions] Controls to display at the end of the row.
 * @param {[string, string][]} [query]
 */
export function renderReceiptRow(receipt, actions, query = []) {
  const { time, writer, kind } = findMatchingPlacement(receipt, query);
  const link = h("a", { href: buildReceiptUrl(receipt.id) }, abbreviateHash(receipt.id));
  return h(
    "li",
    {},
    h("div", { class: "when" }, link, renderTimestamp(time)),
    h("div", { class: "preview" }, renderPreview(receipt)),
    h("div", { class: "who" }, kind !== "receipt" && renderBadge(kind, "info"), h("span", {}, writer), actions),
  );
}

/**
 * Renders the list element around `rows`.
 * @param {HTMLElement[]} rows
 */
export const renderReceiptList = (rows) => h("ol", { class: "receipts" }, rows);
