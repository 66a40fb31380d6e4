// Parses a .tlog-proof for display. It verifies nothing: that takes `counterfoil verify` and a pinned policy.

import { encodeHex } from "./format.js";

/**
 * One hash of a Merkle path: the root of the entries from `start` (inclusive) to `end` (exclusive).
 * @typedef {{ hash: string, start: number, end: number }} Sibling
 */

/** @typedef {ReturnType<typeof parseProof>} Proof */

const KEY_ID_BYTES = 4;
/** A cosignature is a key id, an 8-byte Unix time and a 64-byte Ed25519 signature. A log signature has no time. */
const COSIGNATURE_BYTES = KEY_ID_BYTES + 8 + 64;

/** @param {string} base64 */
const decodeBase64 = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));

/**
 * Returns the entry range of each sibling subtree on the path from the root to `leafIndex`, as RFC 6962 splits a tree.
 * @param {number} leafIndex
 * @param {number} treeSize
 */
function computeSiblingRanges(leafIndex, treeSize) {
  const ranges = [];
  let start = 0;
  let end = treeSize;
  while (end - start > 1) {
    let leftSize = 1;
    while (leftSize * 2 < end - start) leftSize *= 2;
    const splitIndex = start + leftSize;
    if (leafIndex < splitIndex) {
      ranges.push({ start: splitIndex, end });
      end = splitIndex;
    } else {
      ranges.push({ start, end: splitIndex });
      start = splitIndex;
    }
  }
  return ranges;
}

/**
 * Parses a signature line of a signed note. `time` is in milliseconds, or null unless `line` is a cosignature.
 * @param {string} line
 */
function parseSignature(line) {
  const [, name, encodedSignature] = line.split(" ");
  const bytes = decodeBase64(encodedSignature);
  const isCosignature = bytes.length === COSIGNATURE_BYTES;
  const time = isCosignature ? Number(new DataView(bytes.buffer).getBigUint64(KEY_ID_BYTES)) * 1000 : null;
  return { name, keyId: encodeHex(bytes.subarray(0, KEY_ID_BYTES)), time };
}

/**
 * Parses the text of a .tlog-proof into its checkpoint, Merkle path and signatures.
 * @param {string} text
 */
export function parseProof(text) {
  const [headerLines, checkpointLines, signatureLines] = text.split("\n\n").map((part) => part.trimEnd().split("\n"));
  const [indexLine, ...hashLines] = headerLines.slice(headerLines.findIndex((line) => line.startsWith("index ")));
  const [origin, sizeLine, rootLine] = checkpointLines;
  const index = Number(indexLine.slice("index ".length));
  const size = Number(sizeLine);
  const hashesFromRoot = hashLines.toReversed().map((line) => encodeHex(decodeBase64(line)));
  return {
    origin,
    index,
    size,
    root: encodeHex(decodeBase64(rootLine)),
    /** @type {Sibling[]} Ordered from the root to the leaf. */
    siblings: computeSiblingRanges(index, size).map((range, depth) => ({ ...range, hash: hashesFromRoot[depth] })),
    signatures: signatureLines.map(parseSignature),
  };
}

/**
 * Returns the id of a feed in the API's paths: the SHA-256 of `origin`, in hex.
 * @param {string} origin
 */
export async function computeFeedId(origin) {
  if (!isSecureContext) throw new Error("Browsers can hash a feed's name only over HTTPS or on localhost.");
  const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(origin));
  return encodeHex(new Uint8Array(digest));
}
