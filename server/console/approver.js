// The approver's private key: a non-extractable CryptoKey, kept in memory until the page reloads or the session ends.

import * as session from "./session.js";

/** The DER bytes that precede an Ed25519 seed in PKCS #8. */
const PKCS8_PREFIX = [0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20];
/** Captures a key file's label (`NAME+KEY_ID`) and its base64 data: an algorithm byte, then the seed. */
const PRIVATE_KEY_PATTERN = /^PRIVATE\+KEY\+([^+\s]+\+[0-9a-f]{8})\+([A-Za-z0-9+/]{44})$/;
const MAX_KEY_FILE_BYTES = 4096;

/** @type {{ label: string, key: CryptoKey } | undefined} */
let loadedKey;
session.events.addEventListener("change", () => {
  loadedKey = undefined;
});

/** Returns the loaded key's name and id, or undefined if no key is loaded. */
export const getKeyLabel = () => loadedKey?.label;

/**
 * Imports the private key in `file`, replacing the loaded key.
 * @param {File} file
 */
export async function loadKey(file) {
  if (!crypto.subtle) throw new Error("Browsers sign only over HTTPS or on localhost. Use counterfoil approvals.");
  // FileReader detects the encoding from a byte order mark; File.text() always decodes UTF-8.
  const reader = new FileReader();
  reader.readAsText(file.slice(0, MAX_KEY_FILE_BYTES));
  await new Promise((resolve) => reader.addEventListener("loadend", resolve));
  const [, label, encodedKey] = PRIVATE_KEY_PATTERN.exec(String(reader.result).trim()) ?? [];
  if (!encodedKey) throw new Error("That is not a private key. Choose the file that counterfoil keygen wrote.");
  const seed = Array.from(atob(encodedKey).slice(1), (byte) => byte.charCodeAt(0));
  const pkcs8 = Uint8Array.from([...PKCS8_PREFIX, ...seed]);
  const key = await crypto.subtle.importKey("pkcs8", pkcs8, "Ed25519", false, ["sign"]);
  loadedKey = { label, key };
}

/**
 * Signs `message` with the loaded key, and returns the base64 signature with that key's entry in `approvers`.
 * @param {string[]} approvers The verifier keys that may approve the request.
 * @param {string} message
 */
export async function signMessage(approvers, message) {
  if (!loadedKey) throw new Error("Choose your key file first.");
  const { label, key } = loadedKey;
  const approver = approvers.find((verifierKey) => verifierKey.startsWith(`${label}+`));
  if (!approver) throw new Error(`${label} is not an approver of this request.`);
  const signature = await crypto.subtle.sign("Ed25519", key, new TextEncoder().encode(message));
  return { approver, signature: btoa(String.fromCharCode(...new Uint8Array(signature))) };
}
