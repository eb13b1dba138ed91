//! Time that stands still while the process does, so that resuming a suspended job is no failure.

use std::time::{Duration, Instant};

/// Whoever has a stopwatch reads it more often than this, unless the process is not running.
const LONGEST_STEP: Duration = Duration::from_millis(250);

pub(crate) struct Stopwatch {
    last_read: Instant,
    elapsed: Duration,
}

impl Stopwatch {
    pub(crate) fn start(now: Instant) -> Self {
        Self { last_read: now, elapsed: Duration::ZERO }
    }

    /// The real time since it was last read.
    pub(crate) fn gap(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.last_read)
    }

    pub(crate) fn read(&mut self, now: Instant) -> Duration {
        self.elapsed += self.gap(now).min(LONGEST_STEP);
        self.last_read = now;
        self.elapsed
    }
}
