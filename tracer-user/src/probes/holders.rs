//! The watchdog's threads, each of which holds one link.
//!
//! Closing a link takes its breakpoints out at once, and then waits some 100 ms for grace periods.
//! With a thread and a table of descriptors for each, no link waits for another, even at our death.
//!
//! A fatal signal makes a close that is under way fail, and the kernel then leaves its breakpoints in
//! the target for good. So nothing may end the watchdog while a link is being closed.

use super::links::Sites;
use crate::process::procfs;
use crate::sys;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

const STACK_BYTES: usize = 64 << 10;
/// How often to check, at first, whether a link's breakpoints are gone.
const POLL_GAP: Duration = Duration::from_micros(60);

pub struct Holder {
    /// What to arm in which process, and then `None` to disarm it.
    orders: Sender<Option<(Arc<Sites>, u32)>>,
    /// One for each order.
    results: Receiver<io::Result<()>>,
    tid: u32,
}

impl Holder {
    fn spawn() -> io::Result<Holder> {
        let (orders, inbox) = mpsc::channel::<Option<(Arc<Sites>, u32)>>();
        let ((outbox, results), (introduce, introduction)) = (mpsc::channel(), mpsc::channel());
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
            sys::process::make_thread_urgent();
            // SAFETY: only sites and results pass through its channels.
            let apart = unsafe { sys::process::keep_descriptors_apart() };
            let _ = introduce.send(apart.map(|()| sys::process::thread_id()));
            let mut link = None;
            for order in inbox {
                let armed = order.map(|(sites, pid)| sites.arm(pid)).transpose();
                let _ = outbox.send(armed.map(|new| drop(std::mem::replace(&mut link, new))));
            }
        })?;
        Ok(Holder { orders, results, tid: introduction.recv().map_err(io::Error::other)?? })
    }

    fn is_done(&self) -> bool {
        !matches!(self.results.try_recv(), Err(TryRecvError::Empty))
    }

    /// The lock that keeps forks away may take a grace period too, before the breakpoints go.
    fn awaits_grace_period(&self) -> bool {
        let place = |file| procfs::read(format!("/proc/{}/{file}", self.tid)).unwrap_or_default();
        place("wchan").contains("rcu") && !place("stack").contains("rcu_sync_enter")
    }
}

#[derive(Default)]
pub struct Holders {
    idle: Vec<Holder>,
    closing: Vec<Holder>,
    sites: BTreeMap<u32, Arc<Sites>>,
}

impl Holders {
    pub fn arm(&mut self, id: u32, pid: u32) -> io::Result<Holder> {
        let sites = match self.sites.get(&id) {
            Some(sites) => sites.clone(),
            None => Arc::new(Sites::of(std::os::unix::process::parent_id(), id)?),
        };
        self.sites.insert(id, sites.clone());
        self.idle.extend(self.closing.extract_if(.., |holder| holder.is_done()));
        let holder = self.idle.pop().map_or_else(Holder::spawn, Ok)?;
        holder.orders.send(Some((sites, pid))).map_err(|_| io::ErrorKind::BrokenPipe)?;
        match holder.results.recv().map_err(io::Error::other)? {
            Ok(()) => Ok(holder),
            Err(error) => {
                self.idle.push(holder);
                Err(error)
            }
        }
    }

    /// Returns once their breakpoints are gone.
    pub fn disarm(&mut self, mut holders: Vec<Holder>) {
        holders.retain(|holder| holder.orders.send(None).is_ok());
        let began = Instant::now();
        while !holders.is_empty() {
            std::thread::sleep(POLL_GAP.max(began.elapsed() / 8));
            self.idle.extend(holders.extract_if(.., |holder| holder.is_done()));
            self.closing.extend(holders.extract_if(.., |holder| holder.awaits_grace_period()));
        }
    }

    /// Returns once every link is closed, grace periods and all.
    pub fn close(self, mut holders: Vec<Holder>) {
        holders.retain(|holder| holder.orders.send(None).is_ok());
        holders.iter().chain(&self.closing).for_each(|holder| drop(holder.results.recv()));
    }
}
