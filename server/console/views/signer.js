// The state of a shard's signer: its held requests, purposes and requesters.

/** @import { PendingRequest, Severity, Signer } from "../types.js" */

import { h } from "../dom.js";
import { abbreviateHash, formatCount, formatNumber } from "../format.js";
import { renderBadge, renderCard, renderHint, renderTable, renderTimestamp } from "./components.js";

/**
 * Badge severities for purpose modes and requester states.
 * @type {Record<string, Severity>}
 */
const STATE_SEVERITIES = {
  armed: "good",
  active: "good",
  shadow: "warn",
  probation: "warn",
  killed: "bad",
  suspended: "bad",
};

/** @param {Signer["purposes"][number]} purpose */
const renderPurposeRow = ({ name, kind, mode, alarm }) => [
  name,
  kind ?? "dropped",
  [
    renderBadge(mode, STATE_SEVERITIES[mode]),
    alarm && renderBadge(`sign-extends-only refused ${abbreviateHash(alarm)}`, "bad"),
  ],
];

/** @param {Signer["requesters"][number]} requester */
const renderRequesterRow = ({ name, state, locked_until: lockedUntil }) => [
  name,
  renderBadge(state, STATE_SEVERITIES[state]),
  lockedUntil ? renderTimestamp(lockedUntil) : "no",
];

/** @param {PendingRequest} heldRequest */
const renderHeldRequestRow = ({ id, requester, purpose, received, request }) => [
  h("code", {}, id),
  requester,
  purpose,
  request?.destination ?? "none",
  renderTimestamp(received),
];

/** @param {Record<string, number>} countsByName */
function formatCounters(countsByName) {
  const counters = Object.entries(countsByName).map(([name, count]) => `${formatNumber(count)} ${name}`);
  return counters.join(", ") || "none";
}

/** @type {(pendingRequests: PendingRequest[], shardName: string) => HTMLElement} */
function renderHeldRequestsCard(pendingRequests, shardName) {
  const rows = pendingRequests.filter(({ state }) => state === "held").map(renderHeldRequestRow);
  if (!rows.length) return renderCard("Held requests", renderHint("Nothing is held."));
  const releaseCommand = h("code", {}, `counterfoil signer release ID --shard ${shardName}`);
  return renderCard(
    "Held requests",
    renderTable(["Request", "Requester", "Purpose", "Destination", "Received (UTC)"], rows),
    renderHint("An owner lets one go on with ", releaseCommand, "."),
  );
}

/**
 * Renders the held requests, purposes and requesters of `signer`, one card each.
 * @param {Signer} signer
 * @param {string} shardName
 */
export function renderSignerCards({ purposes, requesters, open, live, ended, throttled }, shardName) {
  const requesterRows = requesters.map(renderRequesterRow);
  return [
    renderHeldRequestsCard(open, shardName),
    renderCard(
      "Purposes",
      renderTable(["Purpose", "Kind", "Mode"], purposes.map(renderPurposeRow)),
      renderHint(`${formatCount(live, "capability", "capabilities")} not yet expired.`),
      renderHint(`Since this minter began, ended: ${formatCounters(ended)}. Throttled: ${formatCounters(throttled)}.`),
    ),
    renderCard("Requesters", renderTable(["Requester", "State", "Locked out until (UTC)"], requesterRows)),
  ];
}
