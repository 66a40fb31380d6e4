// The list of cases, and the form that creates one.

/** @import { Case } from "../types.js" */

import * as api from "../api.js";
import { h } from "../dom.js";
import { formatNumber } from "../format.js";
import { buildCaseUrl, navigateTo } from "../router.js";
import { renderCaseStatus } from "../views/case-status.js";
import {
  renderCard,
  renderColumns,
  renderField,
  renderHeading,
  renderHint,
  renderInput,
  renderTable,
  renderTimestamp,
} from "../views/components.js";
import { renderAsync, renderEmptyState, renderForm } from "../views/states.js";

/** @param {Case} auditCase */
const getLastModifiedTime = ({ history }) =>
  history.reduce((latest, { time }) => Math.max(latest, Date.parse(time)), 0);

/** @param {Case} auditCase */
const renderCaseRow = (auditCase) => [
  h("a", { href: buildCaseUrl(auditCase.id) }, auditCase.title),
  renderCaseStatus(auditCase.status),
  auditCase.assignee || "Nobody",
  formatNumber(auditCase.receipts.length),
  renderTimestamp(getLastModifiedTime(auditCase)),
];

async function loadCaseTable() {
  const cases = await api.listCases();
  if (!cases.length) return renderEmptyState("No cases yet", "A case gathers receipts and notes about one question.");
  return renderTable(["Title", "Status", "Assignee", "Receipts", "Changed (UTC)"], cases.map(renderCaseRow));
}

function renderNewCaseForm() {
  const titleInput = renderInput({ id: "new-title", required: true });
  const assigneeInput = renderInput({ id: "new-assignee" });
  const handleSubmit = async () => {
    const title = titleInput.value.trim();
    const assignee = assigneeInput.value.trim() || undefined;
    const createdCase = await api.createCase({ title, assignee });
    navigateTo(buildCaseUrl(createdCase.id));
  };
  return renderForm(
    { class: "stack" },
    handleSubmit,
    renderField("Title", titleInput),
    renderField("Assignee (optional)", assigneeInput),
    h("button", { class: "primary" }, "Create case"),
  );
}

/** Renders the list of cases beside the form that creates one. */
export const renderCasesPage = () => [
  renderHeading("Cases", renderHint("Every change to a case is an entry in the log.")),
  renderColumns(renderCard("All cases", renderAsync(loadCaseTable)), renderCard("New case", renderNewCaseForm())),
];
