// The data that the Rust side embeds in a page. A `Column` is an index into the packed numbers.

type Column = number;
type Numbers = Uint32Array | Float64Array;
type Unit = "calls" | "bytes" | "ns" | "faults";

interface PathData {
  label_name: string[];
  label_kind: Column;
  label_inlined: Column;
  /** Module names and source files. */
  strings: string[];
  frame_label: Column;
  frame_module: Column;
  frame_file: Column;
  frame_line: Column;
  lengths: Column;
  frames: Column;
}

interface PageData {
  title: string;
  facts: [string, string][];
  warnings: string[];
  paths: PathData;
  /** The state of a page whose address has none. */
  opening?: Partial<State>;
}

interface ViewData {
  name: string;
  unit: Unit;
  about: string;
  total: number;
  estimated: boolean;
  lower_bound: boolean;
  complete_share: number;
  lost: number;
  empty_because: string | null;
  /** The heaviest sites over the whole capture, each with its main callers. */
  callers: [string, string[]][];
  /** The same, each with its weight and the interval of that, as text. */
  figures: [string, string][];
  /** That of the total, in brackets, or nothing if it is exact. */
  interval: string;
  /** The slices that had no window. */
  unsampled: number[];
  /** Statements and sessions count from 1, with 0 for none. Only the load has classes. */
  samples: Record<
    | "path"
    | "site"
    | "thread"
    | "slice"
    | "cause"
    | "statement"
    | "session"
    | "class"
    | "weight"
    | "lower_bound",
    Column
  >;
}

/** A stack with its weight, and the name of its site. */
interface StackData {
  path: number;
  site: string;
  weight: number;
  /** Those of its processes, if the capture has several. */
  pids?: number[];
}

interface FindingData {
  id: string;
  headline: string;
  /** Of the load, as a percentage. */
  share: string | null;
  /** What is wrong and why, each after its label. */
  lines: [string, string][];
  advice: string;
  classes: string[];
  /** For each sample of its view, whether it counted that, and its own figure. */
  part: { holds: Column; weight: number } | null;
  /** The element that shows the evidence, and the state in which it does. */
  target: string;
  state: Partial<State>;
}

interface LockData {
  id: number;
  cause: number;
  name: string;
  kind: string;
  pid: number;
  address: string | null;
  waits: number;
  wait_ns: number;
  max_wait_ns: number;
  histogram: number[];
  holder: string | null;
  idle: boolean;
  waiters: StackData[];
  holders: StackData[];
  holder_waits: [string, number][];
}

interface SlowPathData {
  id: number;
  name: string;
  cause: number;
  status: string;
  note: string | null;
  calls: number;
  /** Its interval in words, or nothing. */
  calls_range: string;
  total_ns: number;
  max_ns: number;
  bytes: number;
  triggers: [string, number][];
  payers: StackData[];
  freed_by: StackData[];
}

interface SizesData {
  site: string;
  /** `[n, calls]` for the calls whose size rounds up to `2^n` bytes, smallest first. */
  classes: [number, number][];
}

interface Span {
  from_ns: number;
  to_ns: number;
}

interface ReportData extends PageData {
  duration_ns: number;
  slice_ns: number;
  threads: { name: string; tid: number }[];
  causes: string[];
  sites: string[];
  views: ViewData[];
  /** `start_ns` counts from midnight. `skipped_ns` is what a filter has cut from the start. */
  clock: { start_ns: number; zone: string; skipped_ns: number };
  cpus: number;
  classes: string[];
  state: string;
  verdict: string;
  episodes: (Span & { text: string })[];
  findings: FindingData[];
  statements: string[];
  sessions: string[];
  /** Each line has a name, and sizes at even distances from the start to the end. */
  memory: { summary: string; lines: [string, number[]][] } | null;
  clients: { summary: string; lines: [string, number[]][] } | null;
  /** Each tree, as indented lines. */
  blockers: (Span & { lines: string[] })[];
  locks: LockData[];
  locks_left_out: number;
  deadlocks: { thread: string; lock: string; stack: StackData }[][];
  slow_paths: SlowPathData[];
  sizes: SizesData[];
}

interface ChangeData {
  name: string;
  base: number;
  new: number;
  /** 0 within noise. */
  delta: number;
  lower_bound: boolean[];
}

interface DiffData extends PageData {
  view: string;
  about: string;
  unit: Unit;
  per_second: boolean;
  estimated: [boolean, boolean];
  total: ChangeData;
  functions: ChangeData[];
  functions_left_out: number;
  /** These four are for each path. */
  base: number[];
  new: number[];
  delta: number[];
  lower_bound: [Column, Column];
}

/** Everything that the address holds. An empty string is the default. */
type State = Record<
  | "view"
  | "zoom"
  | "search"
  | "invert"
  | "thread"
  | "cause"
  | "class"
  | "statement"
  | "session"
  | "finding"
  | "range"
  | "lock"
  | "width"
  | "theme",
  string
>;
