//! A rank's helper thread. It maps the buffers that peers export and attends to the executor, so
//! that neither depends on what the rank's own thread is doing.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use allhands_core::Result;
use allhands_sys::{Address, Letter, Mailbox};
use serde::{Deserialize, Serialize};

use crate::Membership;
use crate::wire::encode;

const TICK: Duration = Duration::from_millis(50);
const IMPORT_PATIENCE: Duration = Duration::from_secs(3);

/// What an executor does on its rank's helper thread.
pub trait Attendant: Send + Sync {
    /// Maps the buffer that `owner` calls `key`, and returns where.
    fn import(
        &self,
        owner: usize,
        key: u64,
        handle: &[u8],
        descriptor: Option<OwnedFd>,
    ) -> Result<usize>;

    /// Unmaps it. It may never have been imported.
    fn forget(&self, owner: usize, key: u64);

    /// Runs regularly.
    fn tick(&self) {}
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Envelope {
    from: usize,
    body: Body,
}

#[derive(Serialize, Deserialize)]
enum Body {
    Import { key: u64, handle: Vec<u8>, reply_to: Address },
    Imported(Option<usize>),
    Forget(Vec<u64>),
}

/// The running thread. Dropping it ends the thread.
pub struct Agent {
    membership: Arc<Membership>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Agent {
    /// Starts the thread. The mailbox is its own from now on.
    pub fn start(membership: &Arc<Membership>, attendant: Arc<dyn Attendant>) -> Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let (served, stopped) = (Arc::clone(membership), Arc::clone(&stop));
        let thread = crate::spawn("allhands-agent", move || {
            let mut last_tick = Instant::now();
            while !stopped.load(Ordering::Acquire) {
                if let Some(letter) = served.mailbox.receive(TICK) {
                    served.answer(letter, &*attendant);
                }
                if last_tick.elapsed() >= TICK {
                    last_tick = Instant::now();
                    attendant.tick();
                    // Setting the flag is all that some aborts do.
                    if served.is_aborted() {
                        served.leave();
                    }
                }
            }
        })?;
        Ok(Self { membership: Arc::clone(membership), stop, thread: Some(thread) })
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Release);
        self.membership.mailbox.close();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Membership {
    /// The most keys that one [`withdraw`](Self::withdraw) takes.
    pub const WITHDRAWALS: usize = 40;

    /// Asks this machine's other processes to map a buffer. Returns where each local rank did, by
    /// its local index, or `None` unless all did; ranks of this process get 0.
    pub fn export(
        &self,
        key: u64,
        handle: &[u8],
        descriptor: Option<BorrowedFd<'_>>,
    ) -> Option<Vec<usize>> {
        let replies = Mailbox::open().ok()?;
        let request =
            self.seal(Body::Import { key, handle: handle.into(), reply_to: replies.address() });
        let deadline = Instant::now() + IMPORT_PATIENCE;
        // One at a time: a mailbox may hold as few as ten letters.
        let ask = |peer: usize| {
            if self.is_sibling(peer) {
                return Some(0);
            }
            replies.send(self.cards()[peer].mailbox, &request, descriptor).ok()?;
            while Instant::now() < deadline && !self.is_gone(peer) && self.check().is_ok() {
                let reply = replies.receive(TICK).and_then(|letter| self.open(&letter));
                if let Some(Envelope { body: Body::Imported(address), .. }) = reply {
                    return address;
                }
            }
            None
        };
        let addresses: Option<_> = self.machines().local().iter().copied().map(ask).collect();
        if addresses.is_none() {
            self.withdraw(&[key]);
        }
        addresses
    }

    /// Tells the ranks of other processes to unmap buffers. It does not wait for them.
    pub fn withdraw(&self, keys: &[u64]) {
        if keys.is_empty() {
            return;
        }
        let request = self.seal(Body::Forget(keys.into()));
        for peer in self
            .machines()
            .local()
            .iter()
            .copied()
            .filter(|&peer| !self.is_sibling(peer) && !self.is_gone(peer))
        {
            let _ = self.mailbox.send(self.cards()[peer].mailbox, &request, None);
        }
    }

    fn answer(&self, letter: Letter, attendant: &dyn Attendant) {
        let Some(Envelope { from, body, .. }) = self.open(&letter) else { return };
        match body {
            Body::Import { key, handle, reply_to } => {
                let imported = attendant.import(from, key, &handle, letter.descriptor);
                if let Err(error) = &imported {
                    allhands_log::info!(Reg, "REG: cannot map a buffer of rank {from}: {error}");
                }
                let _ =
                    self.mailbox.send(reply_to, &self.seal(Body::Imported(imported.ok())), None);
            }
            Body::Forget(keys) => keys.into_iter().for_each(|key| attendant.forget(from, key)),
            Body::Imported(_) => {}
        }
    }

    fn seal(&self, body: Body) -> Vec<u8> {
        [&self.password.to_le_bytes()[..], &encode(&Envelope { from: self.rank(), body })].concat()
    }

    /// Any user of the machine can send letters, so nothing is decoded without the password.
    fn open(&self, letter: &Letter) -> Option<Envelope> {
        let (password, rest) = letter.bytes.split_first_chunk()?;
        let rest = (u128::from_le_bytes(*password) == self.password).then_some(rest)?;
        let envelope: Envelope = postcard::from_bytes(rest).ok()?;
        (envelope.from < self.ranks() && self.machines().is_local(envelope.from))
            .then_some(envelope)
    }
}
