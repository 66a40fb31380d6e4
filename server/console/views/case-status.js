// The labels and badges of case statuses.

/** @import { Case } from "../types.js" */

import { renderBadge } from "./components.js";

export const CASE_STATUS_LABELS = { open: "Open", investigating: "Investigating", closed: "Closed" };

const CASE_STATUS_SEVERITIES = /** @type {const} */ ({ open: "info", investigating: "warn", closed: undefined });

/**
 * Renders a case's `status` as a badge.
 * @param {Case["status"]} status
 */
export const renderCaseStatus = (status) => renderBadge(CASE_STATUS_LABELS[status], CASE_STATUS_SEVERITIES[status]);
