// The page header: the logo, the navigation links and the sign-out button.

import { h } from "../dom.js";
import { signOut } from "../session.js";

const SECTION_LABELS = {
  search: "Search",
  cases: "Cases",
  approvals: "Approvals",
  shards: "Shards",
  cluster: "Cluster",
};

/** Renders the product's icon and name. */
export const renderLogo = () =>
  h("span", { class: "brand" }, h("img", { src: "console/icon.svg", alt: "", width: 26, height: 26 }), "Counterfoil");

/**
 * Renders the page header, with the link to `currentSection` marked as current.
 * @param {string} currentSection
 */
export function renderHeader(currentSection) {
  const links = Object.entries(SECTION_LABELS).map(([section, label]) =>
    h("a", { href: `#/${section}`, "aria-current": section === currentSection && "page" }, label),
  );
  const navigation = h("nav", { "aria-label": "Sections" }, links);
  const signOutButton = h("button", { id: "sign-out", class: "quiet", onclick: () => signOut() }, "Sign out");
  return h("header", { class: "masthead" }, h("div", {}, renderLogo(), navigation, signOutButton));
}
