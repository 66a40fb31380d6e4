// The shards page: each shard's minter, epochs, quarantined batches and signer.

/** @import { PageContext } from "../main.js" */
/** @import { Epoch, QuarantinedBatch, Shard, Signer } from "../types.js" */

import * as api from "../api.js";
import { h } from "../dom.js";
import { abbreviateHash, formatError, formatNumber } from "../format.js";
import { buildReceiptUrl } from "../router.js";
import {
  renderBadge,
  renderCard,
  renderHeading,
  renderHint,
  renderStatistics,
  renderTable,
  renderTimestamp,
} from "../views/components.js";
import { renderSignerCards } from "../views/signer.js";
import { renderEmptyState, renderNotice, renderPolled } from "../views/states.js";

/**
 * @typedef {object} ShardDetails
 * @property {Shard} shard
 * @property {Signer} [signer] Absent if the shard is not active, or if the request for it failed.
 * @property {string} [signerError] The message of that failure.
 */

/** The cause and remedy for each state in which a shard does not mint. */
const INACTIVE_STATE_MESSAGES = {
  no_majority: "No minter with a majority of the group can be reached from here. It refuses until one can.",
  frozen: "A ceremony has frozen it. Finish the ceremony, or run it again.",
  contested: "Two ceremonies tie. Hold one that names both.",
  stopped: "Its feed has forked or breaks the rules. Hold a ceremony.",
};

/** @param {string} record An epoch record: a signed note whose second line is a JSON statement. */
function renderEpochRow(record) {
  const { time, change } = JSON.parse(record.split("\n")[1]);
  /** @type {Epoch} */
  const { epoch, token, forced, reason, group } = change.order.order.epoch;
  const epochCell = [`${epoch} `, forced && renderBadge("Forced", "warn")];
  const memberNames = group.map((member) => member.name).join(", ");
  return [epochCell, String(token), renderTimestamp(time), reason, memberNames];
}

/** @param {QuarantinedBatch} quarantinedBatch */
const renderQuarantineRow = ({ batch, epoch, entries, was_final: wasFinal, verdict }) => [
  [h("code", { title: batch }, abbreviateHash(batch)), wasFinal && renderBadge("Was final", "bad")],
  String(epoch),
  formatNumber(entries),
  verdict ? h("a", { href: buildReceiptUrl(verdict) }, h("code", {}, abbreviateHash(verdict))) : "not logged yet",
];

/** @param {Shard} shard */
function renderEpochsCard({ records, thresholds }) {
  const { m_code: batchThreshold, n_code: memberCount, m_pol: ownerThreshold, n_pol: ownerCount } = thresholds;
  const batchQuorum = `${batchThreshold} of ${memberCount}`;
  const ownerQuorum = `${ownerThreshold} of ${ownerCount}`;
  const rows = records.map(renderEpochRow).reverse();
  return renderCard(
    "Epochs",
    renderTable(["Epoch", "First token", "Drawn up (UTC)", "Reason", "Group"], rows),
    renderHint(`${batchQuorum} machines sign a batch, and ${ownerQuorum} owners a change.`),
  );
}

/** @param {Shard} shard */
function renderQuarantineCard({ shard: shardName, quarantine }) {
  if (!quarantine.length) return renderCard("Quarantine", renderHint("No batch has been superseded."));
  return renderCard(
    "Quarantine",
    renderTable(["Batch", "Epoch", "Entries", "Verdict"], quarantine.map(renderQuarantineRow)),
    renderHint("Review them with ", h("code", {}, `counterfoil shard quarantine ${shardName}`), "."),
  );
}

/** @param {ShardDetails} details */
function renderShardSection({ shard, signer, signerError }) {
  const { shard: shardName, state, epoch, token, minter, fence } = shard;
  return h(
    "div",
    { class: "stack", "data-shard": shardName },
    state === "active"
      ? renderNotice("good", `${shardName} is minting`)
      : renderNotice("bad", `${shardName}: ${INACTIVE_STATE_MESSAGES[state]}`),
    renderStatistics({ Epoch: String(epoch), Token: String(token), Minter: minter ?? "none", Fence: fence }),
    renderEpochsCard(shard),
    renderQuarantineCard(shard),
    signer && renderSignerCards(signer, shardName),
    signerError !== undefined && renderNotice("bad", signerError),
  );
}

/** @param {ShardDetails[]} shards */
function renderShardSections(shards) {
  if (shards.length) return shards.map(renderShardSection);
  return renderEmptyState("There is no shard", "Make one with ", h("code", {}, "counterfoil signer setup"), ".");
}

/** @type {(shardName: string, signal: AbortSignal) => Promise<ShardDetails>} */
async function fetchShardDetails(shardName, signal) {
  const shard = await api.getShard(shardName, signal);
  // The signer's state is served by the minter, which an inactive shard lacks.
  if (shard.state !== "active") return { shard };
  try {
    return { shard, signer: await api.getSigner(shardName, signal) };
  } catch (error) {
    return { shard, signerError: formatError(error) };
  }
}

/** @param {AbortSignal} signal */
async function fetchAllShards(signal) {
  const { shards } = await api.getStatus(signal);
  return Promise.all(shards.map(({ shard: shardName }) => fetchShardDetails(shardName, signal)));
}

/**
 * Renders a section for each shard, and refreshes them until `signal` aborts.
 * @param {PageContext} context
 */
export const renderShardsPage = ({ signal }) => [
  renderHeading("Shards", renderHint("Minters and their signers, kept up to date.")),
  renderPolled(() => fetchAllShards(signal), renderShardSections, signal),
];
