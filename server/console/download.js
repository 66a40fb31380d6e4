// File downloads, through object URLs: a link to the API could not send the Authorization header.

import { h } from "./dom.js";

/** Some browsers read an object URL only after the user has chosen a destination directory. */
const OBJECT_URL_TTL_MILLISECONDS = 60_000;

/**
 * Makes the browser save `content` under `fileName`.
 * @param {string} fileName
 * @param {BlobPart} content
 */
export function downloadFile(fileName, content) {
  const objectUrl = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href: objectUrl, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(objectUrl), OBJECT_URL_TTL_MILLISECONDS);
}
