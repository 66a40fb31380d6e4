// Broker records: queries for them, the status of a brokered request, and the signed response to an approval request.

/** @import { BrokerEntry, BrokerRecord, Severity } from "./types.js" */

import * as api from "./api.js";
import { signMessage } from "./approver.js";

const RECORD_TYPE = "counterfoil.broker/v1";
const MAX_RECORDS_PER_REQUEST = 200;

/** The steps that determine a request's status, from the last in its lifecycle to the first. */
const STEPS_BY_PRECEDENCE = ["outcome", "dispatched", "stopped", "approval", "judged"];

/** @type {Record<string, [label: string, severity?: Severity]>} */
const STATUS_BADGES = {
  waiting: ["Waiting for a person", "warn"],
  allowed: ["Allowed, not run", "info"],
  approved: ["Approved, not run", "info"],
  dispatched: ["Dispatched, outcome not known", "warn"],
  unknown: ["Dispatched, outcome not known", "warn"],
  committed: ["Committed", "good"],
  read: ["Read", "good"],
  returned: ["Tool returned", "good"],
  ended: ["Lease ended", "good"],
  failed: ["Failed", "bad"],
  refused: ["Refused", "bad"],
  rejected: ["Rejected", "bad"],
  denied: ["Denied", "bad"],
  rolled_back: ["Rolled back", "bad"],
  not_run: ["Not run", "bad"],
  expired: ["Expired"],
  withdrawn: ["Withdrawn"],
};

/** @typedef {ReturnType<typeof getRequestStatus>} RequestStatus */

/**
 * Fetches up to `limit` broker records that match every one of `conditions`, newest first.
 * @param {string[]} conditions Values of the API's `where` parameter.
 * @param {number} limit
 * @param {AbortSignal} signal
 * @returns {Promise<BrokerEntry[]>}
 */
export async function findBrokerEntries(conditions, limit, signal) {
  const parameters = new URLSearchParams({ order: "newest", limit: String(limit), where: `type=${RECORD_TYPE}` });
  for (const condition of conditions) parameters.append("where", condition);
  const { receipts } = await api.searchReceipts(parameters, signal);
  return receipts.map(({ id, receipt, placements }) => {
    const { writer, time } = placements[0];
    return { id, writer, time, record: JSON.parse(receipt.raw) };
  });
}

/**
 * Fetches the broker records of one request, oldest first.
 * @type {(requestDigest: string, signal: AbortSignal) => Promise<BrokerEntry[]>}
 */
export async function getRequestHistory(requestDigest, signal) {
  const entries = await findBrokerEntries([`request=${requestDigest}`], MAX_RECORDS_PER_REQUEST, signal);
  return entries.reverse();
}

/**
 * Derives a request's status from the record of the furthest step in `history`.
 * @param {BrokerEntry[]} history
 */
export function getRequestStatus(history) {
  const [furthest] = STEPS_BY_PRECEDENCE.flatMap((step) => history.filter(({ record }) => record.step === step));
  const { outcome = "dispatched", expires = "" } = furthest?.record ?? {};
  const status = outcome === "waiting" && Date.parse(expires) <= Date.now() ? "expired" : outcome;
  const [label, severity] = Object.hasOwn(STATUS_BADGES, status) ? STATUS_BADGES[status] : STATUS_BADGES.unknown;
  return { isWaiting: status === "waiting", label, severity };
}

/**
 * Signs `outcome`, the request's digest and `promptText` with the approver's key, and logs them as a decision.
 * @param {BrokerEntry} approvalRequest
 * @param {string} outcome `approve` or `reject`.
 * @param {string} promptText The text that the page displays to the approver.
 */
export async function submitApprovalResponse({ id, record }, outcome, promptText) {
  const { broker, agent, target, request, approvers = [] } = record;
  const signatureFields = await signMessage(
    approvers,
    `counterfoil approval v1\n${outcome}\n${request}\n${promptText}`,
  );
  /** @type {BrokerRecord} */
  const response = { step: "answer", outcome, broker, agent, target, request, refs: [id], shown: promptText };
  await api.appendDecision({ type: RECORD_TYPE, time: new Date().toISOString(), ...response, ...signatureFields });
}
