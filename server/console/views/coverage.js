// The feed heads that a query result covers, which distinguish an empty result from a lagging replica.

/** @import { Coverage } from "../types.js" */

import { h } from "../dom.js";
import { abbreviateOrigin, formatAge, formatCount, formatNumber } from "../format.js";
import { renderBadge, renderTable } from "./components.js";
import { renderNotice } from "./states.js";

/** A head is stale if its writer last confirmed it longer ago than this, or never. */
const STALE_THRESHOLD_SECONDS = 120;

/** @param {Coverage["heads"][number]} head */
const renderHeadRow = (head) => [
  h("code", { title: head.origin }, abbreviateOrigin(head.origin)),
  formatNumber(head.size),
  formatNumber(head.cosigned_size),
  formatAge(head.stale_seconds),
];

/**
 * Renders a query result's heads, with a warning for stale heads and for replicas whose feeds are missing.
 * @param {Coverage} coverage
 */
export function renderCoverage({ heads, missing_replicas: missingReplicas }) {
  const staleCount = heads.filter((head) => (head.stale_seconds ?? Infinity) > STALE_THRESHOLD_SECONDS).length;
  const entryCount = heads.reduce((sum, head) => sum + head.size, 0);
  const isCurrent = staleCount === 0 && missingReplicas.length === 0;
  const summary = h(
    "summary",
    {},
    h("span", {}, `Covers ${formatCount(entryCount, "entry", "entries")} in ${formatCount(heads.length, "feed")}`),
    staleCount > 0 && renderBadge(`${formatCount(staleCount, "feed")} stale`, "warn"),
    isCurrent && renderBadge("Current", "good"),
  );
  const headTable = renderTable(["Feed", "Entries", "Cosigned", "Known current"], heads.map(renderHeadRow));
  return h(
    "div",
    { class: "coverage stack" },
    missingReplicas.length > 0 &&
      renderNotice("warn", `This answer may be incomplete: no feed has come from ${missingReplicas.join(", ")}.`),
    h("details", { open: staleCount > 0 }, summary, headTable),
  );
}
