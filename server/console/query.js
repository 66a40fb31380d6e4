// Converts between the search box's syntax and the API's query parameters.

const TERM_PATTERN = /(?:"(?:[^"\\]|\\.)*"|\S)+/g;
const QUOTED_PATTERN = /"((?:[^"\\]|\\.)*)"/g;
const CONDITION_PATTERN = /^([^=<>]+?(?:\^=|[<>]=?|=))(.*)$/s;
const NAMED_FILTER_PATTERN = /^(id|refs|refs_of|related):(.*)$/s;

/** The query parameters that the search box represents. The form has a control for each of the others. */
const SEARCH_BOX_PARAMETERS = ["where", "text", "id", "refs", "refs_of", "related"];

/** @param {string} term */
const unquoteTerm = (term) => term.replace(QUOTED_PATTERN, (_, content) => content.replace(/\\(["\\])/g, "$1"));

/** @param {string} text */
const quoteText = (text) => `"${text.replace(/["\\]/g, "\\$&")}"`;

/** @param {string} text */
const quoteIfNeeded = (text) => (/[\s"]/.test(text) ? quoteText(text) : text);

/**
 * Parses the search box's text into query parameters.
 * @param {string} queryText
 */
export function parseQuery(queryText) {
  const filters = new URLSearchParams();
  for (const term of queryText.match(TERM_PATTERN) ?? []) {
    const [, filterName, filterValue] = NAMED_FILTER_PATTERN.exec(term) ?? [];
    if (filterName) {
      filters.append(filterName, unquoteTerm(filterValue));
    } else {
      const hasOperator = /[=<>]/.test(term.replace(QUOTED_PATTERN, ""));
      filters.append(hasOperator ? "where" : "text", unquoteTerm(term));
    }
  }
  return filters;
}

/** @param {[name: string, value: string]} parameter */
function formatTerm([name, value]) {
  if (name === "text") return /[=<>:]/.test(value) ? quoteText(value) : quoteIfNeeded(value);
  if (name !== "where") return `${name}:${quoteIfNeeded(value)}`;
  const [, pathAndOperator = "", operand = value] = CONDITION_PATTERN.exec(value) ?? [];
  const path = pathAndOperator.replace(/[\^<>=]+$/, "");
  const operator = pathAndOperator.slice(path.length);
  const quotedPath = NAMED_FILTER_PATTERN.test(path) ? quoteText(path) : quoteIfNeeded(path);
  return quotedPath + operator + quoteIfNeeded(operand);
}

/**
 * Formats `parameters` as the search box's text. This is the inverse of `parseQuery`.
 * @param {URLSearchParams} parameters
 */
export function formatQuery(parameters) {
  const terms = [...parameters].filter(([name]) => SEARCH_BOX_PARAMETERS.includes(name));
  return terms.map(formatTerm).join(" ");
}

/**
 * Returns a copy of `parameters` with each of `overrides` set, or removed if its value is null.
 * @param {URLSearchParams} parameters
 * @param {Record<string, string | null>} overrides
 */
export function mergeParameters(parameters, overrides) {
  const merged = new URLSearchParams(parameters);
  for (const [name, value] of Object.entries(overrides)) {
    if (value === null) merged.delete(name);
    else merged.set(name, value);
  }
  return merged;
}
