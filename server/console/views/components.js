// Stateless components that several pages use.

/** @import { Attributes, Child } from "../dom.js" */
/** @import { Severity } from "../types.js" */

import { h } from "../dom.js";
import { formatTimestamp } from "../format.js";

/**
 * Renders a page's focusable `h1`, followed by `siblings`.
 * @type {(title: string, ...siblings: Child[]) => HTMLElement}
 */
export const renderHeading = (title, ...siblings) =>
  h("div", { class: "heading" }, h("h1", { tabindex: -1 }, title), ...siblings);

/**
 * Renders a section whose heading and accessible name are `title`.
 * @type {(title: string, ...content: Child[]) => HTMLElement}
 */
export const renderCard = (title, ...content) =>
  h("section", { class: "card", "aria-label": title }, h("h2", {}, title), ...content);

/**
 * Renders `mainContent` beside a narrower `sidebar`.
 * @type {(mainContent: Child, sidebar: Child) => HTMLElement}
 */
export const renderColumns = (mainContent, sidebar) =>
  h("div", { class: "columns" }, h("div", { class: "stack" }, mainContent), h("div", { class: "stack" }, sidebar));

/**
 * Renders `text` as a badge, colored by `severity` if that is given.
 * @type {(text: string, severity?: Severity) => HTMLElement}
 */
export const renderBadge = (text, severity) => h("span", { class: `badge ${severity ?? ""}` }, text);

/**
 * Renders a paragraph of secondary text.
 * @type {(...content: Child[]) => HTMLElement}
 */
export const renderHint = (...content) => h("p", { class: "hint" }, ...content);

/**
 * Renders one tile for each label and value.
 * @param {Record<string, string>} valuesByLabel
 */
export function renderStatistics(valuesByLabel) {
  const tiles = Object.entries(valuesByLabel).map(([label, value]) =>
    h("div", { class: "card" }, h("dt", {}, label), h("dd", {}, value)),
  );
  return h("dl", { class: "figures" }, tiles);
}

/**
 * Renders `timestamp` in UTC, as a `time` element.
 * @param {string | number} timestamp RFC 3339, or milliseconds since the Unix epoch.
 */
export const renderTimestamp = (timestamp) =>
  h("time", { datetime: new Date(timestamp).toISOString() }, formatTimestamp(timestamp));

/**
 * Renders a form `control` with its `label`.
 * @type {(label: string, control: HTMLElement) => HTMLElement}
 */
export const renderField = (label, control) => h("label", { class: "field" }, h("span", {}, label), control);

/**
 * Renders an `input` with autocomplete off, containing `initialValue`.
 * @type {(attributes: Attributes, initialValue?: string | null) => HTMLInputElement}
 */
export function renderInput(attributes, initialValue) {
  const input = h("input", { autocomplete: "off", ...attributes });
  input.value = initialValue ?? "";
  return input;
}

/**
 * Renders a `select` of `options`, with `selectedValue` selected.
 * @param {Attributes} attributes
 * @param {[value: string, label: string][]} options
 * @param {string | null} [selectedValue]
 */
export function renderSelect(attributes, options, selectedValue) {
  const optionElements = options.map(([value, label]) =>
    h("option", { value, selected: value === selectedValue }, label),
  );
  return h("select", attributes, optionElements);
}

/**
 * Renders a table. Each cell has its column name in `data-name`, which a narrow viewport displays as its label.
 * @param {string[]} columnNames
 * @param {Child[][]} rows
 */
export function renderTable(columnNames, rows) {
  /** @type {(content: Child, columnIndex: number) => HTMLElement} */
  const renderCell = (content, columnIndex) =>
    h("td", { "data-name": columnNames[columnIndex] }, h("div", {}, content));
  const headerCells = columnNames.map((name) => h("th", { scope: "col" }, name));
  const bodyRows = rows.map((row) => h("tr", {}, row.map(renderCell)));
  return h("table", {}, h("thead", {}, h("tr", {}, headerCells)), h("tbody", {}, bodyRows));
}
