//! The sockets between a [`Node`](crate::node::Node) and its neighbours.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_core::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use serde::{Deserialize, Serialize};

use crate::door::{self, Door, Knock, Network};
use crate::node::message::Message;
use crate::node::{Event, overlay};
use crate::wire::{Connection, Inbound, frame, wait_for};
use crate::{Meeting, Secret};

/// Both ends may dial at once, and each must keep the connection that the other sends on.
const MOST_FOR_A_PEER: usize = 2;
/// How often sockets that the poller does not watch are tried.
const RETRY: Duration = Duration::from_millis(20);
/// The token of whatever is looked at on every turn. Connections count from 1.
pub(crate) const OTHER: u64 = 0;

#[derive(Serialize, Deserialize)]
pub(crate) enum Frame {
    /// The first from the rank that dialled.
    Hello(usize),
    Message(Message),
}

impl Inbound for Frame {
    const LONGEST: usize = 64 << 10;
}

struct Link {
    connection: Connection<Frame>,
    /// Once it is known.
    peer: Option<usize>,
}

pub(crate) struct Links {
    rank: usize,
    secret: Secret,
    door: Door,
    doors: Vec<Vec<SocketAddr>>,
    /// Readable when [`poll`](Self::poll) has something to do.
    pub(crate) poller: Arc<OwnedFd>,
    /// In the order of their making.
    links: BTreeMap<u64, Link>,
    made: u64,
    knocks: BTreeMap<usize, (Knock, Instant)>,
    /// An address at which each peer is known to have been.
    seen_at: BTreeMap<usize, SocketAddr>,
    outboxes: BTreeMap<usize, Vec<u8>>,
    /// The latest failure to dial or to accept.
    trouble: Option<Error>,
}

impl Links {
    /// Connects to the first neighbours. All ranks of `meeting` call it together.
    pub(crate) fn open(meeting: &mut Meeting) -> Result<Self> {
        let (rank, secret) = (meeting.rank(), meeting.secret("overlay"));
        // Ranks that can pass descriptors have one loopback interface.
        let network = match meeting.uses_files[..] {
            [false] => Network::at((Ipv4Addr::LOCALHOST, 0).into(), &meeting.settings),
            _ => meeting.network()?,
        };
        let door = Door::open(&secret, rank as u64, &network)?;
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)
            .and_then(|poller| door::watch(&poller, &door, OTHER).map(|()| Arc::new(poller)))
            .map_err(|error| Error::system("watch a socket", error))?;
        let addresses: Vec<_> = door.addresses().iter().map(|each| each.address).collect();
        let doors = meeting.all_gather(&addresses)?;
        let (links, knocks, seen_at, outboxes) = Default::default();
        let mut links = Self {
            rank,
            secret,
            door,
            doors,
            poller,
            links,
            made: 0,
            knocks,
            seen_at,
            outboxes,
            trouble: None,
        };

        let mut missing: BTreeSet<_> = overlay::first_neighbours(rank, links.doors.len());
        missing.range(rank..).for_each(|&peer| links.dial(peer));
        let mut vigil = meeting.vigil();
        while !missing.is_empty() {
            for event in links.poll() {
                if let Event::Linked(peer) = event {
                    missing.remove(&peer);
                }
            }
            meeting.listen(&mut vigil)?;
            if let Some(trouble) = links.trouble.take() {
                return Err(meeting.verdict_or(trouble));
            }
            if !missing.is_empty() {
                let own = [PollFd::new(&links.poller, PollFlags::IN), meeting.watched()];
                wait_for(
                    links.knocks.values().flat_map(|(knock, _)| knock.watched()).chain(own),
                    RETRY,
                );
            }
        }
        // Until all are linked, nobody may send what would be dropped above.
        meeting.barrier().map(|()| links)
    }

    pub(crate) fn wake(&self) {
        self.door.wake();
    }

    /// What to wait for before the next [`poll`](Self::poll), and for how long at most.
    pub(crate) fn next_wait(&self) -> (Option<Arc<OwnedFd>>, Duration) {
        // A handshake is over within moments, unless the peer is frozen or far.
        let knocks = self.knocks.values().map(|(_, since)| since.elapsed().max(RETRY / 20));
        let is_held_up =
            self.trouble.is_some() || self.links.values().any(|link| !link.connection.is_flushed());
        // A door that is out of descriptors stays ready.
        let poller = self.trouble.is_none().then(|| Arc::clone(&self.poller));
        (poller, knocks.chain(is_held_up.then_some(RETRY)).min().unwrap_or(Duration::MAX))
    }

    /// Does what needs no waiting.
    pub(crate) fn poll(&mut self) -> Vec<Event> {
        let (mut events, mut ready) = (Vec::new(), Vec::with_capacity(self.links.len() + 4));
        let space = rustix::buffer::spare_capacity(&mut ready);
        let _ = epoll::wait(&self.poller, space, Some(&Timespec::default()));
        // Also when it is not ready, so that it drops idle strangers.
        self.trouble = self
            .door
            .admit(Duration::ZERO)
            .map(|streams| streams.into_iter().for_each(|stream| _ = self.add(stream)))
            .err();
        for token in ready.iter().map(|event| event.data.u64()) {
            if let Err(error) = self.read(token, &mut events) {
                self.lose(token, &error, &mut events);
            }
        }
        // Last, since a rank that no longer listens may have said why.
        for (peer, (mut knock, since)) in std::mem::take(&mut self.knocks) {
            let error = match knock.poll() {
                Ok(Some(stream)) => {
                    self.greet(peer, stream, &mut events);
                    continue;
                }
                _ if knock.found_nobody(self.seen_at.get(&peer)) => {
                    events.push(Event::Refused(peer));
                    knock.failure()
                }
                Ok(None) => {
                    self.knocks.insert(peer, (knock, since));
                    continue;
                }
                Err(error) => error,
            };
            self.trouble =
                Some(error.within(format_args!("rank {peer} is out of reach")).about(peer));
        }
        events
    }

    pub(crate) fn dial(&mut self, peer: usize) {
        // Each try at a frozen rank would stay in its backlog.
        if !self.knocks.get(&peer).is_some_and(|(knock, _)| knock.is_connected()) {
            let addresses = self.doors[peer].iter().copied();
            let knock = Knock::new(addresses, &self.secret, peer as u64);
            self.knocks.insert(peer, (knock, Instant::now()));
        }
    }

    /// Leaves `message` for the next [`flush`](Self::flush).
    pub(crate) fn send(&mut self, peer: usize, message: Message) {
        self.outboxes.entry(peer).or_default().extend(frame(&Frame::Message(message)));
    }

    pub(crate) fn flush(&mut self) {
        // A peer's newest connection is the likeliest to work.
        for link in self.links.values_mut().rev() {
            match link.peer.and_then(|peer| self.outboxes.remove(&peer)) {
                Some(frames) => link.connection.send(frames),
                None => link.connection.flush(),
            }
        }
        self.outboxes.clear();
    }

    pub(crate) fn hang_up(&mut self, peer: usize) {
        self.flush();
        self.knocks.remove(&peer);
        self.tokens_of(peer).into_iter().for_each(|token| _ = self.remove(token));
    }

    fn add(&mut self, stream: TcpStream) -> Option<u64> {
        self.made += 1;
        door::watch(&self.poller, &stream, self.made).ok()?;
        self.links.insert(self.made, Link { connection: Connection::new(stream), peer: None });
        Some(self.made)
    }

    fn greet(&mut self, peer: usize, stream: TcpStream, events: &mut Vec<Event>) {
        if let Some(token) = self.add(stream) {
            let hello = frame(&Frame::Hello(self.rank));
            self.links.entry(token).and_modify(|link| link.connection.send(hello));
            self.identify(token, peer, events);
        }
    }

    fn identify(&mut self, token: u64, peer: usize, events: &mut Vec<Event>) {
        let Some(link) = self.links.get_mut(&token) else { return };
        link.peer = Some(peer);
        let ip = link.connection.stream.peer_addr().map(|address| address.ip().to_canonical()).ok();
        let door = self.doors[peer].iter().find(|door| Some(door.ip()) == ip);
        self.seen_at.extend(door.map(|door| (peer, *door)));
        let surplus = self.tokens_of(peer).into_iter().rev().skip(MOST_FOR_A_PEER);
        surplus.for_each(|token| _ = self.remove(token));
        events.push(Event::Linked(peer));
    }

    fn read(&mut self, token: u64, events: &mut Vec<Event>) -> io::Result<()> {
        self.links.get_mut(&token).map(|link| link.connection.fill()).transpose()?;
        while let Some(link) = self.links.get_mut(&token) {
            match (link.connection.take()?, link.peer) {
                (None, _) => break,
                (Some(Frame::Message(message)), Some(peer)) => {
                    events.push(Event::Received(peer, message))
                }
                (Some(Frame::Hello(peer)), None)
                    if peer < self.doors.len() && peer != self.rank =>
                {
                    self.identify(token, peer, events);
                }
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
        Ok(())
    }

    fn lose(&mut self, token: u64, error: &io::Error, events: &mut Vec<Event>) {
        use io::ErrorKind::*;
        let Some(peer) = self.remove(token) else { return };
        if !self.tokens_of(peer).is_empty() {
            events.push(Event::Linked(peer));
        } else if matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe) {
            // Any other end is the network's doing, and shows as silence.
            events.push(Event::Unlinked(peer));
        }
    }

    fn remove(&mut self, token: u64) -> Option<usize> {
        let link = self.links.remove(&token)?;
        let _ = epoll::delete(&self.poller, &link.connection);
        link.peer
    }

    fn tokens_of(&self, peer: usize) -> Vec<u64> {
        let links = self.links.iter().filter(|(_, link)| link.peer == Some(peer));
        links.map(|(token, _)| *token).collect()
    }
}
