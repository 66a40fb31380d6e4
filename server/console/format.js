// Display formats for numbers, times, hashes and errors. Times are in UTC, as in the log.

/** @type {[seconds: number, name: string][]} */
const DURATION_UNITS = [
  [86400, "day"],
  [3600, "hour"],
  [60, "minute"],
];

/**
 * Formats `value` with thousands separators.
 * @param {number | bigint} value
 */
export const formatNumber = (value) => value.toLocaleString("en-US");

/**
 * Formats `count` followed by the singular or plural noun.
 * @param {number} count
 * @param {string} singular
 */
export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${formatNumber(count)} ${count === 1 ? singular : plural}`;

/**
 * Formats `seconds` in the largest unit that fits, rounded down.
 * @param {number} seconds
 */
export function formatDuration(seconds) {
  const [unitSeconds, unitName] = DURATION_UNITS.find(([unitSeconds]) => seconds >= unitSeconds) ?? [1, "second"];
  return formatCount(Math.floor(seconds / unitSeconds), unitName);
}

/**
 * Formats the time elapsed since an event.
 * @param {number | null} seconds Null if the event has not occurred.
 */
export function formatAge(seconds) {
  if (seconds === null) return "never";
  return seconds ? `${formatDuration(seconds)} ago` : "just now";
}

/**
 * Formats `timestamp` as `YYYY-MM-DD HH:MM:SS`.
 * @param {string | number} timestamp RFC 3339, or milliseconds since the Unix epoch.
 */
export const formatTimestamp = (timestamp) => new Date(timestamp).toISOString().slice(0, 19).replace("T", " ");

/**
 * Returns the first 12 hex digits of `hash`.
 * @param {string} hash
 */
export const abbreviateHash = (hash) => hash.slice(0, 12);

/**
 * Truncates the random suffix of a feed's `origin` to 8 hex digits.
 * @param {string} origin
 */
export const abbreviateOrigin = (origin) => origin.replace(/([0-9a-f]{8})[0-9a-f]{24}$/, "$1…");

/**
 * Truncates `text` to `maxLength` UTF-16 code units and an ellipsis, without splitting a surrogate pair.
 * @param {string} text
 * @param {number} maxLength
 */
export function truncateText(text, maxLength) {
  if (text.length <= maxLength) return text;
  return `${text.slice(0, maxLength).replace(/\p{Cs}$/u, "")}…`;
}

/**
 * Encodes `bytes` as lower-case hex.
 * @param {Uint8Array} bytes
 */
export const encodeHex = (bytes) => Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");

/**
 * Returns the message of a thrown value.
 * @param {unknown} error
 */
export const formatError = (error) => (error instanceof Error ? error.message : String(error));
