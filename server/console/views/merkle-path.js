// An inclusion proof as an SVG diagram: the root at the top, the leaf at the bottom, and each sibling left or right.

/** @import { Proof, Sibling } from "../proof.js" */

import { createSvgElement } from "../dom.js";
import { abbreviateHash, formatCount, formatNumber } from "../format.js";

const DIAGRAM_WIDTH = 360;
const ROW_HEIGHT = 52;
const BOX_WIDTH = 152;
const BOX_HEIGHT = 38;
const CENTER_X = DIAGRAM_WIDTH / 2;
const SIBLING_OFFSET_X = CENTER_X - BOX_WIDTH / 2 - 1;

/**
 * Returns the y coordinate of a row's center. Row 0 holds the root.
 * @param {number} rowIndex
 */
const getRowY = (rowIndex) => rowIndex * ROW_HEIGHT + BOX_HEIGHT / 2 + 1;

/** @type {(className: string, x: number, y: number, title: string, caption: string) => Element} */
const renderBox = (className, x, y, title, caption) =>
  createSvgElement(
    "g",
    { class: className, transform: `translate(${x} ${y})` },
    createSvgElement("rect", { x: -BOX_WIDTH / 2, y: -BOX_HEIGHT / 2, width: BOX_WIDTH, height: BOX_HEIGHT, rx: 7 }),
    createSvgElement("text", { y: -2 }, title),
    createSvgElement("text", { y: 12, class: "caption" }, caption),
  );

/** @type {(sibling: Sibling, depth: number, leafIndex: number) => Element[]} */
function renderSibling({ hash, start, end }, depth, leafIndex) {
  const x = start < leafIndex ? CENTER_X - SIBLING_OFFSET_X : CENTER_X + SIBLING_OFFSET_X;
  const y = getRowY(depth + 1);
  const parentY = getRowY(depth + 0.5);
  const edgePath = `M${CENTER_X} ${parentY}Q${CENTER_X} ${y} ${(x + CENTER_X * 3) / 4} ${y}`;
  const caption =
    end - start > 1 ? `${formatNumber(start)} to ${formatNumber(end - 1)}` : `entry ${formatNumber(start)}`;
  return [
    createSvgElement("path", { class: "branch", d: edgePath }),
    createSvgElement("circle", { cx: CENTER_X, cy: parentY, r: 4 }),
    renderBox("sibling", x, y, abbreviateHash(hash), caption),
  ];
}

/**
 * Renders the Merkle path of `proof`.
 * @param {Proof} proof
 */
export function renderMerklePath({ index, size, root, siblings }) {
  const rootY = getRowY(0);
  const leafY = getRowY(siblings.length + 1);
  const rootLabel = `root of ${formatCount(size, "entry", "entries")}`;
  const leafLabel = `entry ${formatNumber(index)}`;
  const description = `${formatCount(siblings.length, "hash", "hashes")} lead from ${leafLabel} to the ${rootLabel}`;
  return createSvgElement(
    "svg",
    { class: "merkle", role: "img", "aria-label": description, viewBox: `0 0 ${DIAGRAM_WIDTH} ${leafY + rootY}` },
    createSvgElement("path", { class: "trunk", d: `M${CENTER_X} ${rootY}V${leafY}` }),
    siblings.flatMap((sibling, depth) => renderSibling(sibling, depth, index)),
    renderBox("root", CENTER_X, rootY, abbreviateHash(root), rootLabel),
    renderBox("leaf", CENTER_X, leafY, leafLabel, "this receipt"),
  );
}
