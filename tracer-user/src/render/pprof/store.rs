//! pprof within what Pyroscope and Parca accept by default.
//!
//! They make a series of each set of labels, so there is none for a pid, a thread or a session.

use super::schema::{Profile, Sample};
use super::series::{Labels, Series};
use super::{Place, Tables, caveat};
use crate::analysis::{Analysis, View, share};
use crate::capture::{Capture, StackId};
use crate::observation::OTHER_STATEMENTS;
use crate::render::captions::CauseNames;
use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use rustc_hash::FxHashMap;
use std::hash::Hash;
use std::io::{self, Write};

const MOST_SAMPLES: usize = 16_000;
/// Before compression.
const MOST_BYTES: usize = 4 << 20;
const MOST_LABEL_CHARS: usize = 256;
const LABELS: [&str; 3] = ["process", "cause", "statement"];

/// A stack with its labels, and its weight in each view.
type Row<'a> = ((StackId, Labels<'a>), Vec<u64>);

pub fn write(capture: &Capture, only: Option<View>, out: &mut dyn Write) -> io::Result<()> {
    write_next(capture, only, &mut Series::default(), out)
}

/// One of many profiles that go to the same store.
pub fn write_next(
    capture: &Capture,
    only: Option<View>,
    series: &mut Series,
    out: &mut dyn Write,
) -> io::Result<()> {
    let analysis = Analysis::new(capture);
    let views: Vec<View> =
        only.map_or_else(|| View::recorded(capture).collect(), |view| vec![view]);
    let locks = analysis.locks();
    let causes = CauseNames::new(capture, &locks);
    let mut sums = FxHashMap::<_, Vec<u64>>::default();
    for (column, &view) in views.iter().enumerate() {
        for (sample, weight) in analysis.samples(view) {
            let process = capture[capture[sample.thread].process].name.as_str();
            let statement = sample.request.statement.map_or("", |id| &capture[id]);
            let key = (sample.stack, [process, causes.get(sample.cause), statement]);
            sums.entry(key).or_insert_with(|| vec![0; views.len()])[column] += weight;
        }
    }
    // A row ranks by its greatest share of any view.
    let totals: Vec<u64> = views.iter().map(|&view| analysis.total(view)).collect();
    let rank = |values: &[u64]| {
        values.iter().zip(&totals).map(|(own, all)| share(*own, *all)).fold(0.0, f64::max)
    };
    let sums = with_few_labels(sums, series, rank);
    let rank = |(_, values): &Row| rank(values);
    let mut rows: Vec<(f64, Row)> = sums.into_iter().map(|row| (rank(&row), row)).collect();
    rows.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.0.cmp(&b.1.0)));
    let rows: Vec<Row> = rows.into_iter().map(|(_, row)| row).collect();

    let mut kept = rows.len().min(MOST_SAMPLES - 1);
    loop {
        let bytes = profile(&analysis, &views, rows.split_at(kept)).encode_to_vec();
        if bytes.len() <= MOST_BYTES || kept == 0 {
            let mut gzip = GzEncoder::new(out, Compression::fast());
            return gzip.write_all(&bytes).and_then(|()| gzip.try_finish());
        }
        kept = kept * MOST_BYTES / bytes.len() * 9 / 10;
    }
}

/// A light set of labels loses its statement, and then the rest.
fn with_few_labels<'a>(
    rows: FxHashMap<(StackId, Labels<'a>), Vec<u64>>,
    series: &mut Series,
    rank: impl Fn(&[u64]) -> f64,
) -> FxHashMap<(StackId, Labels<'a>), Vec<u64>> {
    let mut admit = |sets: FxHashMap<Labels<'a>, Vec<u64>>| {
        series.admit(sets.into_iter().map(|(labels, values)| (labels, rank(&values))).collect())
    };
    let sets = sum_by_key(rows.iter().map(|((_, labels), values)| (*labels, values)));
    let whole = admit(sets.clone());
    let reduce = |[process, cause, statement]: Labels<'a>| {
        [process, cause, if statement.is_empty() { "" } else { OTHER_STATEMENTS }]
    };
    let light = sets.iter().filter(|(labels, _)| !whole.contains(labels));
    let reduced = admit(sum_by_key(light.map(|(labels, values)| (reduce(*labels), values))));
    let kept = |labels: Labels<'a>| match reduce(labels) {
        _ if whole.contains(&labels) => labels,
        fewer if reduced.contains(&fewer) => fewer,
        _ => [""; 3],
    };
    sum_by_key(rows.iter().map(|((stack, labels), values)| ((*stack, kept(*labels)), values)))
}

fn sum_by_key<'v, K: Hash + Eq>(
    rows: impl Iterator<Item = (K, &'v Vec<u64>)>,
) -> FxHashMap<K, Vec<u64>> {
    let mut sums = FxHashMap::<K, Vec<u64>>::default();
    for (key, values) in rows {
        let own = sums.entry(key).or_insert_with(|| vec![0; values.len()]);
        own.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
    }
    sums
}

/// The rows that are cut become one, so that the totals stay right.
fn profile<'a>(
    analysis: &Analysis<'a>,
    views: &[View],
    (kept, cut): (&[Row<'a>], &[Row]),
) -> Profile {
    let (capture, mut sample) = (analysis.capture, Vec::new());
    let mut tables = Tables::new(capture);
    for ((stack, texts), value) in kept {
        let short = |text: &'a str| {
            &text[..text.char_indices().nth(MOST_LABEL_CHARS).map_or(text.len(), |(at, _)| at)]
        };
        let label = LABELS
            .iter()
            .zip(texts)
            .filter_map(|(key, text)| tables.label(key, short(text)))
            .collect();
        let mut location_id = tables.locations(&capture[*stack]);
        // A store drops a sample that has no stack.
        if location_id.is_empty() {
            location_id.push(tables.places.id(Place::Others) + 1);
        }
        sample.push(Sample { location_id, value: value.clone(), label });
    }
    if !cut.is_empty() {
        let value = (0..views.len())
            .map(|column| cut.iter().map(|(_, values)| values[column]).sum())
            .collect();
        sample.push(Sample {
            location_id: vec![tables.places.id(Place::Others) + 1],
            value,
            label: Vec::new(),
        });
    }
    let mut value_type = |view: &View| tables.value_type(*view, view.name().replace('-', "_"));
    Profile {
        sample,
        sample_type: views.iter().map(&mut value_type).collect(),
        period_type: views.first().map(value_type),
        period: 1,
        comment: views
            .iter()
            .flat_map(|&view| caveat(analysis, view))
            .map(|text| tables.string(text))
            .collect(),
        time_nanos: capture.started_unix_ns,
        duration_nanos: capture.duration_ns,
        ..tables.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::StatementId;
    use crate::capture::builder::Builder;
    use std::collections::BTreeMap;
    use std::io::Read;

    /// Each statement's weight in the next profile of some statements' CPU time.
    fn by_statement(series: &mut Series, weights: &[(String, u64)]) -> BTreeMap<String, u64> {
        let mut builder = Builder::default();
        for ((text, ns), id) in weights.iter().zip(0..) {
            builder.capture.statements.push(text.clone());
            builder.cpu("main;execute", *ns).request.statement = Some(StatementId(id));
        }
        let (mut packed, mut bytes, mut sums) = (Vec::new(), Vec::new(), BTreeMap::new());
        write_next(&builder.capture, Some(View::Cpu), series, &mut packed).unwrap();
        flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut bytes).unwrap();
        let Profile { sample, string_table, .. } = Profile::decode(&bytes[..]).unwrap();
        for Sample { label, value, .. } in sample {
            let own = label.iter().find(|label| string_table[label.key as usize] == "statement");
            let text = string_table[own.map_or(0, |label| label.text as usize)].clone();
            *sums.entry(text).or_default() += value[0];
        }
        sums
    }

    #[test]
    fn statements_stay_within_a_stores_series_and_the_heavy_ones_keep_their_label() {
        const SCRAPE_NS: u64 = 15_000_000_000;
        const SCRAPES_IN_10_MINUTES: usize = 40;
        let (mut series, mut sent) = (Series::default(), Vec::new());
        for scrape in 0..100 {
            let count = if scrape == 0 { 5000 } else { 200 };
            let light = (0..count).map(|number| (format!("select {scrape} {number}"), 1000));
            let heavy = (format!("update {scrape}"), 1_000_000);
            series.advance(scrape * SCRAPE_NS);
            let sums = by_statement(&mut series, &light.chain([heavy.clone()]).collect::<Vec<_>>());
            assert_eq!(sums[&heavy.0], heavy.1);
            assert_eq!(sums.values().sum::<u64>(), count * 1000 + heavy.1);
            assert!(sums.contains_key(OTHER_STATEMENTS));
            sent.push(sums);
        }
        for profiles in sent.windows(SCRAPES_IN_10_MINUTES) {
            let active: BTreeMap<_, _> = profiles.iter().flatten().collect();
            assert!(active.len() * View::ALL.len() <= 5000, "{}", active.len());
        }
    }

    #[test]
    fn a_profile_is_cut_to_both_limits_and_keeps_its_totals() {
        for (stacks, name_bytes) in [(17_000, 1), (5000, 1000)] {
            let mut builder = Builder::default();
            for number in 1..=stacks {
                builder.allocate(
                    &format!("main;{}{number};malloc", "f".repeat(name_bytes)),
                    number,
                    8,
                );
            }
            let (mut packed, mut bytes) = (Vec::new(), Vec::new());
            write(&builder.capture, Some(View::AllocCalls), &mut packed).unwrap();
            flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut bytes).unwrap();
            let profile = Profile::decode(&bytes[..]).unwrap();
            assert!(
                bytes.len() <= MOST_BYTES && (3000..=MOST_SAMPLES).contains(&profile.sample.len())
            );
            assert_eq!(
                profile.sample.iter().map(|sample| sample.value[0]).sum::<u64>(),
                stacks * (stacks + 1) / 2
            );
            assert_eq!(
                profile.string_table[profile.period_type.unwrap().name as usize],
                "alloc_calls"
            );
        }
    }
}
