//! The sockets and the thread behind a [`Coordinator`].

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_core::Result;
use rustix::event::{PollFd, PollFlags};

use super::coordinator::{Action, ConnectionId, Coordinator, Event};
use super::{IDENTITY, ToCoordinator};
use crate::card::Process;
use crate::wire::{self, Connection, wait_for};
use crate::{Door, Network, Secret};

const TICK: Duration = Duration::from_millis(500);

struct Server {
    coordinator: Coordinator,
    door: Option<Door>,
    connections: BTreeMap<ConnectionId, Connection<ToCoordinator>>,
    /// Closed by ranks of this process, which [wait](super::client::Client::close) for us to hang up.
    parting: BTreeMap<ConnectionId, Connection<ToCoordinator>>,
    accepted: ConnectionId,
    events: VecDeque<Event>,
}

/// Starts serving, and returns where. After a failure it stays for `linger` to tell late ranks why.
pub(crate) fn start(
    network: &Network,
    secret: &Secret,
    linger: Duration,
) -> Result<Vec<SocketAddr>> {
    let door = Door::open(secret, IDENTITY, network)?;
    let addresses = door.addresses().iter().map(|each| each.address).collect();
    let server = Server {
        coordinator: Coordinator::new(Process::own(None)?, linger),
        door: Some(door),
        connections: BTreeMap::new(),
        parting: BTreeMap::new(),
        accepted: 0,
        events: VecDeque::new(),
    };
    crate::spawn("allhands-meet", move || server.run())?;
    Ok(addresses)
}

impl Server {
    fn run(mut self) {
        let mut next_tick = Instant::now() + TICK;
        while self.door.is_some() || !self.connections.is_empty() {
            let door = self.door.iter().map(|door| PollFd::new(door, PollFlags::IN));
            let sockets = self.connections.values().map(Connection::watched).chain(door);
            let ready = wait_for(sockets, next_tick.saturating_duration_since(Instant::now()));
            let ids = self.connections.keys().zip(ready).filter(|(_, is_ready)| *is_ready);
            for id in ids.map(|(id, _)| *id).collect::<Vec<_>>() {
                self.serve(id);
            }
            self.admit();
            if Instant::now() >= next_tick {
                next_tick = Instant::now() + TICK;
                self.events.push_back(Event::Tick);
            }
            while let Some(event) = self.events.pop_front() {
                let actions = self.coordinator.handle(event, Instant::now());
                // Before any rank hears back, so that it may at once meet again on the same port.
                if !self.coordinator.is_admitting(Instant::now()) {
                    self.door = None;
                }
                actions.into_iter().for_each(|action| self.perform(action));
            }
            self.parting.retain(|&id, _| self.coordinator.needs_process_of(id, Instant::now()));
        }
    }

    fn admit(&mut self) {
        match self.door.as_ref().map_or(Ok(Vec::new()), |door| door.admit(Duration::ZERO)) {
            Ok(streams) => {
                for stream in streams {
                    self.accepted += 1;
                    self.connections.insert(self.accepted, Connection::new(stream));
                }
            }
            Err(error) => {
                // Ranks that have yet to come will only find the port closed.
                allhands_log::notice("rendezvous", &error.to_string());
                self.events.push_back(Event::Broken(error));
                self.door = None;
            }
        }
    }

    fn serve(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.flush();
        let read = connection.fill().and_then(|_| {
            while let Some(message) = connection.take()? {
                self.events.push_back(Event::Message(id, message));
            }
            Ok(())
        });
        if read.is_err() {
            self.close(id);
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Close(id) => self.close(id),
            Action::Send(ids, message) => {
                let frame: Arc<[u8]> = wire::frame(&message).into();
                for id in ids {
                    self.connections.entry(id).and_modify(|each| each.send(Arc::clone(&frame)));
                }
            }
        }
    }

    fn close(&mut self, id: ConnectionId) {
        self.parting.extend(self.connections.remove_entry(&id));
        self.events.push_back(Event::Closed(id));
    }
}
