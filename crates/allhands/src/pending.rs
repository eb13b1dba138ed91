use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::{fmt, process};

use crate::{Error, Result};

/// A communicator that is being made in the background. Dropping it gives up.
pub struct Pending<T> {
    outcome: Arc<OnceLock<Result<T>>>,
    aborted: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    pid: u32,
}

impl<T: Send + Sync + 'static> Pending<T> {
    pub(crate) fn spawn(
        aborted: Arc<AtomicBool>,
        work: impl FnOnce(Arc<AtomicBool>) -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        let outcome = Arc::new(OnceLock::new());
        let (place, flag) = (Arc::clone(&outcome), Arc::clone(&aborted));
        let thread = allhands_control::spawn("allhands-start", move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| work(flag)));
            let _ =
                place
                    .set(outcome.unwrap_or_else(|_| {
                        Err(Error::internal("making a communicator panicked"))
                    }));
        })?;
        Ok(Self { outcome, aborted, thread: Some(thread), pid: process::id() })
    }
}

impl<T> Pending<T> {
    /// The outcome, if there is one yet.
    #[inline(always)]
    pub fn poll(&self) -> Option<Result<&T>> {
        self.outcome.get().map(|outcome| outcome.as_ref().map_err(Error::clone))
    }

    /// Waits for the outcome.
    pub fn wait(&self) -> Result<&T> {
        self.outcome.wait().as_ref().map_err(Error::clone)
    }

    /// Waits for the outcome, and takes it.
    pub fn finish(mut self) -> Result<T> {
        let _ = self.thread.take().map(JoinHandle::join);
        let outcome = Arc::get_mut(&mut self.outcome).and_then(OnceLock::take);
        outcome.expect("the thread has ended, and left an outcome")
    }

    /// Gives up, from any thread. A communicator that was made all the same is aborted.
    pub fn abort(&self) {
        self.aborted.store(true, Ordering::Relaxed);
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        // A forked child has no such thread.
        if self.pid != process::id() {
            return std::mem::forget(thread);
        }
        if self.outcome.get().is_none() {
            self.abort();
        }
        let _ = thread.join();
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending")
            .field("is_ready", &self.outcome.get().is_some())
            .finish_non_exhaustive()
    }
}
