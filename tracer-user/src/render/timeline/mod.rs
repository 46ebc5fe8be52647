//! A Perfetto trace: a track for each thread, a slice for each span, and an arrow for each wake-up.

mod schema;
mod tracks;

use std::cmp::Reverse;
use std::io::{self, Write};

use prost::Message;
use rustc_hash::FxHashSet;

use super::captions::CauseNames;
use super::{paths, printable};
use crate::analysis::Analysis;
use crate::capture::{Capture, Cause, ProcessId, Span, StackId, ThreadId};
use schema::{Annotation, Event, Interned, InternedText, Packet, Trace, Track};
use tracks::Edge;

pub fn write(capture: &Capture, spans: &[Span], out: &mut dyn Write) -> io::Result<()> {
    let locks = Analysis::new(capture).locks();
    let causes = CauseNames::new(capture, &locks);
    let mut writer = Writer { capture, causes, out, stacks_written: FxHashSet::default() };
    writer.packet(Packet { sequence_flags: schema::STATE_CLEARED, ..Packet::default() })?;
    writer.tracks()?;

    let mut sorted: Vec<&Span> = spans.iter().collect();
    // Of two that coincide, the call encloses the wait.
    sorted.sort_by_key(|span| (span.thread, span.start_ns, Reverse(span.duration_ns), span.cause));
    for spans in sorted.chunk_by(|a, b| a.thread == b.thread) {
        writer.slices(spans)?;
    }
    for (span, flow) in spans.iter().zip(1..) {
        writer.wake_up(span, flow)?;
    }
    Ok(())
}

fn end_ns(span: &Span) -> u64 {
    span.start_ns.saturating_add(span.duration_ns)
}

fn process_track(process: ProcessId) -> u64 {
    u64::from(process.0) + 1
}

/// Row 0 is the thread's own track.
fn thread_track(thread: ThreadId, row: usize) -> u64 {
    (row as u64 + 1) << 32 | u64::from(thread.0)
}

struct Writer<'a> {
    capture: &'a Capture,
    causes: CauseNames<'a>,
    out: &'a mut dyn Write,
    stacks_written: FxHashSet<StackId>,
}

impl Writer<'_> {
    fn packet(&mut self, packet: Packet) -> io::Result<()> {
        self.out.write_all(&Trace { packet: Packet { sequence_id: 1, ..packet } }.encode_to_vec())
    }

    fn track(&mut self, track: Track) -> io::Result<()> {
        self.packet(Packet { track: Some(track), ..Packet::default() })
    }

    fn event(&mut self, at_ns: u64, event: Event, interned: Option<Interned>) -> io::Result<()> {
        self.packet(Packet {
            timestamp_ns: Some(at_ns),
            event: Some(event),
            interned,
            sequence_flags: schema::NEEDS_STATE,
            ..Packet::default()
        })
    }

    fn tracks(&mut self) -> io::Result<()> {
        let capture = self.capture;
        for (process, id) in capture.processes.iter().zip((0..).map(ProcessId)) {
            let name = printable(&process.name).into();
            let process = Some(schema::Process { pid: process.pid, name });
            self.track(Track { uuid: process_track(id), process, ..Track::default() })?;
        }
        for (thread, id) in capture.threads.iter().zip((0..).map(ThreadId)) {
            let (pid, name) = (capture[thread.process].pid, printable(&thread.name).into());
            let thread = Some(schema::Thread { pid, tid: thread.tid, name });
            self.track(Track { uuid: thread_track(id, 0), thread, ..Track::default() })?;
        }
        Ok(())
    }

    /// The spans of one thread.
    fn slices(&mut self, spans: &[&Span]) -> io::Result<()> {
        let thread = spans[0].thread;
        let mut rows = 1;
        for edge in tracks::edges(spans.iter().map(|span| (span.start_ns, end_ns(span)))) {
            match edge {
                Edge::Begin { span, row } => {
                    let uuid = thread_track(thread, row);
                    if row == rows {
                        rows += 1;
                        let (name, parent_uuid) = ("overlapping".into(), thread_track(thread, 0));
                        self.track(Track { uuid, name, parent_uuid, ..Track::default() })?;
                    }
                    self.begin(spans[span], uuid)?;
                }
                Edge::End { at_ns, row } => {
                    let track_uuid = thread_track(thread, row);
                    let end = Event { kind: schema::END, track_uuid, ..Event::default() };
                    self.event(at_ns, end, None)?;
                }
            }
        }
        Ok(())
    }

    fn begin(&mut self, span: &Span, track_uuid: u64) -> io::Result<()> {
        let capture = self.capture;
        let (category, name) = match span.cause {
            Cause::None => {
                let called = span.stack.and_then(|stack| capture[stack].frames.last());
                ("call", called.map_or("call", |&frame| &capture[frame].name))
            }
            Cause::Lock(_) => ("lock", self.causes.get(span.cause)),
            Cause::SlowPath(_) => ("slow-path", self.causes.get(span.cause)),
            Cause::Wait(_) | Cause::Throttled => ("wait", self.causes.get(span.cause)),
        };
        let text_id = |stack: StackId| u64::from(stack.0) + 1;
        let annotation =
            |name: &str, text_id, flag| Annotation { name: name.into(), text_id, flag };
        let annotations = [
            span.stack.map(|stack| annotation("stack", text_id(stack), false)),
            span.inferred.then(|| annotation("inferred", 0, true)),
        ];
        let unwritten = span.stack.filter(|&stack| self.stacks_written.insert(stack));
        let interned = unwritten.map(|stack| Interned {
            annotation_text: InternedText { id: text_id(stack), text: self.stack_text(stack) },
        });
        let event = Event {
            kind: schema::BEGIN,
            track_uuid,
            category: category.into(),
            name: printable(name).into(),
            annotations: annotations.into_iter().flatten().collect(),
            ..Event::default()
        };
        self.event(span.start_ns, event, interned)
    }

    /// A frame a line, innermost first.
    fn stack_text(&self, stack: StackId) -> String {
        let stack = &self.capture[stack];
        let incomplete = stack.incomplete.as_deref().map(paths::incomplete);
        let names = stack.frames.iter().rev().map(|&frame| &self.capture[frame].name);
        names.chain(&incomplete).map(|name| printable(name)).collect::<Vec<_>>().join("\n")
    }

    /// An arrow joins two events, and one to the wait itself would point back at its start.
    fn wake_up(&mut self, span: &Span, flow: u64) -> io::Result<()> {
        let Some(waker) = span.waker else { return Ok(()) };
        let instant = |name: &str, thread| Event {
            kind: schema::INSTANT,
            track_uuid: thread_track(thread, 0),
            category: "wake-up".into(),
            name: name.into(),
            ..Event::default()
        };
        let at_ns = end_ns(span);
        self.event(at_ns, Event { starts_flow: Some(flow), ..instant("wakes", waker) }, None)?;
        self.event(at_ns, Event { ends_flow: Some(flow), ..instant("woken", span.thread) }, None)
    }
}
