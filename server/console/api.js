// The HTTP API client. Paths are relative, so the console also works under a reverse proxy's path prefix.

/** @import { Case, CaseEdit, Counts, Policy, Receipt, SearchResult, Shard, Signer, Status } from "./types.js" */
/** @import { JsonNode } from "./json.js" */

import { findMember, parseJson } from "./json.js";
import * as session from "./session.js";

/**
 * Sends a POST if `body` is given, and otherwise a GET. Throws the problem document's `detail` on an error status.
 * A 401 for the session's token also ends the session.
 * @param {string} path
 * @param {{ body?: unknown, signal?: AbortSignal, token?: string }} options
 */
async function sendRequest(path, { body, signal, token = session.getToken() ?? "" } = {}) {
  const headers = new Headers({ authorization: `Bearer ${token}` });
  if (body) headers.set("content-type", "application/json");
  // A browser may resend a POST whose connection drops. The key stops that from duplicating a case or a note.
  if (body) headers.set("idempotency-key", crypto.getRandomValues(new Uint32Array(4)).join("-"));
  const request = { method: body ? "POST" : "GET", body: body ? JSON.stringify(body) : null, headers, signal };
  const response = await fetch(path, { ...request, cache: "no-store" }).catch(() => {
    throw new Error("The replica cannot be reached. Check that it is running, then try again.");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  const detail = problem.detail ?? `the replica answered ${response.status} ${response.statusText}`;
  if (response.status === 401 && token === session.getToken()) session.signOut(`You were signed out: ${detail}`);
  throw new Error(detail);
}

/** @type {(...request: Parameters<typeof sendRequest>) => Promise<any>} */
async function requestJson(path, options) {
  const response = await sendRequest(path, options);
  return response.json();
}

/**
 * Converts a receipt response. Its `receipt` member stays a JsonNode, which preserves numbers and key order.
 * @param {JsonNode} node
 * @returns {Receipt}
 */
const decodeReceipt = (node) => ({ ...JSON.parse(node.raw), receipt: findMember(node, "receipt") });

/**
 * Throws unless the replica accepts `token` for reads.
 * @param {string} token
 */
export const checkToken = (token) => sendRequest("v1/policy", { token });

/**
 * Fetches the replica's status.
 * @type {(signal?: AbortSignal) => Promise<Status>}
 */
export const getStatus = (signal) => requestJson("v1/status", { signal });

/**
 * Fetches a shard's state, epoch records and quarantined batches.
 * @type {(shardName: string, signal: AbortSignal) => Promise<Shard>}
 */
export const getShard = (shardName, signal) => requestJson(`v1/shards/${shardName}`, { signal });

/**
 * Fetches the state of a shard's signer.
 * @type {(shardName: string, signal: AbortSignal) => Promise<Signer>}
 */
export const getSigner = (shardName, signal) => requestJson(`v1/shards/${shardName}/signer`, { signal });

/**
 * Fetches the cluster's current policy and its fingerprint.
 * @type {() => Promise<Policy>}
 */
export const getPolicy = () => requestJson("v1/policy");

/**
 * Fetches one page of the receipts that match `parameters`.
 * @type {(parameters: URLSearchParams, signal?: AbortSignal) => Promise<SearchResult>}
 */
export async function searchReceipts(parameters, signal) {
  const response = await sendRequest(`v1/receipts?${parameters}`, { signal });
  const text = await response.text();
  return { ...JSON.parse(text), receipts: findMember(parseJson(text), "receipts")?.children.map(decodeReceipt) };
}

/**
 * Counts the receipts that match `parameters`.
 * @type {(parameters: URLSearchParams, signal: AbortSignal) => Promise<Counts>}
 */
export const countReceipts = (parameters, signal) => requestJson(`v1/counts?${parameters}`, { signal });

/**
 * Fetches every receipt that matches `parameters` as one Blob, in the format that `parameters` names.
 * @param {URLSearchParams} parameters
 */
export async function exportReceipts(parameters) {
  const response = await sendRequest(`v1/export?${parameters}`);
  return response.blob();
}

/**
 * Fetches a receipt and its placements.
 * @param {string} receiptId
 */
export async function getReceipt(receiptId) {
  const response = await sendRequest(`v1/receipts/${receiptId}`);
  return decodeReceipt(parseJson(await response.text()));
}

/**
 * Appends `decision` to the log, with the kind `decision`.
 * @param {object} decision
 */
export const appendDecision = (decision) => sendRequest("v1/receipts?kind=decision", { body: decision });

/**
 * Fetches the proof at `path`. The replica responds with 202 while the proof lacks the quorum.
 * @param {string} path
 */
async function fetchProof(path) {
  const response = await sendRequest(path);
  return { text: await response.text(), hasQuorum: response.status === 200 };
}

/**
 * Fetches a receipt's proof.
 * @param {string} receiptId
 */
export const getReceiptProof = (receiptId) => fetchProof(`v1/receipts/${receiptId}/proof`);

/**
 * Fetches the proof of the entry at `index` in a feed.
 * @type {(feedId: string, index: number) => ReturnType<typeof fetchProof>}
 */
export const getEntryProof = (feedId, index) => fetchProof(`v1/feeds/${feedId}/entries/${index}/proof`);

/**
 * Fetches every case.
 * @type {() => Promise<Case[]>}
 */
export const listCases = async () => (await requestJson("v1/cases")).cases;

/**
 * Fetches a case and its history.
 * @type {(caseId: string) => Promise<Case>}
 */
export const getCase = (caseId) => requestJson(`v1/cases/${caseId}`);

/**
 * Creates a case from `edit`, which must have a title.
 * @type {(edit: CaseEdit) => Promise<Case>}
 */
export const createCase = (edit) => requestJson("v1/cases", { body: edit });

/**
 * Applies `edit` to a case, and returns the updated case.
 * @type {(caseId: string, edit: CaseEdit) => Promise<Case>}
 */
export const editCase = (caseId, edit) => requestJson(`v1/cases/${caseId}`, { body: edit });
