// The page of one brokered request: its approval prompt, the form that signs a response, and its history.

/** @import { RequestStatus } from "../broker.js" */
/** @import { PageContext } from "../main.js" */
/** @import { BrokerEntry } from "../types.js" */

import { getKeyLabel, loadKey } from "../approver.js";
import { getRequestHistory, getRequestStatus, submitApprovalResponse } from "../broker.js";
import { h, preserveLineBreaks } from "../dom.js";
import { buildReceiptUrl } from "../router.js";
import {
  renderBadge,
  renderCard,
  renderField,
  renderHeading,
  renderHint,
  renderTable,
  renderTimestamp,
} from "../views/components.js";
import { renderAsync, renderForm, renderNotice, renderPolled } from "../views/states.js";

/** A broker's prompt has only printable ASCII and newlines, so a record with any other character is forged. */
const VALID_PROMPT_PATTERN = /^[\n -~]+$/;

/** @param {BrokerEntry} entry */
function renderStepRow({ id, writer, time, record }) {
  const { outcome, why: reason, sink, row_count: rowCount, sqlstate } = record;
  const details = [
    outcome,
    reason,
    sink,
    rowCount !== undefined && `rows: ${rowCount}`,
    sqlstate && `SQLSTATE ${sqlstate}`,
  ];
  const link = h("a", { href: buildReceiptUrl(id) }, String(record.step));
  return [link, details.filter(Boolean).join(", "), writer, renderTimestamp(time)];
}

/** @type {(approvalRequest: BrokerEntry, promptElement: HTMLElement) => HTMLElement} */
function renderResponseForm(approvalRequest, promptElement) {
  const keyInput = h("input", { id: "key", type: "file" });
  /** @param {string} outcome */
  const handleSubmit = async (outcome) => {
    if (keyInput.files?.[0]) await loadKey(keyInput.files[0]);
    await submitApprovalResponse(approvalRequest, outcome, promptElement.textContent ?? "");
    return renderNotice("info", `Signed: ${outcome}. The broker has yet to check it.`);
  };
  const keyLabel = getKeyLabel();
  return renderForm(
    { class: "stack" },
    handleSubmit,
    renderField(keyLabel ? `Another key than ${keyLabel} (optional)` : "Your private key", keyInput),
    renderHint("The key stays in this tab. Your signature covers the digest and every character above."),
    // The Enter key activates a form's first button, so that button is Reject.
    h(
      "div",
      { class: "row" },
      h("button", { id: "reject", value: "reject" }, "Reject"),
      h("button", { id: "approve", value: "approve", class: "primary" }, "Approve"),
    ),
  );
}

/** @type {(requestDigest: string, signal: AbortSignal) => Promise<HTMLElement[]>} */
async function loadRequestDetails(requestDigest, signal) {
  const initialHistory = await getRequestHistory(requestDigest, signal);
  const approvalRequest = initialHistory.find(
    ({ record }) => record.step === "judged" && record.request === requestDigest,
  );
  const promptText = approvalRequest?.record.shown;
  if (!approvalRequest || typeof promptText !== "string" || !VALID_PROMPT_PATTERN.test(promptText)) {
    throw new Error("No broker has put a request with this digest to a person.");
  }
  // The prompt is rendered once, outside the polled section, so it cannot change between being read and being signed.
  const promptElement = h("pre", { id: "shown", class: "shown", tabindex: 0 }, preserveLineBreaks(promptText));
  const responseCard = renderCard("Your answer", renderResponseForm(approvalRequest, promptElement));
  responseCard.hidden = true;

  const fetchProgress = async () => {
    const history = await getRequestHistory(requestDigest, signal);
    return { history, status: getRequestStatus(history) };
  };
  /** @param {{ history: BrokerEntry[], status: RequestStatus }} progress */
  const renderProgress = ({ history, status }) => {
    responseCard.hidden = !status.isWaiting;
    const statusLine = h("p", { id: "stands" }, renderBadge(status.label, status.severity));
    const stepTable = renderTable(["Step", "Says", "Writer", "Logged (UTC)"], history.map(renderStepRow));
    return renderCard("What came of it", statusLine, stepTable);
  };
  return [
    renderCard("What is asked", promptElement),
    responseCard,
    renderPolled(fetchProgress, renderProgress, signal),
  ];
}

/**
 * Renders the page of the brokered request whose digest is `id`.
 * @param {PageContext} context
 */
export const renderApprovalPage = ({ id, signal }) => [
  renderHeading("Request", h("code", { class: "hint" }, id)),
  renderAsync(() => loadRequestDetails(id, signal)),
];
