//! Numbers the shapes of statements. Once there are too many, a new one counts among the others
//! until it has taken more than the mean time, and then displaces the lightest.

use crate::capture::StatementId;
use crate::collect::cache::{Cache, hash};
use crate::collect::output::Output;
use crate::observation::{OTHER_STATEMENTS, Observation};
use rustc_hash::FxHashMap;

const MOST_SHAPES: usize = 5000;
/// An id is never used again, and costs some tens of bytes. Displacement by time uses at most
/// `MOST_SHAPES` of them while the total doubles.
const MOST_IDS: u32 = 200_000;

/// Stands for a shape, whether or not that has an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ShapeKey(u64);

struct Shape {
    text: String,
    weight_ns: u64,
}

#[derive(Default)]
pub struct Shapes {
    numbered: FxHashMap<ShapeKey, (StatementId, Shape)>,
    unnumbered: Cache<ShapeKey, Shape, { 2 * MOST_SHAPES }>,
    /// The id of all that have none of their own.
    others: Option<StatementId>,
    ids: u32,
    total_ns: u64,
}

impl Shapes {
    pub fn add(&mut self, text: String, out: &mut Output) -> ShapeKey {
        let key = ShapeKey(hash(&text));
        if self.text(key).is_some() {
            return key;
        }
        let shape = Shape { text, weight_ns: 0 };
        if self.numbered.len() < MOST_SHAPES {
            let id = self.announce(&shape.text, out);
            self.numbered.insert(key, (id, shape));
            return key;
        }
        if self.others.is_none() {
            self.others = Some(self.announce(OTHER_STATEMENTS, out));
            out.warn(format!(
                "there were over {MOST_SHAPES} statements: the lightest are merged as {OTHER_STATEMENTS}"
            ));
        }
        self.unnumbered.entries.put(key, shape);
        key
    }

    pub fn id(&self, key: ShapeKey) -> Option<StatementId> {
        self.numbered.get(&key).map(|(id, _)| *id).or(self.others)
    }

    /// `None` if it has been forgotten.
    pub fn text(&mut self, key: ShapeKey) -> Option<&str> {
        Some(&self.shape(key)?.text)
    }

    /// Adds time that the statement took.
    pub fn weigh(&mut self, key: ShapeKey, time_ns: u64, out: &mut Output) {
        self.total_ns = self.total_ns.saturating_add(time_ns);
        if self.add_weight(key, time_ns) > self.total_ns / MOST_SHAPES as u64 {
            self.displace_lightest(key, out);
        }
    }

    /// For one that must be named however little it has run, with the time that makes it matter.
    pub fn favour(&mut self, key: ShapeKey, time_ns: u64, out: &mut Output) {
        self.add_weight(key, time_ns);
        self.displace_lightest(key, out);
    }

    fn shape(&mut self, key: ShapeKey) -> Option<&mut Shape> {
        match self.numbered.get_mut(&key) {
            Some((_, shape)) => Some(shape),
            None => self.unnumbered.entries.get_mut(&key),
        }
    }

    fn add_weight(&mut self, key: ShapeKey, time_ns: u64) -> u64 {
        let Some(Shape { weight_ns, .. }) = self.shape(key) else { return 0 };
        *weight_ns = weight_ns.saturating_add(time_ns);
        *weight_ns
    }

    fn displace_lightest(&mut self, key: ShapeKey, out: &mut Output) -> Option<()> {
        let shape = (self.ids < MOST_IDS).then(|| self.unnumbered.entries.pop(&key))??;
        let (&lightest, _) =
            self.numbered.iter().min_by_key(|(_, (id, own))| (own.weight_ns, *id))?;
        let (displaced, light) = self.numbered.remove(&lightest)?;
        out.push(Observation::Displaced(displaced));
        self.unnumbered.entries.put(lightest, light);
        let id = self.announce(&shape.text, out);
        self.numbered.insert(key, (id, shape));
        Some(())
    }

    fn announce(&mut self, text: &str, out: &mut Output) -> StatementId {
        out.push(Observation::Statement(text.into()));
        self.ids += 1;
        StatementId(self.ids - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heavy_shapes_keep_their_ids_among_any_number_of_light_ones() {
        let (mut shapes, mut out) = (Shapes::default(), Output::default());
        let mut run = |shapes: &mut Shapes, text: String, time_ns| {
            let key = shapes.add(text, &mut out);
            shapes.weigh(key, time_ns, &mut out);
            key
        };
        let early = run(&mut shapes, "early".into(), 1_000_000);
        let early_id = shapes.id(early);
        let light: Vec<_> = (0..30_000).map(|n| run(&mut shapes, n.to_string(), 100)).collect();
        let late = run(&mut shapes, "late".into(), 1_000_000);
        let frequent = (0..10).map(|_| run(&mut shapes, "frequent".into(), 200)).last().unwrap();
        let blocker = run(&mut shapes, "blocker".into(), 0);
        assert_eq!(shapes.id(blocker), shapes.others);
        shapes.favour(blocker, 500, &mut out);

        assert_eq!(shapes.id(early), early_id);
        let announced = out.pending.iter().filter_map(|observation| match observation {
            Observation::Statement(text) => Some(text.as_str()),
            _ => None,
        });
        let announced: Vec<_> = announced.collect();
        let text = |key| announced[shapes.id(key).unwrap().0 as usize];
        assert_eq!(
            [early, late, frequent, blocker, light[0], light[29_999]].map(text),
            ["early", "late", "frequent", "blocker", OTHER_STATEMENTS, OTHER_STATEMENTS]
        );
        assert_eq!((announced.len(), shapes.numbered.len()), (MOST_SHAPES + 4, MOST_SHAPES));
        let remembered = light.iter().filter(|key| shapes.text(**key).is_some()).count();
        assert!(remembered <= 3 * MOST_SHAPES, "{remembered}");
    }
}
