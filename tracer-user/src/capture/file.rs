//! The capture file: a header, then the capture as JSON in one zstd frame.
//!
//! The header has the shape of a skippable zstd frame, so `zstd -dc` prints the JSON.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use anyhow::anyhow;
use serde::{Deserialize, Deserializer};

use super::Capture;
use super::validate::validate;

/// Skippable frame 0xA, the 12 bytes that it holds, and the first 8 of those.
pub(super) const MAGIC: &[u8; 16] = b"\x5a\x2a\x4d\x18\x0c\0\0\0STALLCAP";
pub(super) const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
/// How other packed files begin, and what unpacks them.
const PACKERS: &[(&[u8], &str)] = &[
    (b"\xfd7zXZ\0", "unxz"),
    (b"BZh", "bunzip2"),
    (b"\x28\xb5\x2f\xfd", "unzstd"),
    (b"\x04\x22\x4d\x18", "unlz4"),
    (b"PK\x03\x04", "unzip"),
    (GZIP_MAGIC, "gunzip"),
];
/// A tar archive has its mark this far in.
const TAR_MAGIC_AT: usize = 257;
const HEAD_BYTES: u64 = 512;
const FORMAT: u32 = 1;
/// The fastest, since the CPU may be one that the target wants.
const LEVEL: i32 = 1;
const MAX_BODY_BYTES: u64 = 4 << 30;
const SPARE_BYTES: u64 = 32 << 20;
const MAX_MEAN_RECORD_BYTES: u64 = 4096;
const PIECE_BYTES: u64 = 1 << 20;

#[derive(Debug, PartialEq)]
pub(super) enum Fault {
    Empty,
    Foreign,
    Truncated,
    Newer(u32),
    Damaged(String),
    TooLarge,
}

pub fn write(capture: &Capture, out: &mut dyn Write) -> io::Result<()> {
    out.write_all(MAGIC)?;
    out.write_all(&FORMAT.to_le_bytes())?;
    let mut encoder = zstd::Encoder::new(out, LEVEL)?;
    encoder.include_checksum(true)?;
    let mut body = BufWriter::with_capacity(128 << 10, encoder);
    serde_json::to_writer(&mut body, capture)?;
    body.into_inner().map_err(io::IntoInnerError::into_error)?.finish()?.flush()
}

/// Reads a capture in which every id is in range and no sum of weights overflows. `-` is stdin.
pub fn read(path: &Path) -> anyhow::Result<Capture> {
    let name = if path == "-" { "standard input".as_ref() } else { path }.display();
    let bytes = load(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            anyhow!("{name} does not exist. Give the .stall file that `stalltrace record` wrote")
        }
        io::ErrorKind::PermissionDenied => anyhow!(
            "cannot read {name}: permission denied. A capture belongs to the user who recorded \
             it: run as that user, or with sudo"
        ),
        io::ErrorKind::IsADirectory => anyhow!("{name} is a directory. Give a .stall file"),
        io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidInput => {
            anyhow!("{name} is damaged or truncated (gzip: {error}). Copy or record it again")
        }
        _ => anyhow!("cannot read {name}: {error}"),
    })?;
    decode(&bytes).map_err(|fault| match fault {
        Fault::Empty => anyhow!("{name} is empty, not a capture. Copy or record it again"),
        Fault::Foreign => match unpacker(&bytes) {
            Some(program) => anyhow!(
                "{name} is not a stalltrace capture, but a packed file. Unpack it with `{program}`, \
                 and give the .stall file"
            ),
            None => anyhow!(
                "{name} is not a stalltrace capture. Give the .stall file that `stalltrace record` \
                 wrote"
            ),
        },
        Fault::Truncated => anyhow!(
            "{name} is truncated: it ends after {} bytes. Copy or record it again",
            bytes.len()
        ),
        Fault::Newer(format) => anyhow!(
            "{name} has capture format version {format}, and this stalltrace reads version \
             {FORMAT}. Use a newer stalltrace"
        ),
        Fault::Damaged(why) => anyhow!("{name} is damaged ({why}). Copy or record it again"),
        Fault::TooLarge => anyhow!(
            "{name} unpacks to more than a capture of its size can hold (4 GiB at most). \
             Record it again"
        ),
    })
}

pub fn is_capture(path: &Path) -> bool {
    let start = || File::open(path).and_then(|mut file| head(&mut file));
    path.is_file() && start().is_ok_and(|bytes| bytes.starts_with(MAGIC))
}

fn head(file: &mut dyn Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(HEAD_BYTES).read_to_end(&mut bytes).map(|_| bytes)
}

/// Stops after the head of a foreign file, which may be endless, as /dev/zero is.
fn load(path: &Path) -> io::Result<Vec<u8>> {
    let mut file: Box<dyn Read> = match path == "-" {
        true => Box::new(io::stdin()),
        false => Box::new(File::open(path)?),
    };
    let mut bytes = head(&mut file)?;
    if bytes.starts_with(GZIP_MAGIC) {
        return load_gzipped(bytes.as_slice().chain(file));
    }
    if bytes.starts_with(MAGIC) {
        file.take(MAX_BODY_BYTES).read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

/// A capture is packed already, so gzip gains next to nothing. What grows much is none, and is
/// not let fill the memory.
fn load_gzipped(file: impl Read) -> io::Result<Vec<u8>> {
    let mut gzip = flate2::read::MultiGzDecoder::new(file.take(MAX_BODY_BYTES));
    let mut bytes = head(&mut gzip)?;
    while bytes.starts_with(MAGIC) && gzip.by_ref().take(PIECE_BYTES).read_to_end(&mut bytes)? > 0 {
        let packed_bytes = MAX_BODY_BYTES - gzip.get_ref().limit();
        if bytes.len() as u64 > SPARE_BYTES + 2 * packed_bytes {
            let why = "it unpacks to more than a capture can";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
    }
    Ok(bytes)
}

fn unpacker(head: &[u8]) -> Option<&'static str> {
    let is_tar = head.get(TAR_MAGIC_AT..).is_some_and(|rest| rest.starts_with(b"ustar"));
    let packer = PACKERS.iter().find(|(magic, _)| head.starts_with(magic));
    packer.map(|(_, program)| *program).or(is_tar.then_some("tar -xf"))
}

pub(super) fn decode(bytes: &[u8]) -> Result<Capture, Fault> {
    let Some(rest) = bytes.strip_prefix(MAGIC) else {
        return Err(match bytes {
            [] => Fault::Empty,
            _ if MAGIC.starts_with(bytes) => Fault::Truncated,
            _ => Fault::Foreign,
        });
    };
    let (format, packed) = rest.split_first_chunk().ok_or(Fault::Truncated)?;
    match u32::from_le_bytes(*format) {
        FORMAT => {}
        0 => return Err(Fault::Damaged("format version 0".into())),
        newer => return Err(Fault::Newer(newer)),
    }
    let mut capture: Capture = serde_json::from_slice(&unpack(packed)?)
        .map_err(|error| Fault::Damaged(error.to_string().chars().take(200).collect()))?;
    if capture.slice_ns == 0 {
        capture.slice_ns = capture.duration_ns.max(1);
    }
    name_servers(&mut capture);
    validate(&capture).map_err(Fault::Damaged)?;
    Ok(capture)
}

/// The first release, which alone left out `cpus`, did not say which server a process runs.
fn name_servers(capture: &mut Capture) {
    for process in capture.processes.iter_mut().filter(|_| capture.cpus == 0) {
        let server = match process.name.as_str() {
            "postgres" | "postmaster" => "PostgreSQL",
            "mariadbd" => "MariaDB",
            "mysqld" => "MySQL",
            "redis-server" => "Redis",
            _ => continue,
        };
        process.server.get_or_insert(server.into());
    }
}

/// Real captures shrink about 20 times, spend a byte or more on each record, and have records of some
/// hundred bytes. The limits lie far beyond that, and keep a small file from asking for all the memory.
fn unpack(packed: &[u8]) -> Result<Vec<u8>, Fault> {
    let max_bytes = MAX_BODY_BYTES.min(SPARE_BYTES + 1000 * packed.len() as u64);
    let max_records = 500_000 + 16 * packed.len();
    let fault = |error: io::Error| match error.kind() {
        io::ErrorKind::UnexpectedEof => Fault::Truncated,
        _ => Fault::Damaged(error.to_string().to_lowercase()),
    };
    let mut decoder = zstd::Decoder::with_buffer(packed).map_err(fault)?.single_frame();
    let (mut body, mut records) = (Vec::new(), 0);
    loop {
        let start = body.len();
        if decoder.by_ref().take(PIECE_BYTES).read_to_end(&mut body).map_err(fault)? == 0 {
            return Ok(body);
        }
        records += memchr::memchr2_iter(b'{', b'[', &body[start..]).count();
        let filled_bytes = SPARE_BYTES + MAX_MEAN_RECORD_BYTES * records as u64;
        if body.len() as u64 > max_bytes.min(filled_bytes) || records > max_records {
            return Err(Fault::TooLarge);
        }
    }
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// JSON spells a share of nothing (NaN) as `null`, which must not cost the whole capture.
pub(super) fn number_or_zero<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or(0.0))
}
