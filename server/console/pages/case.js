// The page of one case: its details, linked receipts, notes and history.

/** @import { PageContext } from "../main.js" */
/** @import { Case, CaseEdit } from "../types.js" */

import * as api from "../api.js";
import { h, preserveLineBreaks, setChildren } from "../dom.js";
import { downloadFile } from "../download.js";
import { abbreviateHash, formatError } from "../format.js";
import { computeFeedId } from "../proof.js";
import { CASE_STATUS_LABELS, renderCaseStatus } from "../views/case-status.js";
import {
  renderCard,
  renderColumns,
  renderField,
  renderHeading,
  renderHint,
  renderInput,
  renderSelect,
  renderTimestamp,
} from "../views/components.js";
import { renderReceiptList, renderReceiptRow } from "../views/receipt-list.js";
import { renderAsync, renderForm, renderNotice } from "../views/states.js";

/** @typedef {(edit: CaseEdit) => Promise<void>} SaveEdit */

/** @param {CaseEdit} edit */
function describeEdit({ title, status, assignee, note, link, unlink }) {
  const descriptions = [
    title && `set the title to “${title}”`,
    status && `marked it ${status}`,
    assignee && `assigned it to ${assignee}`,
    assignee === "" && "removed the assignee",
    note && "added a note",
    link?.length && `linked ${link.map(abbreviateHash).join(", ")}`,
    unlink?.length && `unlinked ${unlink.map(abbreviateHash).join(", ")}`,
  ];
  return descriptions.filter(Boolean).join(", ");
}

/** @param {Case["history"][number]} change */
function renderHistoryRow({ origin, index, writer, time, edit }) {
  const downloadProof = async () => {
    const feedId = await computeFeedId(origin);
    const { text, hasQuorum } = await api.getEntryProof(feedId, index);
    downloadFile(`${abbreviateHash(feedId)}-${index}.tlog-proof`, text);
    return !hasQuorum && renderNotice("warn", "This proof lacks the quorum, so it will not verify.");
  };
  const description = h("p", {}, h("strong", {}, writer), ` ${describeEdit(edit)}`);
  const proofButton = h("button", { class: "link" }, "Proof");
  return h("li", {}, description, renderForm({ class: "row" }, downloadProof, renderTimestamp(time), proofButton));
}

/** @param {Case["notes"][number]} note */
function renderNoteRow({ by: author, time, text }) {
  const noteHeader = h("div", { class: "row" }, h("strong", {}, author), renderTimestamp(time));
  return h("li", {}, noteHeader, h("p", {}, preserveLineBreaks(text)));
}

/** @type {(receiptId: string, saveEdit: SaveEdit) => Promise<HTMLElement>} */
async function loadLinkedReceiptRow(receiptId, saveEdit) {
  const button = h("button", { class: "link", "aria-label": `Unlink ${abbreviateHash(receiptId)}` }, "Unlink");
  const unlinkForm = renderForm({}, () => saveEdit({ unlink: [receiptId] }), button);
  // An erased receipt stays linked. Its error is displayed in its own row, so that the other rows still render.
  return api.getReceipt(receiptId).then(
    (receipt) => renderReceiptRow(receipt, unlinkForm),
    (error) => h("li", {}, h("code", {}, abbreviateHash(receiptId)), renderHint(formatError(error)), unlinkForm),
  );
}

/** @type {(receiptIds: string[], saveEdit: SaveEdit) => HTMLElement} */
function renderLinkedReceipts(receiptIds, saveEdit) {
  if (!receiptIds.length) return renderHint("None yet. Add one from its page, or by its id.");
  return renderAsync(async () => {
    const rows = await Promise.all(receiptIds.map((receiptId) => loadLinkedReceiptRow(receiptId, saveEdit)));
    return renderReceiptList(rows);
  });
}

/** @param {Case["notes"]} notes */
const renderNotes = (notes) =>
  notes.length ? h("ol", { class: "notes" }, notes.map(renderNoteRow)) : renderHint("No notes yet.");

/** @type {(initialCase: Case, saveEdit: SaveEdit) => HTMLElement} */
function renderDetailsForm(initialCase, saveEdit) {
  const controlsByLabel = {
    Title: renderInput({ id: "title", required: true }, initialCase.title),
    Status: renderSelect({ id: "status" }, Object.entries(CASE_STATUS_LABELS), initialCase.status),
    Assignee: renderInput({ id: "assignee", placeholder: "Nobody" }, initialCase.assignee),
  };
  const readValues = () => Object.values(controlsByLabel).map((control) => [control.id, control.value.trim()]);
  let savedValues = Object.fromEntries(readValues());
  const handleSubmit = async () => {
    const currentValues = readValues();
    // Only modified fields are sent: an unmodified one would overwrite a concurrent edit of that field.
    const modifiedValues = currentValues.filter(([name, value]) => value !== savedValues[name]);
    if (!modifiedValues.length) return renderNotice("info", "Nothing has changed.");
    await saveEdit(Object.fromEntries(modifiedValues));
    savedValues = Object.fromEntries(currentValues);
    return renderNotice("good", "Saved.");
  };
  const fields = Object.entries(controlsByLabel).map(([label, control]) => renderField(label, control));
  return renderForm({ class: "stack" }, handleSubmit, fields, h("button", { id: "save" }, "Save changes"));
}

/**
 * Renders a form that passes the value of `control` to `addValue`, and clears `control` if that succeeds.
 * @param {string} label
 * @param {HTMLInputElement | HTMLTextAreaElement} control
 * @param {string} buttonLabel
 * @param {(value: string) => Promise<void>} addValue
 */
function renderAddForm(label, control, buttonLabel, addValue) {
  const handleSubmit = async () => {
    await addValue(control.value.trim());
    control.value = "";
  };
  const button = h("button", { id: `add-${control.id}` }, buttonLabel);
  return renderForm({ class: "row fields" }, handleSubmit, renderField(label, control), button);
}

/** @type {(initialCase: Case, heading: HTMLElement) => HTMLElement} */
function renderCaseEditor(initialCase, heading) {
  const [titleElement, statusElement] = heading.children;
  const receiptsContainer = h("div");
  const notesContainer = h("div");
  const historyList = h("ol", { class: "history" });
  const linkInput = renderInput({ id: "link", required: true });
  const noteInput = h("textarea", { id: "note", rows: 3, required: true });

  /**
   * Renders `auditCase` into everything except the forms, which keep their unsaved input.
   * @param {Case} auditCase
   */
  const updateView = (auditCase) => {
    if (receiptsContainer.contains(document.activeElement)) linkInput.focus();
    setChildren(titleElement, auditCase.title);
    setChildren(statusElement, renderCaseStatus(auditCase.status));
    setChildren(receiptsContainer, renderLinkedReceipts(auditCase.receipts, saveEdit));
    setChildren(notesContainer, renderNotes(auditCase.notes));
    setChildren(historyList, auditCase.history.map(renderHistoryRow).reverse());
  };
  /** @type {SaveEdit} */
  const saveEdit = async (edit) => updateView(await api.editCase(initialCase.id, edit));

  const linkForm = renderAddForm("Receipt id", linkInput, "Link", (receiptId) => saveEdit({ link: [receiptId] }));
  const noteForm = renderAddForm("New note", noteInput, "Add note", (note) => saveEdit({ note }));
  updateView(initialCase);
  return renderColumns(
    [renderCard("Receipts", receiptsContainer, linkForm), renderCard("Notes", notesContainer, noteForm)],
    [renderCard("Details", renderDetailsForm(initialCase, saveEdit)), renderCard("History", historyList)],
  );
}

/**
 * Renders the page of the case `id`.
 * @param {PageContext} context
 */
export function renderCasePage({ id }) {
  const heading = renderHeading("Case", h("span", { id: "state" }));
  return [heading, renderAsync(async () => renderCaseEditor(await api.getCase(id), heading))];
}
