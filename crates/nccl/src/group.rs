//! `ncclGroupStart` and `ncclGroupEnd`: each thread's calls, held until the outermost end.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;

use allhands::{Call, Error, Group, Result};
use allhands_sys::Backoff;

use crate::comm::{Comm, Origin};
use crate::handles::Handle;
use crate::outcome::Code;

/// What a call leaves for the end of its group.
pub(crate) enum Deferred {
    Data(Arc<Comm>, Call<'static>),
    Make(Making),
    Finalize(Arc<Comm>),
    Destroy(Arc<Comm>, Handle),
}

/// A communicator to make.
pub(crate) struct Making {
    pub(crate) comm: Arc<Comm>,
    pub(crate) start: Box<dyn FnOnce() -> Result<Origin>>,
    /// Whether the caller waits for it.
    pub(crate) is_blocking: bool,
}

#[derive(Default)]
struct Open {
    deferred: Vec<Deferred>,
    failure: Option<Error>,
}

// Neither has a destructor, so both work in `atexit` handlers too.
thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static OPEN: RefCell<ManuallyDrop<Open>> =
        const { RefCell::new(ManuallyDrop::new(Open { deferred: Vec::new(), failure: None })) };
}

#[inline]
pub(crate) fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Makes the open group, if any, fail at its end.
pub(crate) fn spoil(error: &Error) {
    if is_open() {
        OPEN.with_borrow_mut(|open| _ = open.failure.get_or_insert_with(|| error.clone()));
    }
}

/// Adds to the open group, or runs as a group of its own.
pub(crate) fn submit(deferred: impl IntoIterator<Item = Deferred>) -> Result<Code> {
    if !is_open() {
        return finish(deferred.into_iter().collect());
    }
    OPEN.with_borrow_mut(|open| deferred.into_iter().try_for_each(|next| open.add(next)))?;
    Ok(Code::Success)
}

impl Deferred {
    fn is_blocking(&self) -> Option<bool> {
        match self {
            Self::Data(comm, _) | Self::Finalize(comm) => Some(comm.is_blocking),
            Self::Make(making) => Some(making.is_blocking),
            Self::Destroy(..) => None,
        }
    }

    /// Undoes a call whose group has failed.
    fn cancel(self) {
        match self {
            Self::Make(making) => making.comm.abort(),
            Self::Destroy(_, handle) => handle.retire(),
            Self::Finalize(comm) => comm.reopen(),
            Self::Data(..) => {}
        }
    }
}

impl Open {
    fn add(&mut self, next: Deferred) -> Result<()> {
        let earlier = self.deferred.iter().find_map(Deferred::is_blocking);
        let mixes = earlier.zip(next.is_blocking()).is_some_and(|(earlier, next)| earlier != next);
        self.deferred.push(next);
        if mixes {
            return Err(Error::invalid_argument(
                "blocking and non-blocking communicators cannot share a group",
            ));
        }
        Ok(())
    }
}

fn finish(deferred: Vec<Deferred>) -> Result<Code> {
    let (mut calls, mut comms, mut makings, mut endings) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for each in deferred {
        match each {
            Deferred::Data(comm, call) => {
                comms.push(comm);
                calls.push(call);
            }
            Deferred::Make(making) => makings.push(making),
            ending => endings.push(ending),
        }
    }
    let mut group = Group::new();
    let added = match calls.is_empty() || makings.is_empty() {
        true => comms.iter().zip(calls).try_for_each(|(comm, call)| group.add(comm.ready()?, call)),
        false => Err(Error::invalid_usage("a group cannot both make communicators and move data")),
    };
    if let Err(error) = added.and_then(|()| group.run()) {
        makings.into_iter().map(Deferred::Make).chain(endings).for_each(Deferred::cancel);
        return Err(error);
    }
    // Every ending runs, whatever came before. The first error is reported, or else any progress.
    endings.into_iter().map(end).fold(make(makings), |all, next| {
        if all? == Code::Success { next } else { next.and(Ok(Code::InProgress)) }
    })
}

fn make(makings: Vec<Making>) -> Result<Code> {
    let is_blocking = makings.iter().all(|making| making.is_blocking);
    let start = |Making { comm, start, .. }| (comm.start(start), comm).1;
    let (comms, mut backoff): (Vec<_>, _) =
        (makings.into_iter().map(start).collect(), Backoff::new(true));
    loop {
        // All are watched, because one that fails before its rendezvous cannot tell the others.
        match comms.iter().try_fold(true, |all, comm| Ok(comm.poll().transpose()?.is_some() && all))
        {
            Ok(_) if !is_blocking => return Ok(Code::InProgress),
            Ok(true) => return Ok(Code::Success),
            Ok(false) => backoff.pause(),
            Err(error) => {
                comms.iter().for_each(|comm| comm.abort());
                return Err(error);
            }
        }
    }
}

fn end(ending: Deferred) -> Result<Code> {
    match ending {
        Deferred::Finalize(comm) if comm.is_blocking => comm.drain().map(|()| Code::Success),
        Deferred::Finalize(comm) => comm.state(),
        Deferred::Destroy(comm, handle) => {
            // The handle stays valid meanwhile, so that another thread can still abort.
            let _ = comm.drain();
            handle.retire();
            Ok(Code::Success)
        }
        Deferred::Data(..) | Deferred::Make(_) => unreachable!("those end nothing"),
    }
}

/// Closes one level, and returns the group if that was the outermost.
fn close() -> Result<Option<Open>> {
    let depth =
        DEPTH.get().checked_sub(1).ok_or_else(|| Error::invalid_usage("no group is open"))?;
    DEPTH.set(depth);
    Ok((depth == 0).then(|| OPEN.with_borrow_mut(|open| mem::take(&mut **open))))
}

export! {
    fn ncclGroupStart() {
        DEPTH.set(DEPTH.get() + 1);
        Ok(Code::Success)
    }

    fn ncclGroupEnd() {
        match close()? {
            None => Ok(Code::Success),
            Some(Open { deferred, failure: None }) => finish(deferred),
            Some(Open { deferred, failure: Some(error) }) => {
                deferred.into_iter().for_each(Deferred::cancel);
                Err(error.within("an earlier call of the group failed"))
            }
        }
    }

    fn ncclGroupSimulateEnd(_info: *mut c_void) {
        close()?.into_iter().flat_map(|open| open.deferred).for_each(Deferred::cancel);
        Err(crate::unsupported::error())
    }
}
