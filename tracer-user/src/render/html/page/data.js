// Unpacks what the Rust side embedded: JSON for the names, and compressed columns of numbers.

/** @param {string} id */
function embedded(id) {
  return document.getElementById(id)?.textContent ?? "";
}

async function unpackColumns() {
  const text = atob(embedded("columns"));
  const packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  const input = new Uint8Array(await new Response(stream).arrayBuffer());

  let at = 0;
  const varint = () => {
    let value = 0;
    for (let scale = 1; ; scale *= 128) {
      const byte = input[at++];
      value += (byte & 127) * scale;
      if (!(byte & 128)) return value;
    }
  };
  /** @type {Numbers[]} */
  const all = [];
  while (at < input.length) {
    const [length, largest] = [varint(), varint()];
    const column = largest < 2 ** 32 ? new Uint32Array(length) : new Float64Array(length);
    for (let i = 0; i < length; i++) column[i] = varint();
    all.push(column);
  }
  return all;
}

export const columns = await unpackColumns();

/** @type {PageData} */
export const page = JSON.parse(embedded("data"));

const KINDS = ["program", "library", "kernel", "unnamed", "incomplete", "process"];

/** Frames with one label merge into one box. */
export const labels = page.paths.label_name.map((name, label) => ({
  name,
  kind: KINDS[columns[page.paths.label_kind][label]],
  inlined: columns[page.paths.label_inlined][label] > 0,
}));

export const frameLabel = columns[page.paths.frame_label];

/** Path `p` is `pathFrames[pathStart[p]]` up to `pathFrames[pathStart[p + 1]]`, root first. */
export const pathFrames = columns[page.paths.frames];
export const pathCount = columns[page.paths.lengths].length;
export const pathStart = new Uint32Array(pathCount + 1);
columns[page.paths.lengths].forEach((length, p) => (pathStart[p + 1] = pathStart[p] + length));

/** @param {number} frame */
export function moduleOf(frame) {
  return page.paths.strings[columns[page.paths.frame_module][frame]];
}

/** `file:line`, or nothing without debug information. @param {number} frame */
export function sourceOf(frame) {
  const file = page.paths.strings[columns[page.paths.frame_file][frame]];
  const line = columns[page.paths.frame_line][frame];
  return file && line ? `${file}:${line}` : file;
}
