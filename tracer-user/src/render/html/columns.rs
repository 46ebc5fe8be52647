//! Packs the page's long lists of numbers, which would be several times larger as JSON.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::encoding::encode_varint;
use serde::Serialize;

/// The position of a list among those of its [`Columns`].
#[derive(Clone, Copy, Serialize)]
pub struct Column(u32);

/// Each list is its length, its largest element and its elements, all as varints.
#[derive(Default)]
pub struct Columns {
    bytes: Vec<u8>,
    count: u32,
}

impl Columns {
    pub fn add<N: Into<u64>>(&mut self, numbers: impl IntoIterator<Item = N>) -> Column {
        let (mut body, mut length, mut largest) = (Vec::new(), 0, 0);
        for number in numbers {
            let number = number.into();
            encode_varint(number, &mut body);
            length += 1;
            largest = largest.max(number);
        }
        encode_varint(length, &mut self.bytes);
        encode_varint(largest, &mut self.bytes);
        self.bytes.append(&mut body);
        self.count += 1;
        Column(self.count - 1)
    }

    pub fn compress(self) -> io::Result<Vec<u8>> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&self.bytes)?;
        encoder.finish()
    }
}
