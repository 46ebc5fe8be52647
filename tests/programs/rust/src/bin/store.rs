//! A benchmark of sled: two threads insert, read, scan and remove for five seconds.

use std::hint::black_box;
use std::time::{Duration, Instant};

fn exercise(db: &sled::Db, mut random: u64) -> sled::Result<()> {
    let end = Instant::now() + Duration::from_secs(5);
    while Instant::now() < end {
        random = random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        let key = (random >> 48).to_be_bytes();
        match (random >> 32) % 8 {
            0..4 => drop(db.insert(key, vec![1; (random >> 20) as usize % 1500])?),
            4..6 => drop(black_box(db.get(key)?)),
            6 => drop(black_box(db.range(key..).take(10).collect::<Vec<_>>())),
            _ => drop(db.remove(key)?),
        }
    }
    Ok(())
}

fn main() -> sled::Result<()> {
    let db = &sled::Config::new().temporary(true).open()?;
    fixture::ready();
    std::thread::scope(|scope| {
        for seed in 0..2 {
            scope.spawn(move || exercise(db, seed).unwrap());
        }
    });
    fixture::done();
    Ok(())
}
