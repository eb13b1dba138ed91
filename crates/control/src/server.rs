//! The sockets and the thread behind a [`Coordinator`].

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use allhands_core::{Error, Result, Signature};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::coordinator::{Action, ConnectionId, Coordinator, Event};
use crate::wire::{self, Connection};

const LINGER: Duration = Duration::from_secs(60);

struct Server {
    coordinator: Coordinator,
    listener: Option<TcpListener>,
    connections: BTreeMap<ConnectionId, Connection>,
    accepted: ConnectionId,
    events: VecDeque<Event>,
}

/// Starts serving at `address`, and returns it with its port filled in.
pub(crate) fn start(address: SocketAddr, token: u128) -> Result<SocketAddr> {
    let listen = || {
        let listener = TcpListener::bind(address)?;
        rustix::net::listen(&listener, Signature::MAX_RANKS as i32)?;
        listener.set_nonblocking(true)?;
        io::Result::Ok((listener.local_addr()?, listener))
    };
    let (bound, listener) =
        listen().map_err(|error| Error::system(format_args!("listen on {address}"), error))?;
    // A fixed port must be free for the next attempt.
    let linger = if address.port() == 0 { LINGER } else { Duration::ZERO };
    let server = Server {
        coordinator: Coordinator::new(token, linger),
        listener: Some(listener),
        connections: BTreeMap::new(),
        accepted: 0,
        events: VecDeque::new(),
    };
    crate::spawn("allhands-meet", move || server.run())?;
    Ok(bound)
}

impl Server {
    fn run(mut self) {
        while !self.coordinator.is_over(Instant::now())
            && (self.listener.is_some() || !self.connections.is_empty())
        {
            for id in self.wait_for_input() {
                self.read(id);
            }
            self.accept();
            while let Some(event) = self.events.pop_front() {
                let action = self.coordinator.handle(event, Instant::now());
                // Before any rank hears back, so that it may at once meet again on the same port.
                if !self.coordinator.is_admitting(Instant::now()) {
                    self.stop_listening();
                }
                action.into_iter().for_each(|action| self.perform(action));
            }
        }
        self.stop_listening();
    }

    fn wait_for_input(&self) -> Vec<ConnectionId> {
        let streams =
            self.connections.values().map(|each| PollFd::new(&each.stream, PollFlags::IN));
        let listener = self.listener.iter().map(|listener| PollFd::new(listener, PollFlags::IN));
        let mut polled: Vec<_> = streams.chain(listener).collect();
        let _ = rustix::event::poll(&mut polled, Some(&Timespec { tv_sec: 1, tv_nsec: 0 }));
        let ready =
            self.connections.keys().zip(&polled).filter(|(_, each)| !each.revents().is_empty());
        ready.map(|(id, _)| *id).collect()
    }

    fn accept(&mut self) {
        use io::ErrorKind::*;
        while let Some(listener) = &self.listener {
            match listener.accept().and_then(|(stream, _)| Connection::new(stream)) {
                Ok(connection) => {
                    self.accepted += 1;
                    self.connections.insert(self.accepted, connection);
                }
                Err(error)
                    if matches!(error.kind(), WouldBlock | ConnectionAborted | Interrupted) =>
                {
                    return;
                }
                Err(error) => {
                    let error = Error::system("accept a rank", error);
                    // Ranks that have yet to come will only find the port closed.
                    allhands_log::notice("rendezvous", &error.to_string());
                    self.events.push_back(Event::Broken(error));
                    self.stop_listening();
                }
            }
        }
    }

    fn read(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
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
                let frame = wire::frame(&message);
                for id in ids {
                    if self.connections.get_mut(&id).is_some_and(|each| each.send(&frame).is_err())
                    {
                        self.close(id);
                    }
                }
            }
        }
    }

    fn close(&mut self, id: ConnectionId) {
        self.connections.remove(&id);
        self.events.push_back(Event::Closed(id));
    }

    /// Shuts the listener down first, because a forked child may hold it too.
    fn stop_listening(&mut self) {
        if let Some(listener) = self.listener.take() {
            let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
        }
    }
}
