//! Drives a rank's [`Node`]: a thread hands it what the sockets bring, and the rank's own threads
//! hand it what they find.
//!
//! The thread is not the [`Agent`](crate::Agent)'s, which may be stuck in a driver for minutes.

use std::path::PathBuf;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::time::{Duration, Instant};

use allhands_core::{Error, Result, lock};
use rustix::event::{PollFd, PollFlags};

use crate::flight::Flights;
use crate::links::Links;
use crate::node::message::{Departure, Fate};
use crate::node::{Action, Event, Node, Sample, TICK, Terms};
use crate::status::{Desk, Status};
use crate::wire::wait_for;
use crate::{ABORT_CHECK, FlightRecord, Meeting};

/// In [`Watch::departures`]. Any other value is one more than the collectives that a rank finished.
pub(crate) const PRESENT: u64 = 0;
const MAY_HAVE_FINISHED_ALL: u64 = u64::MAX;
/// How long a failure is held back for its flight record, since the process may then exit.
const DUMP_PATIENCE: Duration = Duration::from_millis(400);

pub(crate) struct Watch {
    /// Names the communicator, and is no secret.
    pub(crate) name: u64,
    pub(crate) terms: Terms,
    pub(crate) flights: Arc<Flights>,
    pub(crate) aborted: Arc<AtomicBool>,
    pub(crate) fault: OnceLock<Error>,
    pub(crate) departures: Box<[AtomicU64]>,
    pub(crate) is_anyone_gone: AtomicBool,
    pub(crate) wants_sample: AtomicBool,
    pub(crate) sample: Mutex<Option<Sample>>,
    /// Nobody waits for a peer while holding it.
    pub(crate) state: Mutex<State>,
    /// Signalled whenever the node may know more.
    news: Condvar,
    dump_directory: Option<PathBuf>,
}

pub(crate) struct State {
    pub(crate) node: Node<Arc<Flights>>,
    /// Until the node is over.
    links: Option<Links>,
    desk: Option<Desk>,
    /// The outcome of the latest survey.
    status: Option<Status>,
}

impl Watch {
    /// All ranks of `meeting` call it together.
    pub(crate) fn new(meeting: &mut Meeting) -> Result<Self> {
        let flights = Arc::new(Flights::share(meeting)?);
        let (terms, name) = (meeting.terms(), meeting.secret("communicator").name("") as u64);
        let links = Links::open(meeting)?;
        let desk = Desk::open(name, terms.rank, &links.poller);
        let node = Node::new(terms, Arc::clone(&flights), Instant::now());
        Ok(Self {
            name,
            terms,
            flights,
            aborted: Arc::clone(&meeting.aborted),
            fault: OnceLock::new(),
            departures: (0..terms.ranks).map(|_| AtomicU64::new(PRESENT)).collect(),
            is_anyone_gone: AtomicBool::new(false),
            wants_sample: AtomicBool::new(true),
            sample: Mutex::default(),
            state: Mutex::new(State { node, links: Some(links), desk, status: None }),
            news: Condvar::new(),
            dump_directory: meeting.settings.dump_directory.as_ref().map(PathBuf::from),
        })
    }

    /// The thread's work. It ends when the rank leaves.
    pub(crate) fn run(&self) {
        let mut next_tick = Instant::now() + TICK;
        loop {
            let mut state = lock(&self.state);
            let Some(links) = &mut state.links else { return };
            let mut events = links.poll();
            if state.desk.as_mut().is_some_and(Desk::has_new_callers) {
                events.push(Event::Survey);
            }
            if Instant::now() >= next_tick {
                next_tick = Instant::now() + TICK;
                events.push(Event::Tick(lock(&self.sample).take()));
                self.wants_sample.store(true, Relaxed);
            }
            self.step(&mut state, events);
            let Some(links) = state.links.as_ref().filter(|_| !state.node.is_over()) else {
                return (state.links, state.desk) = (None, None);
            };
            let (poller, patience) = links.next_wait();
            drop(state);
            let patience = patience.min(next_tick.saturating_duration_since(Instant::now()));
            wait_for(poller.iter().map(|poller| PollFd::new(poller, PollFlags::IN)), patience);
        }
    }

    /// Hands `event` to the node. What that sends is on its way when this returns.
    pub(crate) fn submit(&self, event: Event) {
        let mut state = lock(&self.state);
        self.step(&mut state, vec![event]);
        state.links.iter().for_each(Links::wake);
    }

    /// Where all ranks are, unless this one has left. It takes a moment if one does not answer.
    pub(crate) fn survey(&self) -> Option<Status> {
        lock(&self.state).status = None;
        loop {
            self.submit(Event::Survey);
            let mut state = lock(&self.state);
            if state.status.is_none() {
                state = self.wait_for_news(state);
            }
            if state.status.is_some() || state.node.is_over() {
                return state.status.take();
            }
        }
    }

    /// Waits a moment at most.
    pub(crate) fn wait_for_news<'a>(&self, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        self.news.wait_timeout(state, ABORT_CHECK).unwrap_or_else(PoisonError::into_inner).0
    }

    /// Fails if a rank has fallen silent. During start-up, the rendezvous reports all else.
    pub(crate) fn check_for_silence(&self) -> Result<()> {
        let node = &lock(&self.state).node;
        let silent = node.departures().find(|(_, departure)| departure.fate == Fate::Silent);
        silent.map_or(Ok(()), |(rank, _)| Err(node.departure_of(rank)))
    }

    fn step(&self, state: &mut State, events: Vec<Event>) {
        let State { node, links: Some(links), desk, status } = state else { return };
        let (now, mut fault, mut gone) = (Instant::now(), None, Vec::new());
        let (mut warning, mut answers) = (None, None);
        for action in events.into_iter().flat_map(|event| node.handle(event, now)) {
            match action {
                Action::Send(peer, message) => links.send(peer, message),
                Action::Dial(peer) => links.dial(peer),
                Action::HangUp(peer) => links.hang_up(peer),
                Action::Gone(rank, departure) => gone.push((rank, departure)),
                Action::Fail(error) => fault = fault.or(Some(error)),
                Action::Warn(text) => warning = Some(text),
                Action::Status(all) => answers = Some(all),
            }
        }
        links.flush();
        // Before the departures, which may be its effects.
        if let Some(error) =
            fault.filter(|_| self.fault.get().is_none() && !self.aborted.load(Relaxed))
        {
            if let Some(directory) = &self.dump_directory {
                let (record, directory) =
                    (FlightRecord::new(self, node, &error), directory.clone());
                aside(DUMP_PATIENCE, move || record.save(&directory));
            }
            let _ = self.fault.set(error);
        }
        for (rank, Departure { position, is_exact, .. }) in gone {
            let mark = if is_exact { position.finished + 1 } else { MAY_HAVE_FINISHED_ALL };
            self.departures[rank].store(mark, Release);
            self.is_anyone_gone.store(true, Release);
        }
        if let Some(text) = warning {
            aside(Duration::ZERO, move || allhands_log::notice("watch", &text));
        }
        if let Some(answers) = answers {
            let status = status.insert(Status::new(self, node, &answers));
            desk.iter_mut().for_each(|desk| desk.reply(status));
        }
        self.news.notify_all();
    }
}

/// Runs `output` on a thread, because a full pipe or a stalled disk must not stop the heartbeat.
fn aside(patience: Duration, output: impl FnOnce() + Send + 'static) {
    let (sender, done) = mpsc::channel();
    let _ = crate::spawn("allhands-write", move || {
        output();
        let _ = sender.send(());
    });
    let _ = done.recv_timeout(patience);
}
