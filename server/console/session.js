// The session's API token. It is stored in the tab's sessionStorage, and is sent only in the Authorization header.

const TOKEN_STORAGE_KEY = "counterfoil.token";

/** Dispatches `change` after each sign-in and sign-out. */
export const events = new EventTarget();

/** The reason for the last sign-out. It is empty if the user signed out. */
export let signOutReason = "";

/** Returns the session's token, or null when signed out. */
export const getToken = () => sessionStorage.getItem(TOKEN_STORAGE_KEY);

/**
 * Starts a session with `token`.
 * @param {string} token
 */
export function signIn(token) {
  sessionStorage.setItem(TOKEN_STORAGE_KEY, token);
  events.dispatchEvent(new Event("change"));
}

/** Ends the session. The sign-in page displays `reason` unless it is empty. */
export function signOut(reason = "") {
  sessionStorage.removeItem(TOKEN_STORAGE_KEY);
  signOutReason = reason;
  events.dispatchEvent(new Event("change"));
}
