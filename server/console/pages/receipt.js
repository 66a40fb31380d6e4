// The page of one receipt: its content, placements, related receipts, cases and proof.

/** @import { PageContext } from "../main.js" */
/** @import { Placement } from "../types.js" */

import * as api from "../api.js";
import { h } from "../dom.js";
import { downloadFile } from "../download.js";
import { abbreviateHash, abbreviateOrigin, formatNumber } from "../format.js";
import { parseProof } from "../proof.js";
import { buildCaseUrl, buildSearchUrl } from "../router.js";
import {
  renderBadge,
  renderCard,
  renderColumns,
  renderField,
  renderHeading,
  renderHint,
  renderInput,
  renderSelect,
  renderTable,
  renderTimestamp,
} from "../views/components.js";
import { renderReceiptContent } from "../views/content.js";
import { renderMerklePath } from "../views/merkle-path.js";
import { renderReceiptList, renderReceiptRow } from "../views/receipt-list.js";
import { renderAsync, renderForm, renderNotice } from "../views/states.js";

const MAX_RELATED_RECEIPTS = 10;

/** @param {Placement} placement */
const renderPlacementRow = ({ origin, branch, index, writer, time }) => [
  [
    h("code", { title: origin }, abbreviateOrigin(origin)),
    branch && renderBadge(`fork ${abbreviateHash(branch)}`, "bad"),
  ],
  formatNumber(index),
  writer,
  renderTimestamp(time),
];

/** @param {string} receiptId */
async function loadProofPanel(receiptId) {
  const { text, hasQuorum } = await api.getReceiptProof(receiptId);
  const proof = parseProof(text);
  const fileName = `${abbreviateHash(receiptId)}.tlog-proof`;
  const cosignerRows = proof.signatures.flatMap(({ name, keyId, time }) =>
    time === null ? [] : [h("li", {}, h("span", { title: `Key ${keyId}` }, name), renderTimestamp(time))],
  );
  const downloadProof = async () => {
    // The proof is fetched again, because it may have gained cosignatures since the page was rendered.
    const latestProof = await api.getReceiptProof(receiptId);
    downloadFile(fileName, latestProof.text);
    return !latestProof.hasQuorum && renderNotice("warn", "This proof lacks the quorum, so it will not verify.");
  };
  const quorumBadge = hasQuorum
    ? renderBadge("Cosigned by the quorum", "good")
    : renderBadge("Waiting for the quorum", "warn");
  const downloadButton = h("button", { id: "proof", class: "primary" }, "Download proof");
  const policyFlag = h("span", {}, "--policy trust.policy");
  const verifyCommand = h("code", { class: "command" }, `counterfoil verify ${fileName} `, policyFlag);
  return [
    renderForm({ class: "row spread" }, downloadProof, quorumBadge, downloadButton),
    renderHint("This is the replica's word. To check it offline:", verifyCommand),
    h("h3", {}, "Cosigners"),
    cosignerRows.length ? h("ul", { class: "cosigners" }, cosignerRows) : renderHint("No witness has cosigned it yet."),
    h("h3", {}, "Merkle path"),
    renderMerklePath(proof),
  ];
}

/** @type {(receiptId: string, signal: AbortSignal) => Promise<(HTMLElement | false)[]>} */
async function loadRelatedPanel(receiptId, signal) {
  const parameters = new URLSearchParams({ related: receiptId, limit: String(MAX_RELATED_RECEIPTS) });
  const { receipts, next: nextCursor } = await api.searchReceipts(parameters, signal);
  const rows = receipts.filter((receipt) => receipt.id !== receiptId).map((receipt) => renderReceiptRow(receipt));
  if (!rows.length) return [renderHint("No receipt here cites this one in its refs, or is cited by it.")];
  const searchLink = h("a", { href: buildSearchUrl({ related: receiptId }) }, "All related receipts");
  return [renderReceiptList(rows), nextCursor !== null && searchLink];
}

/**
 * Loads the cases that link `receiptId`, and a form that links it to a new case or to one that is not closed.
 * @param {string} receiptId
 */
async function loadCasesPanel(receiptId) {
  const cases = await api.listCases();
  const linkedCases = cases.filter((auditCase) => auditCase.receipts.includes(receiptId));
  const selectableCases = cases.filter(
    (auditCase) => auditCase.status !== "closed" && !linkedCases.includes(auditCase),
  );
  const titleInput = renderInput({ id: "new-title", required: true });
  const titleField = renderField("Title", titleInput);
  const handleChange = () => {
    const isExistingCase = caseSelect.value !== "";
    titleField.hidden = isExistingCase;
    titleInput.disabled = isExistingCase;
  };
  /** @type {[value: string, label: string][]} */
  const options = selectableCases.map(({ id, title }) => [id, title]);
  const caseSelect = renderSelect({ id: "case", onchange: handleChange }, [["", "A new case"], ...options]);
  const handleSubmit = async () => {
    const link = [receiptId];
    const savedCase = caseSelect.value
      ? await api.editCase(caseSelect.value, { link })
      : await api.createCase({ title: titleInput.value.trim(), link });
    titleInput.value = "";
    const caseLink = h("a", { href: buildCaseUrl(savedCase.id) }, savedCase.title);
    return renderNotice("good", h("span", {}, "Added to ", caseLink));
  };
  const addButton = h("button", { id: "add" }, "Add");
  return [
    ...linkedCases.map(({ id, title }) => renderHint("Part of ", h("a", { href: buildCaseUrl(id) }, title))),
    renderForm({ class: "row fields" }, handleSubmit, renderField("Add to", caseSelect), titleField, addButton),
  ];
}

/** @type {(receiptId: string, signal: AbortSignal) => Promise<HTMLElement>} */
async function loadReceiptDetails(receiptId, signal) {
  const { receipt, placements } = await api.getReceipt(receiptId);
  const contentTitle = placements[0].kind === "decision" ? "Decision" : "Content";
  const placementTable = renderTable(["Feed", "Index", "Writer", "Logged (UTC)"], placements.map(renderPlacementRow));
  const relatedPanel = renderAsync(() => loadRelatedPanel(receiptId, signal));
  const casesPanel = renderAsync(() => loadCasesPanel(receiptId));
  const proofPanel = renderAsync(() => loadProofPanel(receiptId));
  return renderColumns(
    [
      renderCard(contentTitle, renderReceiptContent(receipt), renderHint("Select a value to search for it.")),
      renderCard("Placements", placementTable),
      renderCard("Related receipts", relatedPanel),
      renderCard("Cases", casesPanel),
    ],
    renderCard("Proof", proofPanel),
  );
}

/**
 * Renders the page of the receipt `id`.
 * @param {PageContext} context
 */
export const renderReceiptPage = ({ id, signal }) => [
  renderHeading("Receipt", h("code", { class: "hint" }, id)),
  renderAsync(() => loadReceiptDetails(id, signal)),
];
