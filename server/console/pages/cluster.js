// The cluster page: this replica's alarms, feeds and peers, and the current policy.

/** @import { PageContext } from "../main.js" */
/** @import { Feed, Peer, Status } from "../types.js" */

import * as api from "../api.js";
import { h, setChildren } from "../dom.js";
import { downloadFile } from "../download.js";
import { abbreviateHash, abbreviateOrigin, formatAge, formatCount, formatError, formatNumber } from "../format.js";
import {
  renderBadge,
  renderCard,
  renderHeading,
  renderHint,
  renderStatistics,
  renderTable,
} from "../views/components.js";
import { renderAsync, renderForm, renderNotice } from "../views/states.js";

const POLL_INTERVAL_MILLISECONDS = 3000;

/** @param {Feed} feed */
function renderFeedState({ branch, cosignable, size, cosigned_size: cosignedSize }) {
  if (branch) return renderBadge("Forked", "bad");
  if (!cosignable) return renderBadge("Closed");
  if (cosignedSize < size) return renderBadge(`${formatNumber(size - cosignedSize)} not cosigned`, "warn");
  return renderBadge("Cosigned", "good");
}

/** @param {Feed} feed */
const renderFeedRow = (feed) => [
  h("code", { title: feed.origin }, abbreviateOrigin(feed.origin)),
  renderFeedState(feed),
  formatNumber(feed.size),
  formatAge(feed.cosignature_age_seconds),
  h("code", { title: feed.root }, abbreviateHash(feed.root)),
];

/** @param {Peer} peer */
const renderPeerRow = (peer) => [
  peer.name,
  [
    peer.connected ? renderBadge("Connected", "good") : renderBadge("Not connected", "bad"),
    peer.faults > 0 && renderBadge(formatCount(peer.faults, "fault"), "bad"),
  ],
  peer.role,
  peer.lag === null ? "unknown" : formatCount(peer.lag, "entry", "entries"),
  formatAge(peer.last_heard_seconds),
  h("code", {}, peer.url ?? "none"),
];

/** @param {Status} status */
function renderOverview({ replica, feeds, peers, quorum, superroot }) {
  const statistics = {
    "This replica": replica.name,
    Entries: formatNumber(feeds.reduce((sum, feed) => sum + feed.size, 0)),
    "Peers connected": `${peers.filter((peer) => peer.connected).length} of ${peers.length}`,
    Superroot: abbreviateHash(superroot),
  };
  const feedTable = renderTable(["Feed", "State", "Entries", "Last cosigned", "Root"], feeds.map(renderFeedRow));
  const peerContent = peers.length
    ? renderTable(["Replica", "State", "Role", "Lag", "Last heard", "Address"], peers.map(renderPeerRow))
    : renderHint("None yet. Add one with ", h("code", {}, "counterfoil invite"), ".");
  return [
    renderStatistics(statistics),
    renderCard("Feeds", feedTable, renderHint(`A proof needs ${quorum}.`)),
    renderCard("Peers", peerContent),
  ];
}

/** @param {Status} status */
const renderAlarms = ({ alarms, notes }) => [
  ...(alarms.length ? alarms.map((alarm) => renderNotice("bad", alarm)) : [renderNotice("good", "No alarms")]),
  ...notes.map((note) => renderNotice("info", `Note: ${note}.`)),
];

/**
 * Loads the alarms and the overview, then polls until `signal` aborts. A failed poll keeps the last overview.
 * @param {AbortSignal} signal
 */
async function loadStatusSections(signal) {
  const noticesContainer = h("div", { class: "stack", id: "alarms" });
  const overviewContainer = h("div", { class: "stack" });
  /** @param {HTMLElement[]} notices */
  const updateNotices = (notices) => {
    // Replacing unchanged notices would make a screen reader announce them again.
    const text = notices.map((notice) => notice.textContent).join("");
    if (text !== noticesContainer.textContent) setChildren(noticesContainer, notices);
  };
  const refreshStatus = async () => {
    const status = await api.getStatus(signal);
    updateNotices(renderAlarms(status));
    // Replacing the overview would clear the user's text selection.
    const hasSelection = Boolean(getSelection()?.toString());
    if (!hasSelection || !overviewContainer.hasChildNodes()) setChildren(overviewContainer, renderOverview(status));
  };
  const pollStatus = async () => {
    if (signal.aborted) return;
    try {
      await refreshStatus();
    } catch (error) {
      updateNotices([renderNotice("bad", `These figures are out of date. ${formatError(error)}`)]);
    }
    setTimeout(pollStatus, POLL_INTERVAL_MILLISECONDS);
  };
  await refreshStatus();
  setTimeout(pollStatus, POLL_INTERVAL_MILLISECONDS);
  return [noticesContainer, overviewContainer];
}

async function loadPolicyPanel() {
  const { policy, fingerprint } = await api.getPolicy();
  const hint = renderHint("Compare this fingerprint out of band before pinning it: ", h("code", {}, fingerprint));
  const downloadPolicy = async () => downloadFile("trust.policy", policy);
  return renderForm({ class: "row spread" }, downloadPolicy, hint, h("button", {}, "Download policy"));
}

/**
 * Renders the cluster page, and refreshes its status until `signal` aborts.
 * @param {PageContext} context
 */
export function renderClusterPage({ signal }) {
  const loadContent = async () => {
    const statusSections = await loadStatusSections(signal);
    return [...statusSections, renderCard("Policy", renderAsync(loadPolicyPanel))];
  };
  return [renderHeading("Cluster", renderHint("As this replica sees it, kept up to date.")), renderAsync(loadContent)];
}
