//! How a host thread waits: it spins briefly, then yields, then sleeps.

use std::time::{Duration, Instant};
use std::{hint, thread};

const SPINS: u32 = 512;
const YIELD_FOR: Duration = Duration::from_millis(4);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// The state of one wait.
///
/// Nobody wakes a sleeper, so senders pay no fence and no system call. A sleep is a small
/// fraction of the time waited so far, which bounds the delay that it adds.
#[derive(Debug)]
pub struct Backoff {
    spins_left: u32,
    since: Option<Instant>,
}

impl Backoff {
    /// Starts a wait. With `crowded`, the rank waited for may need this core, so it never spins.
    #[inline]
    pub fn new(crowded: bool) -> Self {
        Self { spins_left: if crowded { 0 } else { SPINS }, since: None }
    }

    /// Whether the wait has lasted long enough to be worth a look for faults.
    #[inline]
    pub fn is_slow(&self) -> bool {
        self.since.is_some()
    }

    /// Lets a little time pass.
    #[inline]
    pub fn pause(&mut self) {
        if self.spins_left > 0 {
            self.spins_left -= 1;
            hint::spin_loop();
        } else {
            self.give_way();
        }
    }

    fn give_way(&mut self) {
        match self.since.get_or_insert_with(Instant::now).elapsed() {
            waited if waited < YIELD_FOR => thread::yield_now(),
            waited => thread::sleep((waited / 64).min(LONGEST_SLEEP)),
        }
    }
}
