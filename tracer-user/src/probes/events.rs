//! Reading the ring buffer, and the log of the kernel programs.

use crate::sys::link;
use anyhow::Result;
use aya::maps::{Map, MapData, RingBuf};
use aya_log::EbpfLogger;
use bytemuck::Pod;
use stalltrace_common::events::{
    Call, CpuSample, FileName, LongWait, Request, Stack, StackBytes, WaitSample, Wake, kind,
};

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

pub enum Event<'a> {
    /// With its code addresses, innermost first.
    Stack(&'a Stack, &'a [u64]),
    StackBytes(&'a StackBytes),
    FileName(&'a FileName),
    /// With its text.
    Request(&'a Request, &'a [u8]),
    LongWait(&'a LongWait),
    Wake(&'a Wake),
    WaitSample(&'a WaitSample),
    CpuSample(&'a CpuSample),
    Entry(&'a Call),
    Exit(&'a Call),
}

pub struct Events {
    ring: RingBuf<MapData>,
    logger: Option<EbpfLogger<Messages>>,
    messages: Messages,
}

impl Events {
    pub(super) fn new(ring: BorrowedFd) -> Result<Events> {
        let ring = Map::RingBuf(MapData::from_fd(ring.try_clone_to_owned()?)?);
        Ok(Events { ring: ring.try_into()?, logger: None, messages: Messages::default() })
    }

    /// All programs share one log, which is found through any that writes to it.
    pub(super) fn read_log_of(&mut self, program: BorrowedFd) -> Result<()> {
        let id = link::program_id(program)?;
        self.logger = Some(EbpfLogger::init_from_id_with_logger(id, self.messages.clone())?);
        Ok(())
    }

    /// Becomes readable when the ring is filling up.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }

    /// Hands over up to `most` events. True if that was all of them.
    pub fn read(&mut self, most: usize, mut visit: impl FnMut(Event)) -> bool {
        for _ in 0..most {
            let Some(bytes) = self.ring.next() else { return true };
            decode(&bytes).into_iter().for_each(&mut visit);
        }
        false
    }

    /// What the programs have logged since the last call.
    pub fn take_log(&mut self) -> Vec<String> {
        self.logger.iter_mut().for_each(EbpfLogger::flush);
        self.messages.0.lock().map(|mut all| std::mem::take(&mut *all)).unwrap_or_default()
    }
}

fn decode(bytes: &[u8]) -> Option<Event<'_>> {
    fn front<T: Pod>(bytes: &[u8]) -> Option<&T> {
        bytemuck::try_from_bytes(bytes.get(..size_of::<T>())?).ok()
    }
    Some(match *front::<u64>(bytes)? {
        kind::STACK => Event::Stack(
            front(bytes)?,
            bytemuck::try_cast_slice(&bytes[size_of::<Stack>()..]).ok()?,
        ),
        kind::STACK_BYTES => Event::StackBytes(front(bytes)?),
        kind::FILE_NAME => Event::FileName(front(bytes)?),
        kind::REQUEST => Event::Request(front(bytes)?, &bytes[size_of::<Request>()..]),
        kind::LONG_WAIT => Event::LongWait(front(bytes)?),
        kind::WAKE => Event::Wake(front(bytes)?),
        kind::WAIT_SAMPLE => Event::WaitSample(front(bytes)?),
        kind::CPU_SAMPLE => Event::CpuSample(front(bytes)?),
        kind::ENTRY => Event::Entry(front(bytes)?),
        kind::EXIT => Event::Exit(front(bytes)?),
        _ => return None,
    })
}

#[derive(Clone, Default)]
struct Messages(Arc<Mutex<Vec<String>>>);

impl log::Log for Messages {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        if let Ok(mut all) = self.0.lock() {
            all.push(record.args().to_string());
        }
    }

    fn flush(&self) {}
}
