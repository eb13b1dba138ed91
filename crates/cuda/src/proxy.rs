//! Carries the kernels' messages to and from other machines.
//!
//! Its thread makes no CUDA call, so it goes on while the program waits for the GPU inside the
//! driver; and it knows no plan, so it serves graphs as it serves launches.

use std::collections::BTreeMap;
use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use allhands_control::{Meeting, Membership, spawn};
use allhands_core::settings::Settings;
use allhands_core::{Result, lock};
use allhands_net::{DEPTH, Geometry, Label, Link, Network, Peer, Uplink};
use allhands_sys::Confinement;

use crate::abi::{Gate, Remote};
use crate::boxes::{self, Reached};
use crate::memory::PinnedMemory;
use crate::reaper::Buried;
use crate::resources::Resources;

/// Nothing tells the thread that a kernel has started, so it looks often for a long time.
const SPIN_FOR: Duration = Duration::from_millis(10);
const DOZE_FOR: Duration = Duration::from_secs(10);
const DOZE: Duration = Duration::from_micros(20);
const SLEEP: Duration = Duration::from_millis(1);

pub(crate) struct Proxy {
    resources: Arc<Resources>,
    geometry: Geometry,
    cpus: Vec<usize>,
    shared: Arc<Shared>,
    /// By rank: where kernels see its gates, its outbox and its inbox.
    opened: Mutex<BTreeMap<usize, [usize; 3]>>,
    thread: Option<JoinHandle<()>>,
    network: Network,
}

struct Shared {
    membership: Arc<Membership>,
    /// Relays on their way to the thread.
    fresh: Mutex<Vec<Relay>>,
    /// Counts the thread's sweeps.
    sweeps: AtomicU64,
    is_closing: AtomicBool,
}

/// Joins one peer's gates to its link.
struct Relay {
    peer: Arc<Peer>,
    gates: Arc<Buried<PinnedMemory>>,
    /// For each channel, how far the proxy has followed the kernel's counts.
    followed: Vec<Followed>,
}

#[derive(Clone, Copy, Default)]
struct Followed {
    sent: u32,
    consumed: u32,
}

impl Proxy {
    /// All ranks call it together.
    pub(crate) fn start(
        meeting: &mut Meeting,
        membership: &Arc<Membership>,
        settings: &Settings,
        resources: &Arc<Resources>,
        mut uplink: Uplink,
    ) -> Result<Self> {
        let (gpu, geometry) = (resources.gpu, resources.layout.geometry());
        let allocate =
            boxes::allocator(gpu, &mut uplink.ports, meeting.rank(), settings, geometry)?;
        let cpus = uplink.cpus.clone();
        let network = Network::start(meeting, membership, settings, uplink, geometry, allocate)?;
        let shared = Arc::new(Shared {
            membership: Arc::clone(membership),

            fresh: Mutex::default(),
            sweeps: 0.into(),
            is_closing: false.into(),
        });
        let served = Arc::clone(&shared);
        let thread = Some(spawn("allhands-proxy", move || served.serve())?);
        Ok(Self {
            resources: Arc::clone(resources),
            geometry,
            cpus,
            shared,
            opened: Mutex::default(),
            thread,
            network,
        })
    }

    /// How kernels send to `rank`, or receive from it, from `channel` on. The first call for a rank
    /// allocates, and starts to connect it.
    pub(crate) fn remote(&self, rank: usize, channel: usize, sends: bool) -> Result<Remote> {
        let mut opened = lock(&self.opened);
        let [gates, outbox, inbox] = match opened.get(&rank) {
            Some(known) => *known,
            None => *opened.entry(rank).or_insert(self.open(rank)?),
        };
        let slots = if sends { outbox } else { inbox } + channel * DEPTH * self.geometry.capacity;
        Ok(Remote { gate: gates + channel * size_of::<Gate>(), slots })
    }

    fn open(&self, rank: usize) -> Result<[usize; 3]> {
        let (peer, _confined) = (self.network.peer(rank)?, Confinement::to(&self.cpus));
        let gates =
            PinnedMemory::zeroed(self.resources.gpu, self.geometry.channels * size_of::<Gate>())?;
        let gates = Arc::new(Buried::new(gates));
        let outbox = Reached::new(self.resources.gpu, &peer.boxes().outbox)?;
        let inbox = Reached::new(self.resources.gpu, &peer.boxes().inbox)?;
        let addresses = [gates.address, outbox.address, inbox.address];
        let followed = vec![Followed::default(); self.geometry.channels];
        lock(&self.resources.holds).push(Box::new((Arc::clone(&gates), outbox, inbox)));
        lock(&self.shared.fresh).push(Relay { peer, gates, followed });
        Ok(addresses)
    }

    /// Waits until other machines have all that kernels which have ended sent them.
    pub(crate) fn deliver(&self) {
        // The sweep under way may have passed a gate already.
        let enough = self.shared.sweeps.load(Acquire) + 2;
        while self.shared.sweeps.load(Acquire) < enough
            && self.thread.as_ref().is_some_and(|it| !it.is_finished())
        {
            thread::sleep(DOZE);
        }
        self.network.deliver();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn serve(&self) {
        let (mut relays, mut last_news) = (Vec::<Relay>::new(), Instant::now());
        while !self.is_closing.load(Relaxed) {
            relays.append(&mut lock(&self.fresh));
            let mut has_news = false;
            for relay in &mut relays {
                match relay.sweep() {
                    Ok(news) => has_news |= news,
                    Err(error) => {
                        return drop(self.membership.raise(error.about(relay.peer.rank())));
                    }
                }
            }
            self.sweeps.fetch_add(1, Release);
            match last_news.elapsed() {
                _ if has_news => last_news = Instant::now(),
                // Launchers often bind a process to one core, which the program's own thread needs too.
                idle if idle < SPIN_FOR => thread::yield_now(),
                idle => thread::sleep(if idle < DOZE_FOR { DOZE } else { SLEEP }),
            }
        }
    }
}

impl Relay {
    /// Returns whether anything is moving.
    fn sweep(&mut self) -> Result<bool> {
        // SAFETY: the memory holds a gate for each channel, and a gate is all atomics.
        let gates = unsafe {
            slice::from_raw_parts(self.gates.on_host as *const Gate, self.followed.len())
        };
        // Asked first: a kernel that sees `gone` must also see the last messages.
        let (is_lost, mut link) = (self.peer.is_lost(), self.peer.link());
        let mut has_news = link.poll()? || !link.is_flushed();
        for (channel, (gate, followed)) in gates.iter().zip(&mut self.followed).enumerate() {
            has_news |= inward(gate, *followed, &link, channel);
            has_news |= outward(gate, followed, &mut link, channel);
            if is_lost {
                gate.by_proxy.gone.store(1, Release);
            }
        }
        Ok(has_news && !is_lost)
    }
}

/// Tells the kernel what has come.
fn inward(gate: &Gate, followed: Followed, link: &Link, channel: usize) -> bool {
    let (before, credited) = (gate.by_proxy.arrived.load(Relaxed), link.credited(channel));
    let mut arrived = before;
    while let Some((_, label)) =
        link.arrived(channel, arrived.wrapping_sub(followed.consumed) as usize)
    {
        let words = gate.incoming[arrived as usize % DEPTH].iter();
        words
            .zip([label.signature, label.factor, label.number])
            .for_each(|(word, value)| word.store(value, Relaxed));
        arrived = arrived.wrapping_add(1);
    }
    // Stored only when they change, as the kernel polls this line across PCIe.
    let has_news = arrived != before || credited != gate.by_proxy.credited.load(Relaxed);
    if has_news {
        gate.by_proxy.arrived.store(arrived, Release);
        gate.by_proxy.credited.store(credited, Release);
    }
    has_news
}

/// Tells the peer what the kernel has done.
fn outward(gate: &Gate, followed: &mut Followed, link: &mut Link, channel: usize) -> bool {
    let [sent, consumed] =
        [&gate.by_kernel.sent, &gate.by_kernel.consumed].map(|count| count.load(Acquire));
    let has_news = (sent, consumed) != (followed.sent, followed.consumed);
    while followed.consumed != consumed {
        link.release(channel);
        followed.consumed = followed.consumed.wrapping_add(1);
    }
    while followed.sent != sent {
        let words = gate.outgoing[followed.sent as usize % DEPTH].each_ref();
        let [signature, factor, number, bytes] = words.map(|word| word.load(Relaxed));
        link.publish(channel, Label { signature, factor, number }, bytes as usize);
        followed.sent = followed.sent.wrapping_add(1);
    }
    has_news
}
