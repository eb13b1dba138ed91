//! TCP connections whose ends have proved to each other that they belong to one communicator.

pub(crate) mod handshake;
mod knock;
mod network;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use allhands_core::{Error, Result, lock};
use allhands_sys::machine::{self, Interface};
use rustix::event::{EventfdFlags, Timespec, epoll};
use rustix::net::{SendFlags, Shutdown};

use self::handshake::{Handshake, Step};
pub use self::knock::{Knock, knock};
pub use self::network::Network;
use crate::{Secret, Uninherited};

/// A rank whose place a stranger takes knocks again.
const MOST_STRANGERS: usize = 64;
const STRANGER_PATIENCE: Duration = Duration::from_secs(10);
/// A first message may be a replayed one, so even those that have sent it cannot stay for good.
const GUEST_PATIENCE: Duration = Duration::from_secs(60);
const MOST_GUESTS: usize = 4096;
/// So that a flood of connections cannot keep the door from those that it has.
const ACCEPTS_AT_ONCE: usize = MOST_STRANGERS / 2;
/// The token of the listener and of the bell. Guests count from 1.
const OWN: u64 = 0;

/// A listener that hands out only connections that know its secret and its identity.
pub struct Door {
    secret: Secret,
    identity: u64,
    addresses: Vec<Interface>,
    listener: Uninherited<TcpListener>,
    poller: OwnedFd,
    bell: OwnedFd,
    /// In the order of their arrival.
    guests: Mutex<BTreeMap<u64, Guest>>,
}

struct Guest {
    stream: TcpStream,
    handshake: Handshake,
    since: Instant,
}

impl Door {
    /// Listens on `network`. Doors that share a secret must differ in `identity`.
    pub fn open(secret: &Secret, identity: u64, network: &Network) -> Result<Self> {
        let (listener, addresses) = network.listen()?;
        let watched = || {
            let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let bell = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            watch(&poller, &listener, OWN)?;
            watch(&poller, &bell, OWN).map(|()| (poller, bell))
        };
        let (poller, bell) = watched().map_err(|error| Error::system("watch a socket", error))?;
        machine::make_room_beyond(&bell);
        let (secret, listener, guests) = (*secret, Uninherited::new(listener), Mutex::default());
        Ok(Self { secret, identity, addresses, listener, poller, bell, guests })
    }

    /// Where to [`knock`], best first.
    pub fn addresses(&self) -> &[Interface] {
        &self.addresses
    }

    /// Waits up to `patience` for something to do, and returns the connections that have proved
    /// themselves, maybe none. They do not block. It fails if the process is out of descriptors.
    pub fn admit(&self, patience: Duration) -> Result<Vec<TcpStream>> {
        let mut events = Vec::with_capacity(2 * MOST_STRANGERS);
        let (space, patience) =
            (rustix::buffer::spare_capacity(&mut events), Timespec::try_from(patience).ok());
        let _ = epoll::wait(&self.poller, space, patience.as_ref());
        let (guests, mut admitted) = (&mut *lock(&self.guests), Vec::new());
        let tokens = events.iter().map(|event| event.data.u64());
        for token in tokens.clone() {
            match guests.get_mut(&token).map(|guest| advance(&guest.stream, &mut guest.handshake)) {
                None | Some(Ok(false)) => {}
                Some(Ok(true)) => admitted.extend(self.release(guests, token)),
                Some(Err(_)) => drop(self.release(guests, token)),
            }
        }
        let mut accepted = Ok(());
        if tokens.into_iter().any(|token| token == OWN) {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
            accepted = self.accept(guests);
        }
        self.evict(guests);
        if admitted.is_empty() { accepted.map(|()| admitted) } else { Ok(admitted) }
    }

    /// Ends the current or the next wait of [`admit`](Self::admit), from any thread.
    pub fn wake(&self) {
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    fn accept(&self, guests: &mut BTreeMap<u64, Guest>) -> Result<()> {
        for _ in 0..ACCEPTS_AT_ONCE {
            let stream = match self.listener.accept() {
                Ok((stream, _)) => stream,
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    let stranger = guests.iter().find(|(_, guest)| {
                        guest.handshake.is_stranger() || guest.since.elapsed() > STRANGER_PATIENCE
                    });
                    let (&token, _) =
                        stranger.ok_or_else(|| Error::system("accept a rank", error))?;
                    self.release(guests, token);
                    continue;
                }
                Err(_) => break,
            };
            machine::make_room_beyond(&stream);
            let token = guests.last_key_value().map_or(OWN, |(token, _)| *token) + 1;
            if self.serves(&stream)
                && stream.set_nonblocking(true).and(stream.set_nodelay(true)).is_ok()
                && watch(&self.poller, &stream, token).is_ok()
            {
                let handshake = Handshake::of_door(&self.secret, self.identity, machine::random()?);
                guests.insert(token, Guest { stream, handshake, since: Instant::now() });
            }
        }
        Ok(())
    }

    /// One listener may serve several interfaces, and then hears those that are left out too.
    fn serves(&self, stream: &TcpStream) -> bool {
        stream.local_addr().map(|local| local.ip().to_canonical()).is_ok_and(|ip| {
            let is_announced = |own: &Interface| own.address.ip() == ip;
            let is_wildcard = |own: &Interface| own.address.ip().is_unspecified();
            self.addresses.iter().any(|own| is_announced(own) || is_wildcard(own))
        })
    }

    fn evict(&self, guests: &mut BTreeMap<u64, Guest>) {
        let (mut strangers, mut evicted) = (0, Vec::new());
        for (newer, (&token, guest)) in guests.iter().rev().enumerate() {
            let is_stranger = guest.handshake.is_stranger();
            strangers += usize::from(is_stranger);
            let is_idle = strangers > MOST_STRANGERS || guest.since.elapsed() > STRANGER_PATIENCE;
            if is_stranger && is_idle
                || newer >= MOST_GUESTS
                || guest.since.elapsed() > GUEST_PATIENCE
            {
                evicted.push(token);
            }
        }
        evicted.into_iter().for_each(|token| drop(self.release(guests, token)));
    }

    fn release(&self, guests: &mut BTreeMap<u64, Guest>, token: u64) -> Option<TcpStream> {
        let Guest { stream, .. } = guests.remove(&token)?;
        let _ = epoll::delete(&self.poller, &stream);
        Some(stream)
    }
}

/// Readable when [`Door::admit`] has something to do.
impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Drop for Door {
    /// A child that is about to `exec` may hold the listener too, and keep the port in use.
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&*self.listener, Shutdown::Both);
    }
}

pub(crate) fn watch(poller: &OwnedFd, source: impl AsFd, token: u64) -> rustix::io::Result<()> {
    epoll::add(poller, source, epoll::EventData::new_u64(token), epoll::EventFlags::IN)
}

/// Reads what has come and answers it. Returns whether the other end has proved itself.
fn advance(mut stream: &TcpStream, handshake: &mut Handshake) -> io::Result<bool> {
    use io::ErrorKind::*;
    let mut bytes = vec![0; handshake.wanted()];
    let length = match stream.read(&mut bytes) {
        Ok(0) => return Err(UnexpectedEof.into()),
        Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => return Ok(false),
        read => read?,
    };
    match handshake.receive(&bytes[..length]) {
        Step::Continue(reply) => say(stream, &reply).map(|()| false),
        Step::Accept(reply) => say(stream, &reply).map(|()| true),
        Step::Refuse(reply) => {
            let _ = say(stream, &reply);
            Err(io::Error::new(InvalidData, "what listens there does not share our secret"))
        }
    }
}

/// A new socket's buffer always has room for a whole handshake.
fn say(stream: &TcpStream, bytes: &[u8]) -> io::Result<()> {
    match bytes.is_empty() || rustix::net::send(stream, bytes, SendFlags::NOSIGNAL)? == bytes.len()
    {
        true => Ok(()),
        false => Err(io::ErrorKind::WriteZero.into()),
    }
}
