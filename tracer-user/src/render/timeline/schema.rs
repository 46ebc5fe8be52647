//! The part of Perfetto's trace format that we write.

use prost::Message;

/// Values of [`Packet::sequence_flags`].
pub const STATE_CLEARED: u32 = 1;
pub const NEEDS_STATE: u32 = 2;

/// Values of [`Event::kind`].
pub const BEGIN: u32 = 1;
pub const END: u32 = 2;
pub const INSTANT: u32 = 3;

/// Encoded traces concatenate into one, so each packet is written as a trace of its own.
#[derive(Message)]
pub struct Trace {
    #[prost(message, required, tag = "1")]
    pub packet: Packet,
}

#[derive(Message)]
pub struct Packet {
    #[prost(uint64, optional, tag = "8")]
    pub timestamp_ns: Option<u64>,
    #[prost(uint32, tag = "10")]
    pub sequence_id: u32,
    #[prost(message, optional, tag = "11")]
    pub event: Option<Event>,
    #[prost(message, optional, tag = "12")]
    pub interned: Option<Interned>,
    #[prost(uint32, tag = "13")]
    pub sequence_flags: u32,
    #[prost(message, optional, tag = "60")]
    pub track: Option<Track>,
}

#[derive(Message)]
pub struct Track {
    #[prost(uint64, tag = "1")]
    pub uuid: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, optional, tag = "3")]
    pub process: Option<Process>,
    #[prost(message, optional, tag = "4")]
    pub thread: Option<Thread>,
    #[prost(uint64, tag = "5")]
    pub parent_uuid: u64,
}

#[derive(Message)]
pub struct Process {
    #[prost(uint32, required, tag = "1")]
    pub pid: u32,
    #[prost(string, tag = "6")]
    pub name: String,
}

#[derive(Message)]
pub struct Thread {
    #[prost(uint32, required, tag = "1")]
    pub pid: u32,
    #[prost(uint32, required, tag = "2")]
    pub tid: u32,
    #[prost(string, tag = "5")]
    pub name: String,
}

#[derive(Message)]
pub struct Event {
    #[prost(message, repeated, tag = "4")]
    pub annotations: Vec<Annotation>,
    #[prost(uint32, tag = "9")]
    pub kind: u32,
    #[prost(uint64, tag = "11")]
    pub track_uuid: u64,
    #[prost(string, tag = "22")]
    pub category: String,
    #[prost(string, tag = "23")]
    pub name: String,
    #[prost(fixed64, optional, tag = "47")]
    pub starts_flow: Option<u64>,
    #[prost(fixed64, optional, tag = "48")]
    pub ends_flow: Option<u64>,
}

#[derive(Message)]
pub struct Annotation {
    #[prost(bool, tag = "2")]
    pub flag: bool,
    #[prost(string, tag = "10")]
    pub name: String,
    #[prost(uint64, tag = "17")]
    pub text_id: u64,
}

#[derive(Message)]
pub struct Interned {
    #[prost(message, required, tag = "29")]
    pub annotation_text: InternedText,
}

#[derive(Message)]
pub struct InternedText {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(string, tag = "2")]
    pub text: String,
}
