// Lays a tree out as boxes, and paints them.

import { labels } from "./data.js";
import { blankCanvas, themed } from "./dom.js";

/** @import { Tree, TreeNode } from "./tree.js" */
/** @typedef {{node: TreeNode, x: number, width: number, row: number, above: boolean}} Box */

/** @typedef {{x: number, width: number, row: number}} Crowd Neighbours too narrow to draw. */

export const ROW_PX = 19;
const NARROWEST_PX = 0.75;
/** Browsers limit the height of a canvas. Zooming in reaches the deeper rows. */
const MOST_ROWS = 400;

/** @param {TreeNode} node */
export function nameOf(node) {
  return node.parent ? labels[node.label].name : "all";
}

/** Rows of boxes, left to right. Above the focus stand only the root and its nearest callers.
 * @param {Tree} tree @param {TreeNode} focus @param {number} width */
export function layOut(tree, focus, width) {
  const above = [];
  for (let node = focus.parent; node; node = node.parent) {
    if (above.length < 3 || !node.parent) above.unshift(node);
  }
  /** @type {Box[][]} */
  const rows = above.map((node, row) => [{ node, x: 0, width, row, above: true }]);
  let boxes = [{ node: focus, x: 0, width, row: rows.length, above: false }];
  /** @type {Crowd[]} */
  const crowds = [];
  while (boxes.length && rows.length < MOST_ROWS) {
    const row = rows.push(boxes);
    boxes = boxes.flatMap(({ node: parent, x }) => {
      /** @type {Crowd | undefined} */
      let crowd;
      const wide = [];
      for (const node of tree.children(parent)) {
        const span = (node.weight / focus.weight) * width;
        if (span >= NARROWEST_PX) {
          wide.push({ node, x, width: span, row, above: false });
          crowd = undefined;
        } else if (crowd) crowd.width += span;
        else crowds.push((crowd = { x, width: span, row }));
        x += span;
      }
      return wide;
    });
  }
  return { rows, crowds };
}

/** Mixes two `#rrggbb` colours. @param {string} from @param {string} to @param {number} part */
export function blend(from, to, part) {
  const channel = (/** @type {string} */ hex, /** @type {number} */ at) =>
    parseInt(hex.slice(at, at + 2), 16);
  const mixed = [1, 3, 5].map((at) => channel(from, at) * (1 - part) + channel(to, at) * part);
  return `rgb(${mixed.map(Math.round)})`;
}

/** Colours by the kind of code, with a shade that is the same for a name everywhere. */
export function colourByKind() {
  /** @type {Record<string, string[]>} */
  const shades = {};
  const shadesOf = (/** @type {string} */ kind) =>
    [0, 0.1, 0.2, 0.3].map((part) => blend(themed(kind), themed("tint"), part));
  return (/** @type {TreeNode} */ node) => {
    const kind = node.parent ? labels[node.label].kind : "process";
    const choice = (shades[kind] ??= shadesOf(kind));
    let hash = 0;
    for (const letter of nameOf(node).slice(-24)) hash = (hash * 31 + letter.charCodeAt(0)) % 1009;
    return choice[hash % choice.length];
  };
}

/**
 * @param {HTMLCanvasElement} canvas @param {{rows: Box[][], crowds: Crowd[]}} layout
 * @param {(node: TreeNode) => string} colour @param {Uint8Array | null} marked
 */
export function paint(canvas, { rows, crowds }, colour, marked) {
  const { pen } = blankCanvas(canvas, (rows.length + 1) * ROW_PX);
  const [ink, match, matchInk] = ["flame-ink", "match", "match-ink"].map(themed);
  const font = `11.5px ${themed("mono")}`;
  pen.font = font;
  const letterPx = pen.measureText("m").width;
  // Left blank, a crowd would read as its parent's own weight.
  pen.fillStyle = themed("faint");
  for (const { x, width, row } of crowds) pen.fillRect(x, row * ROW_PX, width, ROW_PX - 1);
  for (const { node, x, width, row, above } of rows.flat()) {
    const matches = Boolean(marked?.[node.label]);
    const y = row * ROW_PX;
    pen.globalAlpha = !matches && (above || marked) ? 0.45 : 1;
    pen.fillStyle = matches ? match : colour(node);
    if (width < 6) {
      pen.fillRect(x, y, width > 2 ? width - 0.5 : width, ROW_PX - 1);
      continue;
    }
    pen.beginPath();
    pen.roundRect(x, y, width - 1, ROW_PX - 1, 2.5);
    pen.fill();

    const room = Math.floor((width - 9) / letterPx);
    if (room < 3) continue;
    const skipped = row > 0 && node.depth - rows[row - 1][0].node.depth > 1;
    const name = (skipped ? "… " : "") + nameOf(node);
    pen.globalAlpha = pen.globalAlpha < 1 ? 0.7 : 1;
    pen.fillStyle = matches ? matchInk : ink;
    pen.font = labels[node.label]?.inlined ? `italic ${font}` : font;
    const text = name.length > room ? `${name.slice(0, room - 1)}…` : name;
    pen.fillText(text, x + 4, y + ROW_PX / 2, width - 8);
  }
}
