//! What the benchmark's ranks tell each other, over a host communicator of its own.

use allhands::{Call, Communicator, Config, Element, Group, Result, UniqueId};

const TEXT_BYTES: usize = 256;

/// What a rank knows grows by this factor in each round, so even a large job needs few links.
const RADIX: usize = 8;

pub(super) struct Crew(Communicator);

impl Crew {
    pub(super) fn join(id: &UniqueId, rank: usize, ranks: usize, config: &Config) -> Result<Self> {
        Communicator::new(id, rank, ranks, config).map(Self)
    }

    /// By sends, which `NCCL_ALGO` cannot rule out.
    pub(super) fn all_gather<T: Element>(&self, own: &[T]) -> Result<Vec<T>> {
        let (rank, ranks) = (self.0.rank(), self.0.size());
        // Until the end, block `i` is that of rank `rank + i`.
        let mut all = own.repeat(ranks);
        for known in (0..).map(|round| RADIX.pow(round)).take_while(|known| *known < ranks) {
            let (near, far) = all.split_at_mut(known * own.len());
            let mut group = Group::new();
            for (step, part) in (1..RADIX).zip(far.chunks_mut(near.len())) {
                let (to, from) =
                    ((rank + ranks - step * known) % ranks, (rank + step * known) % ranks);
                group.add(&self.0, Call::send(&near[..part.len()], to))?;
                group.add(&self.0, Call::receive(part, from))?;
            }
            group.run()?;
        }
        all.rotate_right(rank * own.len());
        Ok(all)
    }

    pub(super) fn barrier(&self) -> Result<()> {
        self.all_gather(&[0u8]).map(drop)
    }

    pub(super) fn total(&self, own: u64) -> Result<u64> {
        Ok(self.all_gather(&[own])?.iter().sum())
    }

    /// Replaces each of `times` with the greatest that any rank has there.
    pub(super) fn slowest(&self, times: &mut [f64]) -> Result<()> {
        for theirs in self.all_gather(times)?.chunks(times.len()) {
            times.iter_mut().zip(theirs).for_each(|(own, theirs)| *own = own.max(*theirs));
        }
        Ok(())
    }

    /// The ranks' times as one, in the way that `-a` names.
    pub(super) fn summarise(&self, own: f64, average: usize) -> Result<f64> {
        let all = self.all_gather(&[own])?;
        Ok(match average {
            0 => all[0],
            1 => all.iter().sum::<f64>() / all.len() as f64,
            2 => all.into_iter().fold(f64::MAX, f64::min),
            _ => all.into_iter().fold(0.0, f64::max),
        })
    }

    /// Every rank's `line`, which must be short.
    pub(super) fn lines(&self, line: &str) -> Result<Vec<String>> {
        let padded: Vec<u8> = line.bytes().chain([0; TEXT_BYTES]).take(TEXT_BYTES).collect();
        let text = |bytes| String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned();
        Ok(self.all_gather(&padded)?.chunks(TEXT_BYTES).map(text).collect())
    }
}
