//! Gzipped pprof, for `go tool pprof` and for profile stores.

mod schema;
mod series;
mod store;

pub use series::Series;
pub use store::{write as write_for_stores, write_next as write_next_for_stores};

use std::borrow::Cow;
use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;

use super::captions::CauseNames;
use super::interner::Interner;
use super::{paths, printable};
use crate::analysis::{Analysis, Unit, View};
use crate::capture::{Capture, FrameId, Stack, Thread};
use schema::{Function, Label, Line, Location, Mapping, Profile, Sample, ValueType};

/// Writes one view, or without one a sample type for each view that was recorded.
pub fn write(capture: &Capture, only: Option<View>, out: &mut dyn Write) -> io::Result<()> {
    let analysis = Analysis::new(capture);
    let views: Vec<View> =
        only.map_or_else(|| View::recorded(capture).collect(), |view| vec![view]);
    let locks = analysis.locks();
    let causes = CauseNames::new(capture, &locks);
    let mut tables = Tables::new(capture);

    let mut weights = Vec::new();
    for (column, &view) in views.iter().enumerate() {
        let samples = analysis.samples(view);
        weights.extend(
            samples.map(|(s, weight)| ((s.stack, s.thread, s.cause, s.request), column, weight)),
        );
    }
    weights.sort_by_key(|&(key, ..)| key);

    // Encoded messages concatenate into one, so the samples need not all be held at once.
    let mut gzip = io::BufWriter::new(GzEncoder::new(out, Compression::fast()));
    let threads: Vec<_> = capture.threads.iter().map(|thread| tables.labels(thread)).collect();
    for row in weights.chunk_by(|a, b| a.0 == b.0) {
        let (stack, thread, cause, request) = row[0].0;
        let mut value = vec![0; views.len()];
        row.iter().for_each(|&(_, column, weight)| value[column] += weight);
        let mut label = threads[thread.0 as usize].clone();
        label.extend(tables.label("cause", causes.get(cause)));
        label.extend(request.statement.and_then(|id| tables.label("statement", &capture[id])));
        label.extend(
            request.session.and_then(|id| tables.label("session", capture[id].id.to_string())),
        );
        let location_id = tables.locations(&capture[stack]);
        let sample = vec![Sample { location_id, value, label }];
        gzip.write_all(&Profile { sample, ..Profile::default() }.encode_to_vec())?;
    }

    let default_view = only.or_else(|| analysis.default_view());
    let profile = Profile {
        sample_type: views
            .iter()
            .map(|&view| tables.value_type(view, view.name().into()))
            .collect(),
        default_sample_type: tables.string(default_view.map_or("", View::name)),
        comment: views
            .iter()
            .flat_map(|&v| caveat(&analysis, v))
            .map(|c| tables.string(c))
            .collect(),
        time_nanos: capture.started_unix_ns,
        duration_nanos: capture.duration_ns,
        ..tables.finish()
    };
    gzip.write_all(&profile.encode_to_vec())?;
    gzip.into_inner()?.finish().map(drop)
}

fn caveat(analysis: &Analysis, view: View) -> Option<String> {
    match analysis.total_of(view)? {
        profile if profile.lower_bound => Some(format!("{view} is a lower bound")),
        profile => profile.estimated.then(|| format!("{view} is estimated")),
    }
}

/// What pprof calls a location.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place<'a> {
    /// A frame, then those inlined into it.
    Code(&'a [FrameId]),
    Incomplete(&'a str),
    /// Stands for the stacks that there was no room for.
    Others,
}

/// In pprof the id 0 means none, so an id is one more than an index.
struct Tables<'a> {
    capture: &'a Capture,
    strings: Interner<Cow<'a, str>>,
    places: Interner<Place<'a>>,
}

impl<'a> Tables<'a> {
    fn new(capture: &'a Capture) -> Self {
        Tables { capture, strings: Interner::starting_with("".into()), places: Interner::default() }
    }

    fn string(&mut self, text: impl Into<Cow<'a, str>>) -> u32 {
        self.strings.id(text.into())
    }

    fn value_type(&mut self, view: View, name: String) -> ValueType {
        let unit = match view.unit() {
            Unit::Calls | Unit::Faults => "count",
            Unit::Bytes => "bytes",
            Unit::Nanoseconds => "nanoseconds",
        };
        ValueType { name: self.string(name), unit: self.string(unit) }
    }

    fn label(&mut self, key: &'static str, text: impl Into<Cow<'a, str>>) -> Option<Label> {
        let text = self.string(text);
        (text != 0).then(|| Label { key: self.string(key), text })
    }

    fn labels(&mut self, thread: &'a Thread) -> Vec<Label> {
        let process = &self.capture[thread.process];
        let labels = [
            self.label("host", &process.host),
            self.label("process", &process.name),
            self.label("pid", process.pid.to_string()),
            self.label("thread", &thread.name),
            self.label("tid", thread.tid.to_string()),
        ];
        labels.into_iter().flatten().collect()
    }

    fn locations(&mut self, stack: &'a Stack) -> Vec<u32> {
        let capture = self.capture;
        let code = stack.frames.chunk_by(|_, &next| capture[next].inlined).rev().map(Place::Code);
        let places = code.chain(stack.incomplete.as_deref().map(Place::Incomplete));
        places.map(|place| self.places.id(place) + 1).collect()
    }

    fn finish(mut self) -> Profile {
        let capture = self.capture;
        let mut functions = Interner::default();
        let mut location = Vec::new();
        for (place, id) in std::mem::take(&mut self.places).values.into_iter().zip(1..) {
            let mut line = |name: Cow<'a, str>, file: Option<&'a str>, line: Option<u32>| Line {
                function_id: functions.id((self.string(name), self.string(file.unwrap_or("")))) + 1,
                line: line.unwrap_or(0),
            };
            location.push(match place {
                Place::Code(frames) => Location {
                    id,
                    mapping_id: capture[frames[0]].module.map_or(0, |module| module.0 + 1),
                    address: capture[frames[0]].address,
                    line: (frames.iter().rev().map(|&frame| &capture[frame]))
                        .map(|frame| line((&frame.name).into(), frame.file.as_deref(), frame.line))
                        .collect(),
                },
                Place::Others => Location {
                    id,
                    line: vec![line("[other stacks]".into(), None, None)],
                    ..Location::default()
                },
                Place::Incomplete(why) => {
                    let line = vec![line(paths::incomplete(why).into(), None, None)];
                    Location { id, line, ..Location::default() }
                }
            });
        }
        let mapping = (capture.modules.iter().zip(1..))
            .map(|(module, id)| Mapping {
                id,
                memory_limit: u64::MAX,
                filename: self.string(&module.path),
                build_id: self.string(module.build_id.as_deref().unwrap_or("")),
                has_functions: true,
            })
            .collect();
        let function = (functions.values.into_iter().zip(1..))
            .map(|((name, filename), id)| Function { id, name, filename })
            .collect();
        let string_table = self.strings.values.iter().map(|text| printable(text).into()).collect();
        Profile { mapping, location, function, string_table, ..Profile::default() }
    }
}
