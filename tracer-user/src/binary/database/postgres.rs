use crate::binary::ElfAddress;
pub struct Postgres {
    pub wait_event_pointer: ElfAddress,
}
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PostgresWait {
    LwLock { name: String, single: bool },
    Lock(String),
    Io,
    Client,
    Idle,
    Other,
}
impl Postgres {
    pub fn wait_event(&self, _info: u32) -> Option<PostgresWait> {
        None
    }
}
