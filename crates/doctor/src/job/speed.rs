//! Measures a link in bursts, in a way that a busy CPU cannot pass off as a slow link.
//!
//! The fastest burst counts, since noise only slows. Both ends also ask the kernel how long they
//! waited for a CPU during each burst.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use allhands_core::Result;

use super::pipe::Pipe;
use crate::snapshot::Speed;

/// Bursts double until they take this long, which drains any shaper's bucket, or reach their limit.
const LONG_ENOUGH: Duration = Duration::from_millis(20);
const SMALLEST_BURST: usize = 64 << 10;
const LARGEST_BURST: usize = 4 << 20;
const FEWEST_BURSTS: usize = 3;
/// After this, one burst must do.
const LONGEST_TURN: Duration = Duration::from_secs(3);

const MORE: u64 = 1;
const ENOUGH: u64 = 0;

/// Both ends call it, and one `goes_first`. Each sends for about `length`, and gets its own speed.
pub(super) fn measure(pipe: &mut dyn Pipe, goes_first: bool, length: Duration) -> Result<Speed> {
    let queue = RunQueue::open();
    if goes_first {
        let speed = send(pipe, &queue, length)?;
        answer(pipe, &queue).map(|()| speed)
    } else {
        answer(pipe, &queue)?;
        send(pipe, &queue, length)
    }
}

fn answer(pipe: &mut dyn Pipe, queue: &RunQueue) -> Result<()> {
    while pipe.receive()? == MORE {
        pipe.send(queue.nanoseconds(), 0)?;
    }
    Ok(())
}

fn send(pipe: &mut dyn Pipe, queue: &RunQueue, length: Duration) -> Result<Speed> {
    // The time at its end, and how long both ends have waited for a CPU by then.
    let mut burst = |bytes| -> Result<(Instant, Duration)> {
        pipe.send(MORE, bytes)?;
        let theirs = pipe.receive()?;
        Ok((Instant::now(), Duration::from_nanos(theirs.saturating_add(queue.nanoseconds()))))
    };
    let (start, mut bytes, mut last) = (Instant::now(), SMALLEST_BURST, burst(0)?);
    let (mut fastest, mut unhindered) = (Duration::MAX, Vec::new());
    loop {
        let now = burst(bytes)?;
        let taken = now.0 - last.0;
        let net = taken.saturating_sub(now.1.saturating_sub(last.1));
        last = now;
        let is_overdue = start.elapsed() > LONGEST_TURN;
        if unhindered.is_empty() && net < LONG_ENOUGH && bytes < LARGEST_BURST && !is_overdue {
            bytes *= 2;
            continue;
        }
        fastest = fastest.min(taken);
        unhindered.push(net);
        if is_overdue || unhindered.len() >= FEWEST_BURSTS && start.elapsed() > length {
            break;
        }
    }
    pipe.send(ENOUGH, 0)?;
    unhindered.sort_unstable();
    let kilobits = |time: Duration| (bytes as u128 * 8_000_000 / time.as_nanos().max(1000)) as u64;
    Ok(Speed {
        kilobits: kilobits(fastest),
        unhindered_kilobits: kilobits(unhindered[unhindered.len() / 2].min(fastest)),
    })
}

/// The time for which this thread was ready to run and had no CPU; 0 if the kernel does not say.
struct RunQueue(Option<File>);

impl RunQueue {
    fn open() -> Self {
        Self(File::open("/proc/thread-self/schedstat").ok())
    }

    fn nanoseconds(&self) -> u64 {
        let read = |file: &File| {
            let mut text = [0; 64];
            let length = file.read_at(&mut text, 0).ok()?;
            str::from_utf8(&text[..length]).ok()?.split(' ').nth(1)?.parse().ok()
        };
        self.0.as_ref().and_then(read).unwrap_or(0)
    }
}
