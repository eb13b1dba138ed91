//! A rank's links to other machines, and the thread that keeps them up whatever the rank is doing.

use std::collections::{BTreeMap, BTreeSet};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use allhands_control::{Door, Meeting, Membership, Secret, knock, spawn};
use allhands_core::settings::Settings;
use allhands_core::{Error, Result, lock};
use allhands_log::{info, notice};
use allhands_sys::{Backoff, Confinement};
use allhands_wire::Ends;

use crate::handshake::{Conversation, Hello};
use crate::note::Content;
use crate::peer::{Chores, Made};
use crate::rail::Identity;
use crate::route::{Address, Way, routes};
use crate::{Boxes, Geometry, Peer, Port};

const TICK: Duration = Duration::from_millis(20);
/// A longer gap between ticks means that this process was stopped, which is no fault of a link.
const LONGEST_TICK: Duration = Duration::from_millis(100);
/// Attempts that are under way and young. An old one may be on a route that drops packets.
const MOST_DIALS: usize = 16;
const YOUNG: Duration = Duration::from_millis(500);
/// How long a rank that has failed or was aborted tries to deliver what it sent before.
const LAST_DELIVERY: Duration = Duration::from_millis(200);

/// A rank's way to other machines.
pub struct Uplink {
    /// The name of the [`Fabric`](crate::Fabric).
    pub fabric: String,
    /// This rank's ports on it; none for TCP.
    pub ports: Vec<Port>,
    /// The CPUs in whose memory buffers belong; none if any will do.
    pub cpus: Vec<usize>,
}

/// Makes the boxes for one peer, on any thread.
pub type Allocate = Box<dyn Fn() -> Result<Boxes> + Send + Sync>;

/// One rank's network. Dropping it closes all wires.
pub struct Network {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    membership: Arc<Membership>,
    uplink: Uplink,
    geometry: Geometry,
    allocate: Allocate,
    secret: Secret,
    door: Door,
    addresses: Vec<Address>,
    patience: Option<Duration>,
    peers: Mutex<BTreeMap<usize, Arc<Peer>>>,

    is_closing: AtomicBool,
}

impl Network {
    /// Opens this rank's door, and connects to nobody yet. All ranks call it together.
    pub fn start(
        meeting: &mut Meeting,
        membership: &Arc<Membership>,
        settings: &Settings,
        uplink: Uplink,
        geometry: Geometry,
        allocate: Allocate,
    ) -> Result<Self> {
        let secret = meeting.secret("data");
        let door = Door::open(&secret, meeting.rank() as u64, &meeting.network()?)?;
        if uplink.ports.is_empty() {
            let listed = door.addresses().iter().enumerate();
            let listed: String = listed
                .map(|(index, each)| format!(" [{index}]{}:{}", each.name, each.address.ip()))
                .collect();
            info!(Init, "NET/Socket : Using{listed}");
        }
        info!(Init, "Using network {}", uplink.fabric);
        let addresses = meeting.all_gather(&Address {
            interfaces: door
                .addresses()
                .iter()
                .map(|each| (each.clone(), megabits(&each.name)))
                .collect(),
            spares: uplink.ports.iter().map(|port| port.is_spare).collect(),
            labels: uplink.ports.iter().map(|port| port.nic.facts().label.clone()).collect(),
        })?;
        let shared = Arc::new(Shared {
            membership: Arc::clone(membership),
            uplink,
            geometry,
            allocate,
            secret,
            door,
            addresses,
            patience: Some(settings.dead_after).filter(|patience| !patience.is_zero()),
            peers: Mutex::default(),

            is_closing: AtomicBool::new(false),
        });
        let served = Arc::clone(&shared);
        Ok(Self { thread: Some(spawn("allhands-net", move || served.serve())?), shared })
    }

    /// The peer that is `rank`. The first call starts to connect it; its link can be used at once.
    pub fn peer(&self, rank: usize) -> Result<Arc<Peer>> {
        let peer = self.shared.peer(rank)?;
        self.shared.door.wake();
        Ok(peer)
    }

    /// Waits until the peers have all that was sent to them, which needs only their networks'
    /// threads; or for a short while, if the communicator has failed.
    pub fn deliver(&self) {
        let (membership, mut backoff, mut failed_at) =
            (&self.shared.membership, Backoff::new(true), None);
        for peer in self.shared.peers() {
            let is_settled = || {
                let mut link = peer.link();
                link.poll().is_err() || link.bond.is_over || link.bond.is_delivered()
            };
            if !is_settled() {
                peer.link().bond.announce(Content::Ping);
            }
            while !is_settled() && !membership.is_gone(peer.rank) {
                if membership.check().is_err()
                    && failed_at.get_or_insert_with(Instant::now).elapsed() > LAST_DELIVERY
                {
                    return;
                }
                backoff.pause();
            }
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, Ordering::Relaxed);
        self.shared.door.wake();
        let _ = self.thread.take().map(JoinHandle::join);
        self.shared.peers().iter().for_each(|peer| peer.link().bond.close());
    }
}

/// The speed of the interface called `name`, if it has one.
pub fn megabits(name: &str) -> Option<u64> {
    std::fs::read_to_string(format!("/sys/class/net/{name}/speed")).ok()?.trim().parse().ok()
}

impl Shared {
    fn peers(&self) -> Vec<Arc<Peer>> {
        lock(&self.peers).values().cloned().collect()
    }

    fn peer(&self, rank: usize) -> Result<Arc<Peer>> {
        if let Some(peer) = lock(&self.peers).get(&rank) {
            return Ok(Arc::clone(peer));
        }
        // Without the lock, as allocating on a GPU may take long.
        let (own, _confined) = (self.membership.rank(), Confinement::to(&self.uplink.cpus));
        let boxes = (self.allocate)()?;
        let routes = routes(&self.addresses[own], &self.addresses[rank], own < rank);
        let peer = Arc::new(Peer::new(rank, boxes, routes, self.geometry));
        Ok(Arc::clone(lock(&self.peers).entry(rank).or_insert(peer)))
    }

    fn serve(self: Arc<Self>) {
        let (mut last_tick, mut helpers) =
            (Instant::now(), Vec::<(JoinHandle<()>, Instant)>::new());
        while !self.is_closing.load(Ordering::Relaxed) {
            helpers.retain(|(helper, _)| !helper.is_finished());
            let young = helpers.iter().filter(|(_, since)| since.elapsed() < YOUNG).count();
            let mut room = MOST_DIALS.saturating_sub(young);
            let mut start = |work: Box<dyn FnOnce(&Self) + Send>| {
                let shared = Arc::clone(&self);
                match spawn("allhands-wire", move || work(&shared)) {
                    Ok(helper) => helpers.push((helper, Instant::now())),
                    Err(error) => drop(self.membership.raise(error)),
                }
            };
            match self.door.admit(TICK.saturating_sub(last_tick.elapsed())) {
                Ok(guests) => guests
                    .into_iter()
                    .for_each(|guest| start(Box::new(|shared| shared.answer(guest)))),
                Err(error) => {
                    self.membership.raise(error);
                    std::thread::sleep(TICK);
                }
            }
            let peers = self.peers();
            if last_tick.elapsed() >= TICK {
                let elapsed = std::mem::replace(&mut last_tick, Instant::now()).elapsed();
                peers.iter().for_each(|peer| self.tend(peer, elapsed.min(LONGEST_TICK)));
            }
            for peer in peers.iter().filter(|peer| self.keep_waiting(peer.rank).is_ok()) {
                for hello in peer.dials(self.membership.rank(), room) {
                    room -= 1;
                    let peer = Arc::clone(peer);
                    start(Box::new(move |shared| shared.dial(&peer, &hello)));
                }
            }
        }
        helpers.into_iter().for_each(|(helper, _)| drop(helper.join()));
    }

    fn tend(&self, peer: &Peer, elapsed: Duration) {
        static FAILED_PORTS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        let Chores { failovers, warning, failure } =
            peer.tick(elapsed, self.membership.is_gone(peer.rank), self.patience);
        let between = || {
            let host = &self.membership.cards()[peer.rank].host;
            format!("rank {} and rank {} on {host}", self.membership.rank(), peer.rank)
        };
        for (Identity { port, route, .. }, error) in failovers {
            // Either end may be at fault, and one port's failure can break several rails.
            let far = self.far_port(peer.rank, route);
            let to = far.map_or(String::new(), |far| format!(" (to {far})"));
            let far = far.map(|far| format!("{far} {}", self.membership.cards()[peer.rank].host));
            let text = format!(
                "{port} failed between {}{to}; no data is lost, and it is used again once it works: {error}",
                between()
            );
            let ends = far.into_iter().chain([port]);
            match ends.fold(true, |is_new, end| lock(&FAILED_PORTS).insert(end) & is_new) {
                true => notice("failover", &text),
                false => info!(Net, "NET: {text}"),
            }
        }
        if let Some(error) = warning {
            notice("connect", &format!("still trying to connect {}: {error}", between()));
        }
        if let Some(error) = failure {
            let error = error.within(format_args!("the link between {} failed", between()));
            self.membership.raise(error.about(peer.rank));
        }
    }

    fn far_port(&self, peer: usize, route: usize) -> Option<&String> {
        let (own, theirs) = (self.membership.rank(), &self.addresses[peer]);
        match routes(theirs, &self.addresses[own], peer < own).get(route)?.way {
            Way::Port(index) => theirs.labels.get(index),
            Way::Tcp(_) => None,
        }
    }

    /// A rank that was aborted goes on connecting, to deliver what it sent before.
    fn keep_waiting(&self, peer: usize) -> Result<()> {
        match self.is_closing.load(Ordering::Relaxed) || self.membership.is_gone(peer) {
            true => Err(Error::aborted()),
            false => Ok(()),
        }
    }

    fn dial(&self, peer: &Peer, hello: &Hello) {
        let (keep_waiting, mut id) = (|| self.keep_waiting(peer.rank), None);
        let doors = match &peer.routes[hello.route].way {
            Way::Tcp(addresses) => addresses.clone(),
            Way::Port(_) => self.addresses[peer.rank].doors(),
        };
        let mut attempt = || {
            let stream = knock(&doors, &self.secret, peer.rank as u64, &keep_waiting)?;
            let mut conversation = Conversation::new(stream, &keep_waiting)?;
            conversation.say(hello)?;
            id = conversation.hear()?;
            id.map(|_| self.make_wire(peer, hello.route, conversation)).transpose()
        };
        let outcome = attempt();
        peer.conclude(hello.route, id, outcome);

        self.door.wake();
    }

    /// What goes wrong before the peer is known is the peer's to report.
    fn answer(&self, stream: TcpStream) {
        let own = self.membership.rank();
        let anyone = || self.keep_waiting(own);
        let Ok(mut conversation) = Conversation::new(stream, &anyone) else { return };
        let Ok(hello) = conversation.hear::<Hello>() else { return };
        if hello.rank >= self.addresses.len() || self.membership.machines().is_local(hello.rank) {
            return;
        }
        let peer = match self.peer(hello.rank) {
            Ok(peer) => peer,
            Err(error) => return drop(self.membership.raise(error)),
        };
        let id = peer.answer(own, &hello);
        let said = conversation.say(&id);
        if id.is_some() {
            let outcome = said.and_then(|()| self.make_wire(&peer, hello.route, conversation));
            peer.conclude(hello.route, id, outcome.map(Some));
        }
    }

    fn make_wire(&self, peer: &Peer, route: usize, conversation: Conversation<'_>) -> Result<Made> {
        let ends = Ends { rank: self.membership.rank(), peer: peer.rank };
        let (port, wire) = match peer.routes[route].way {
            Way::Port(index) => {
                let nic = &*self.uplink.ports[index].nic;
                (nic.facts().label.clone(), conversation.wire_through(nic, ends, &peer.boxes))
            }
            Way::Tcp(_) => {
                let ip = conversation.stream().local_addr().ok().map(|own| own.ip().to_canonical());
                let interface =
                    self.door.addresses().iter().find(|each| Some(each.address.ip()) == ip);
                let name = interface.map_or("TCP", |interface| &interface.name);
                (name.to_owned(), conversation.into_tcp_wire(&peer.boxes))
            }
        };
        let wire = wire.map_err(|error| error.on_link(&port))?;
        let direct = if peer.boxes.are_on_gpu() { "/GDRDMA" } else { "" };
        info!(
            Init,
            "Channel {route:02}/0 : {} -> {} via NET/{}/{port}{direct}",
            ends.rank,
            ends.peer,
            self.uplink.fabric
        );
        Ok((port, wire))
    }
}
