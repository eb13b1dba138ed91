//! `ncclGroupStart` and `ncclGroupEnd`: each thread's calls, held until the outermost end.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::sync::Arc;

use allhands::{Call, Error, Group, Result};

use crate::comm::Comm;
use crate::handles::Handle;
use crate::outcome::Code;

/// What a call leaves for the end of its group.
pub(crate) enum Deferred {
    Data(Arc<Comm>, Call<'static>),
    /// A communicator that is being made, and whether the caller wants to wait for it.
    Making {
        comm: Arc<Comm>,
        is_blocking: bool,
    },
    Finalize(Arc<Comm>),
    Destroy(Arc<Comm>, Handle),
}

#[derive(Default)]
struct Open {
    deferred: Vec<Deferred>,
    failure: Option<Error>,
}

thread_local! {
    // Apart from the rest, because it has no destructor and so can be read while a thread exits.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static OPEN: RefCell<Open> = RefCell::default();
}

#[inline]
pub(crate) fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Makes the open group, if any, fail at its end.
pub(crate) fn spoil(error: &Error) {
    if is_open() {
        let _ = OPEN
            .try_with(|open| _ = open.borrow_mut().failure.get_or_insert_with(|| error.clone()));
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
            Self::Making { is_blocking, .. } => Some(*is_blocking),
            Self::Destroy(..) => None,
        }
    }

    /// Undoes a call whose group has failed.
    fn cancel(self) {
        match self {
            Self::Making { comm, .. } => comm.abort(),
            Self::Destroy(_, handle) => handle.retire(),
            Self::Data(..) | Self::Finalize(_) => {}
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
    let (mut calls, mut comms, mut rest) = (Vec::new(), Vec::new(), Vec::new());
    for each in deferred {
        match each {
            Deferred::Data(comm, call) => {
                comms.push(comm);
                calls.push(call);
            }
            other => rest.push(other),
        }
    }
    let mut group = Group::new();
    let added = comms.iter().zip(calls).try_for_each(|(comm, call)| group.add(comm.ready()?, call));
    if let Err(error) = added.and_then(|()| group.run()) {
        rest.into_iter().for_each(Deferred::cancel);
        return Err(error);
    }
    let mut outcome = Ok(Code::Success);
    for each in rest {
        let own = match each {
            Deferred::Making { comm, is_blocking: true } => comm.wait().map(|()| Code::Success),
            Deferred::Making { .. } => Ok(Code::InProgress),
            Deferred::Finalize(comm) if comm.is_blocking => comm.drain().map(|()| Code::Success),
            Deferred::Finalize(comm) => comm.state(),
            Deferred::Destroy(comm, handle) => {
                // The handle stays valid meanwhile, so that another thread can still abort.
                let _ = comm.drain();
                handle.retire();
                Ok(Code::Success)
            }
            Deferred::Data(..) => unreachable!("those have run"),
        };
        outcome =
            outcome.and_then(|code| own.map(|own| if own == Code::Success { code } else { own }));
    }
    outcome
}

/// Closes one level, and returns the group if that was the outermost.
fn close() -> Result<Option<Open>> {
    let depth =
        DEPTH.get().checked_sub(1).ok_or_else(|| Error::invalid_usage("no group is open"))?;
    DEPTH.set(depth);
    Ok((depth == 0).then(|| OPEN.take()))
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
