// The sign-in page. It does not change the URL, so a shared link opens after sign-in.

import { checkToken } from "../api.js";
import { h } from "../dom.js";
import * as session from "../session.js";
import { renderField, renderHeading, renderHint, renderInput } from "../views/components.js";
import { renderLogo } from "../views/header.js";
import { renderForm, renderNotice } from "../views/states.js";

/** Renders the form that checks a token against the replica and starts a session with it. */
export function renderSignInPage() {
  // The input has no `name` attribute, so a native form submission cannot put the token in a URL.
  const tokenInput = renderInput({ id: "token", type: "password", required: true });
  const handleSubmit = async () => {
    const token = tokenInput.value.trim();
    if (!/^[!-~]+$/.test(token)) throw new Error("That is not a token. Check that only the token was pasted.");
    await checkToken(token);
    session.signIn(token);
  };
  const submitButton = h("button", { class: "primary" }, "Sign in");
  return h(
    "div",
    { class: "sign-in card stack" },
    renderLogo(),
    renderHeading("Sign in"),
    session.signOutReason && renderNotice("warn", session.signOutReason),
    renderForm({ class: "stack" }, handleSubmit, renderField("Access token", tokenInput), submitButton),
    renderHint("An admin makes one with ", h("code", {}, "counterfoil token create NAME"), ". It stays in this tab."),
  );
}
