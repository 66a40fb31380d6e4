// Components for the loading, empty, error and success states of asynchronous content and forms.

/** @import { Attributes, Child } from "../dom.js" */
/** @import { Severity } from "../types.js" */

import { h, setChildren } from "../dom.js";
import { formatError } from "../format.js";

const POLL_INTERVAL_MILLISECONDS = 2000;

/**
 * Renders a message in an ARIA live region: an alert if `severity` is `bad`, and otherwise a status.
 * @type {(severity: Severity, ...content: Child[]) => HTMLElement}
 */
export const renderNotice = (severity, ...content) =>
  h("div", { class: `notice ${severity}`, role: severity === "bad" ? "alert" : "status" }, ...content);

/**
 * Renders the placeholder for a list or page that has no content.
 * @type {(title: string, ...description: Child[]) => HTMLElement}
 */
export const renderEmptyState = (title, ...description) =>
  h("div", { class: "empty" }, h("strong", {}, title), h("p", {}, ...description));

/**
 * Renders a spinner, then replaces it with the result of `loadContent`, or with its error and a retry button.
 * @param {() => Promise<Child>} loadContent
 */
export function renderAsync(loadContent) {
  const container = h("div", { class: "stack", tabindex: -1 });
  const updateContent = async () => {
    container.setAttribute("aria-busy", "true");
    setChildren(container, h("p", { class: "loading", role: "status" }, "Loading…"));
    try {
      setChildren(container, await loadContent());
    } catch (error) {
      const retryButton = h("button", { onclick: handleRetry }, "Try again");
      setChildren(container, renderNotice("bad", h("span", {}, formatError(error)), retryButton));
    }
    container.removeAttribute("aria-busy");
  };
  const handleRetry = () => {
    container.focus();
    updateContent();
  };
  updateContent();
  return container;
}

/**
 * Polls `fetchData` until `signal` aborts, and calls `renderData` whenever the JSON form of its result changes.
 * @template T
 * @param {() => Promise<T>} fetchData
 * @param {(data: T) => Child} renderData
 * @param {AbortSignal} signal
 */
export function renderPolled(fetchData, renderData, signal) {
  const container = h("div", { class: "stack", "aria-busy": "true" }, h("p", { class: "loading" }, "Loading…"));
  /** @type {string | undefined} */
  let renderedJson;
  const updateContent = async () => {
    try {
      const data = await fetchData();
      const json = JSON.stringify(data);
      if (json !== renderedJson) {
        renderedJson = json;
        setChildren(container, renderData(data));
      }
    } catch (error) {
      renderedJson = undefined;
      setChildren(container, renderNotice("bad", formatError(error)));
    }
    container.removeAttribute("aria-busy");
    setTimeout(() => {
      if (!signal.aborted) updateContent();
    }, POLL_INTERVAL_MILLISECONDS);
  };
  updateContent();
  return container;
}

/**
 * Renders a form that displays the result or error of `handleSubmit`, and ignores submissions while that is pending.
 * @param {Attributes} attributes
 * @param {(buttonValue: string) => Promise<Child | void>} handleSubmit Receives the value of the submitting button.
 * @param {Child[]} content
 */
export function renderForm(attributes, handleSubmit, ...content) {
  const resultContainer = h("div", { class: "outcome" });
  /** @param {SubmitEvent} event */
  const onsubmit = async (event) => {
    event.preventDefault();
    // The buttons stay enabled while the form is busy, because a disabled button loses keyboard focus.
    if (form.hasAttribute("aria-busy")) return;
    form.setAttribute("aria-busy", "true");
    setChildren(resultContainer);
    try {
      const result = await handleSubmit(event.submitter?.getAttribute("value") ?? "");
      setChildren(resultContainer, result ?? null);
    } catch (error) {
      setChildren(resultContainer, renderNotice("bad", formatError(error)));
    }
    form.removeAttribute("aria-busy");
  };
  const form = h("form", { ...attributes, onsubmit }, ...content, resultContainer);
  return form;
}
