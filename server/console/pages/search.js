// The search page. Its URL holds the API's own query parameters, so a search can be shared or pasted into a script.

/** @import { PageContext } from "../main.js" */
/** @import { SearchResult } from "../types.js" */

import * as api from "../api.js";
import { h } from "../dom.js";
import { downloadFile } from "../download.js";
import { formatCount } from "../format.js";
import { formatQuery, mergeParameters, parseQuery } from "../query.js";
import { buildReceiptUrl, buildSearchUrl, navigateTo } from "../router.js";
import { renderField, renderHeading, renderHint, renderInput, renderSelect } from "../views/components.js";
import { renderCoverage } from "../views/coverage.js";
import { renderReceiptList, renderReceiptRow } from "../views/receipt-list.js";
import { renderAsync, renderEmptyState, renderForm, renderNotice } from "../views/states.js";
import { renderTimeline } from "../views/timeline.js";

const PAGE_SIZE = "50";
const EXPORT_FORMAT_LABELS = { csv: "CSV", jsonl: "JSON Lines", bundle: "Bundle" };
const KIND_LABELS = { "": "Any", receipt: "Receipt", decision: "Decision" };
const ORDER_LABELS = { "": "Newest first", oldest: "Oldest first" };

/** @param {URLSearchParams} parameters */
function renderSearchForm(parameters) {
  const queryInput = renderInput(
    { id: "query", type: "search", "aria-label": "Search", autocapitalize: "off", spellcheck: "false" },
    formatQuery(parameters),
  );
  queryInput.placeholder = 'actor=agent-7  data.cents>=1000  subject^=db/  "free text"';
  // Each control's id is the name of its query parameter.
  const controlsByLabel = {
    From: renderInput({ id: "from", placeholder: "24h, or a date" }, parameters.get("from")),
    To: renderInput({ id: "to", placeholder: "Now" }, parameters.get("to")),
    Writer: renderInput({ id: "writer", placeholder: "Any", autocapitalize: "off" }, parameters.get("writer")),
    Kind: renderSelect({ id: "kind" }, Object.entries(KIND_LABELS), parameters.get("kind")),
    Order: renderSelect({ id: "order" }, Object.entries(ORDER_LABELS), parameters.get("order")),
  };
  const handleSubmit = async () => {
    const newParameters = parseQuery(queryInput.value);
    for (const control of Object.values(controlsByLabel)) {
      const value = control.value.trim();
      if (value) newParameters.set(control.id, value);
    }
    navigateTo(buildSearchUrl(newParameters));
  };
  const fields = Object.entries(controlsByLabel).map(([label, control]) => renderField(label, control));
  return renderForm(
    { class: "card stack", role: "search" },
    handleSubmit,
    h("div", { class: "search-box" }, queryInput, h("button", { id: "search", class: "primary" }, "Search")),
    h("div", { class: "filters" }, fields),
  );
}

/** @param {URLSearchParams} filters */
function renderExportForm(filters) {
  /** @param {string} format */
  const downloadExport = async (format) => {
    const isBundle = format === "bundle";
    // A bundle's proofs lead to the latest cosigned heads, so its request cannot have `as_of`.
    const exportParameters = mergeParameters(filters, isBundle ? { format, as_of: null } : { format });
    downloadFile(`receipts.${format}`, await api.exportReceipts(exportParameters));
    return (
      isBundle && renderNotice("info", "The bundle has every match so far. Check it offline with counterfoil verify.")
    );
  };
  const caption = h("span", { class: "hint" }, "Export");
  const buttons = Object.entries(EXPORT_FORMAT_LABELS).map(([value, label]) => h("button", { value }, label));
  return renderForm({ class: "row export", "aria-label": "Export" }, downloadExport, caption, buttons);
}

/** @type {(firstPage: SearchResult, pageParameters: URLSearchParams, signal: AbortSignal) => HTMLElement} */
function renderPaginatedList(firstPage, pageParameters, signal) {
  /** @param {SearchResult} page */
  const renderRows = (page) => page.receipts.map((receipt) => renderReceiptRow(receipt, null, firstPage.query));
  const list = renderReceiptList(renderRows(firstPage));
  let cursor = firstPage.next;
  const loadNextPage = async () => {
    const page = await api.searchReceipts(mergeParameters(pageParameters, { cursor, limit: PAGE_SIZE }), signal);
    const rows = renderRows(page);
    list.append(...rows);
    rows[0]?.querySelector("a")?.focus();
    cursor = page.next;
    if (!cursor) nextPageForm.remove();
  };
  const nextPageForm = renderForm({ class: "more" }, loadNextPage, h("button", { id: "more" }, "Show more"));
  return h("section", { class: "card flush", "aria-label": "Matches" }, list, cursor && nextPageForm);
}

/** @param {URLSearchParams} parameters */
function renderNoResults(parameters) {
  if (!parameters.size) {
    return renderEmptyState("No receipts yet", "Log one with ", h("code", {}, "counterfoil append FILE"), ".");
  }
  return renderEmptyState("No receipts match", "Remove a filter, or widen the time range. Values must match exactly.");
}

/** @type {(parameters: URLSearchParams, signal: AbortSignal) => Promise<HTMLElement[]>} */
async function loadResults(parameters, signal) {
  const order = parameters.get("order") ?? "newest";
  const firstPage = await api.searchReceipts(mergeParameters(parameters, { order, limit: PAGE_SIZE }), signal);
  if (!firstPage.receipts.length) {
    return [h("div", { class: "card stack" }, renderNoResults(parameters), renderCoverage(firstPage))];
  }
  // The count, later pages and exports reuse the heads and absolute times of `firstPage`, so all describe one snapshot.
  const snapshotFilters = mergeParameters(new URLSearchParams(firstPage.query), {
    as_of: firstPage.as_of,
    since: parameters.get("since"),
  });
  const overview = renderAsync(async () => {
    const counts = await api.countReceipts(mergeParameters(snapshotFilters, { bucket: "auto" }), signal);
    const total = h("h2", { id: "total", role: "status" }, formatCount(counts.count, "receipt"));
    const toolbar = h("div", { class: "row spread" }, total, renderExportForm(snapshotFilters));
    return [toolbar, counts.groups.length > 0 && renderTimeline(counts, parameters)];
  });
  return [
    h("div", { class: "card stack" }, overview, renderCoverage(firstPage)),
    renderPaginatedList(firstPage, mergeParameters(snapshotFilters, { order }), signal),
  ];
}

/** @param {URLSearchParams} parameters */
function renderSearchNotices(parameters) {
  const notices = [];
  const receiptId = parameters.getAll("text").find((text) => /^[0-9a-f]{64}$/.test(text));
  if (receiptId) {
    const receiptLink = h("a", { href: buildReceiptUrl(receiptId) }, "Open its receipt");
    notices.push(renderNotice("info", "That looks like an id.", receiptLink));
  }
  if (parameters.has("as_of")) {
    const latestLink = h(
      "a",
      { href: buildSearchUrl(mergeParameters(parameters, { as_of: null })) },
      "Search the latest",
    );
    notices.push(renderNotice("info", "This search is pinned to earlier heads.", latestLink));
  }
  return notices;
}

/**
 * Renders the search form and the results for `parameters`.
 * @param {PageContext} context
 */
export const renderSearchPage = ({ parameters, signal }) => [
  renderHeading("Search", renderHint("Every field of every receipt, on every replica's feed.")),
  renderSearchForm(parameters),
  ...renderSearchNotices(parameters),
  renderAsync(() => loadResults(parameters, signal)),
];
