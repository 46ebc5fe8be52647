// The call tree. A node's children are found only when it is drawn, so that the work follows
// what is on the screen and not the size of the capture.

import { frameLabel, labels, pathFrames, pathStart } from "./data.js";

/**
 * @typedef {object} TreeNode
 * @property {number} label -1 for the root.
 * @property {number} depth
 * @property {TreeNode | null} parent
 * @property {Uint32Array} paths Those that pass through it.
 * @property {number} weight
 * @property {TreeNode[]} [children]
 */

const alphabetical = new Uint32Array(labels.length);
labels
  .map((_, label) => label)
  .sort((a, b) => (labels[a].name < labels[b].name ? -1 : +(labels[a].name > labels[b].name)))
  .forEach((label, rank) => (alphabetical[label] = rank));

/** For each label, a count and then a position. All zero between calls of `children`. */
const tally = new Uint32Array(labels.length);

export class Tree {
  /** @param {Float64Array} weights For each path. @param {boolean} inverted */
  constructor(weights, inverted) {
    this.weights = weights;
    this.inverted = inverted;
    const paths = new Uint32Array(weights.length);
    let used = 0;
    for (let path = 0; path < weights.length; path++) if (weights[path]) paths[used++] = path;
    this.root = this.#node(-1, null, paths.subarray(0, used));
  }

  /** @param {number} label @param {TreeNode | null} parent @param {Uint32Array} paths
   * @returns {TreeNode} */
  #node(label, parent, paths) {
    const depth = parent ? parent.depth + 1 : 0;
    return { label, depth, parent, paths, weight: sumOver(paths, this.weights) };
  }

  /** The frame of a path at a depth from 1, or -1 past its end.
   * @param {number} path @param {number} depth */
  frameAt(path, depth) {
    const start = pathStart[path];
    const end = pathStart[path + 1];
    if (depth > end - start) return -1;
    return pathFrames[this.inverted ? end - depth : start + depth - 1];
  }

  /** @param {TreeNode} node */
  children(node) {
    return (node.children ??= this.#split(node));
  }

  /** Sorts a node's paths by their next label, in place, and cuts them there.
   * @param {TreeNode} node */
  #split(node) {
    const paths = node.paths.slice();
    const next = new Int32Array(paths.length);
    const found = [];
    let start = 0;
    for (let i = 0; i < paths.length; i++) {
      const frame = this.frameAt(paths[i], node.depth + 1);
      const label = (next[i] = frame < 0 ? -1 : frameLabel[frame]);
      if (label < 0) node.paths[start++] = paths[i];
      else if (tally[label]++ === 0) found.push(label);
    }
    found.sort((a, b) => alphabetical[a] - alphabetical[b]);
    const cuts = [start];
    for (const label of found) {
      cuts.push(start + tally[label]);
      tally[label] = start;
      start = cuts[cuts.length - 1];
    }
    for (let i = 0; i < paths.length; i++)
      if (next[i] >= 0) node.paths[tally[next[i]]++] = paths[i];
    return found.map((label, i) => {
      tally[label] = 0;
      return this.#node(label, node, node.paths.subarray(cuts[i], cuts[i + 1]));
    });
  }

  /** The deepest node on the way that `trail` wrote. @param {string} way */
  follow(way) {
    let node = this.root;
    for (const label of way ? way.split(".") : []) {
      const child = this.children(node).find((child) => String(child.label) === label);
      if (!child) break;
      node = child;
    }
    return node;
  }

  /** The frames that a node merges, heaviest first. @param {TreeNode} node */
  frames(node) {
    /** @type {Map<number, number>} */
    const weights = new Map();
    for (const path of node.parent ? node.paths : []) {
      const frame = this.frameAt(path, node.depth);
      weights.set(frame, (weights.get(frame) ?? 0) + this.weights[path]);
    }
    return [...weights].sort((a, b) => b[1] - a[1]);
  }

  /** The weight of the stacks that hold a marked label, each once. @param {Uint8Array} marked */
  weightOf(marked) {
    let weight = 0;
    for (const path of this.root.paths) {
      let at = pathStart[path];
      const end = pathStart[path + 1];
      while (at < end && !marked[frameLabel[pathFrames[at]]]) at++;
      if (at < end) weight += this.weights[path];
    }
    return weight;
  }
}

/** @param {Uint32Array} paths @param {Numbers} values */
export function sumOver(paths, values) {
  let sum = 0;
  for (let i = 0; i < paths.length; i++) sum += values[paths[i]];
  return sum;
}

/** The way from the root to a node, for the address. @param {TreeNode} node */
export function trail(node) {
  const way = [];
  for (let at = node; at.parent; at = at.parent) way.push(at.label);
  return way.reverse().join(".");
}
