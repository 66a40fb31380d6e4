// The entry point. Renders the page for the current route whenever the route or the session changes.

import { escapeInvisible, h, setChildren } from "./dom.js";
import { renderApprovalPage } from "./pages/approval.js";
import { renderApprovalsPage } from "./pages/approvals.js";
import { renderCasePage } from "./pages/case.js";
import { renderCasesPage } from "./pages/cases.js";
import { renderClusterPage } from "./pages/cluster.js";
import { renderReceiptPage } from "./pages/receipt.js";
import { renderSearchPage } from "./pages/search.js";
import { renderShardsPage } from "./pages/shards.js";
import { renderSignInPage } from "./pages/sign-in.js";
import { getCurrentRoute } from "./router.js";
import * as session from "./session.js";
import { renderHeading } from "./views/components.js";
import { renderHeader } from "./views/header.js";
import { renderEmptyState } from "./views/states.js";

/**
 * @typedef {object} PageContext
 * @property {string} id The path's last segment on a receipt, case or approval page, and otherwise empty.
 * @property {URLSearchParams} parameters The route's query parameters.
 * @property {AbortSignal} signal Aborts when the page is replaced.
 */

/** @typedef {[pathPattern: RegExp, section: string, renderPage: (context: PageContext) => Node[]]} Route */

/** @type {Route[]} */
const ROUTES = [
  [/^\/(?:search)?$/, "search", renderSearchPage],
  [/^\/receipts\/(\w+)$/, "search", renderReceiptPage],
  [/^\/cases$/, "cases", renderCasesPage],
  [/^\/cases\/([\w-]+)$/, "cases", renderCasePage],
  [/^\/approvals$/, "approvals", renderApprovalsPage],
  [/^\/approvals\/([0-9a-f]{64})$/, "approvals", renderApprovalPage],
  [/^\/shards$/, "shards", renderShardsPage],
  [/^\/cluster$/, "cluster", renderClusterPage],
];

/** @type {Route} */
const FALLBACK_ROUTE = [/^/, "", renderNotFoundPage];

let pageController = new AbortController();

function renderNotFoundPage() {
  return [
    renderHeading("Not found"),
    renderEmptyState("There is no such page", "Check the address, or start a search."),
  ];
}

function renderCurrentPage() {
  pageController.abort();
  pageController = new AbortController();
  const focusedId = document.activeElement?.id;
  const main = h("main");
  if (session.getToken()) {
    const { path, parameters } = getCurrentRoute();
    const [pattern, section, renderPage] = ROUTES.find(([pattern]) => pattern.test(path)) ?? FALLBACK_ROUTE;
    const id = pattern.exec(path)?.[1] ?? "";
    setChildren(main, renderPage({ id, parameters, signal: pageController.signal }));
    setChildren(document.body, renderHeader(section), main);
  } else {
    setChildren(main, renderSignInPage());
    setChildren(document.body, main);
  }
  const heading = main.querySelector("h1");
  document.title = escapeInvisible(`${heading?.textContent} · Counterfoil`);
  scrollTo(0, 0);
  // Focus returns to the element with the same id, as when a search is refined. Otherwise it skips the navigation.
  const previouslyFocused = focusedId ? document.getElementById(focusedId) : null;
  const focusTarget = previouslyFocused ?? document.getElementById("token") ?? heading;
  focusTarget?.focus();
}

addEventListener("hashchange", renderCurrentPage);
session.events.addEventListener("change", renderCurrentPage);
renderCurrentPage();
