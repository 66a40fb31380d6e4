// The console's routes. A route is stored in the URL fragment, so search terms never appear in proxy logs.

/**
 * Returns the URL of the search page with the given query parameters.
 * @param {URLSearchParams | Record<string, string>} parameters
 */
export const buildSearchUrl = (parameters) => `#/search?${new URLSearchParams(parameters)}`.replace(/\?$/, "");

/**
 * Returns the URL of a receipt's page.
 * @param {string} receiptId
 */
export const buildReceiptUrl = (receiptId) => `#/receipts/${encodeURIComponent(receiptId)}`;

/**
 * Returns the URL of a case's page.
 * @param {string} caseId
 */
export const buildCaseUrl = (caseId) => `#/cases/${encodeURIComponent(caseId)}`;

/**
 * Returns the URL of the approval page for a brokered request.
 * @param {string} requestDigest
 */
export const buildApprovalUrl = (requestDigest) => `#/approvals/${encodeURIComponent(requestDigest)}`;

/** Parses the current URL fragment into a path and query parameters. An empty path selects the search page. */
export function getCurrentRoute() {
  const [path, ...queryParts] = location.hash.slice(1).split("?");
  return { path: path || "/search", parameters: new URLSearchParams(queryParts.join("?")) };
}

/**
 * Navigates to `url`, or renders the page again if `url` is the current one.
 * @param {string} url A fragment, starting with `#`.
 */
export function navigateTo(url) {
  if (url === location.hash) dispatchEvent(new HashChangeEvent("hashchange"));
  else location.hash = url;
}
