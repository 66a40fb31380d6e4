// The list of brokered requests that require approval.

/** @import { RequestStatus } from "../broker.js" */
/** @import { PageContext } from "../main.js" */
/** @import { BrokerEntry } from "../types.js" */

import { findBrokerEntries, getRequestHistory, getRequestStatus } from "../broker.js";
import { h } from "../dom.js";
import { abbreviateHash } from "../format.js";
import { buildApprovalUrl } from "../router.js";
import {
  renderBadge,
  renderCard,
  renderHeading,
  renderHint,
  renderTable,
  renderTimestamp,
} from "../views/components.js";
import { renderEmptyState, renderPolled } from "../views/states.js";

/** @typedef {{ entry: BrokerEntry, digest: string, status: RequestStatus }} ApprovalRequest */

const APPROVAL_REQUEST_CONDITIONS = ["step=judged", "outcome=waiting"];
const MAX_UNEXPIRED_REQUESTS = 200;
const MAX_RECENT_REQUESTS = 20;
const COLUMN_NAMES = ["Request", "Agent", "For", "Asked (UTC)", "Stands"];

/**
 * Fetches the unexpired approval requests and the most recent ones, without duplicates, each with its status.
 * @param {AbortSignal} signal
 * @returns {Promise<ApprovalRequest[]>}
 */
async function fetchApprovalRequests(signal) {
  const unexpiredConditions = [...APPROVAL_REQUEST_CONDITIONS, `expires>${new Date().toISOString()}`];
  const [unexpiredEntries, recentEntries] = await Promise.all([
    findBrokerEntries(unexpiredConditions, MAX_UNEXPIRED_REQUESTS, signal),
    findBrokerEntries(APPROVAL_REQUEST_CONDITIONS, MAX_RECENT_REQUESTS, signal),
  ]);
  const entriesById = new Map([...unexpiredEntries, ...recentEntries].map((entry) => [entry.id, entry]));
  const requests = [];
  for (const entry of entriesById.values()) {
    const digest = String(entry.record.request);
    if (!/^[0-9a-f]{64}$/.test(digest)) continue;
    const history = await getRequestHistory(digest, signal);
    requests.push({ entry, digest, status: getRequestStatus(history) });
  }
  return requests;
}

/** @param {ApprovalRequest} request */
const renderRequestRow = ({ entry, digest, status }) => [
  h("a", { href: buildApprovalUrl(digest) }, h("code", {}, abbreviateHash(digest))),
  String(entry.record.agent),
  String(entry.record.target),
  renderTimestamp(entry.time),
  renderBadge(status.label, status.severity),
];

/** @param {ApprovalRequest[]} requests */
function renderRequestCards(requests) {
  const waitingRows = requests.filter(({ status }) => status.isWaiting).map(renderRequestRow);
  const resolvedRows = requests.filter(({ status }) => !status.isWaiting).map(renderRequestRow);
  const emptyState = renderEmptyState(
    "Nothing is waiting",
    "A request appears here when a broker's rules ask for a person.",
  );
  return [
    renderCard("Waiting", waitingRows.length ? renderTable(COLUMN_NAMES, waitingRows) : emptyState),
    resolvedRows.length > 0 && renderCard("Earlier", renderTable(COLUMN_NAMES, resolvedRows)),
  ];
}

/**
 * Renders the list of approval requests, and refreshes it until `signal` aborts.
 * @param {PageContext} context
 */
export const renderApprovalsPage = ({ signal }) => [
  renderHeading("Approvals", renderHint("Agents' requests that need a person.")),
  renderPolled(() => fetchApprovalRequests(signal), renderRequestCards, signal),
];
