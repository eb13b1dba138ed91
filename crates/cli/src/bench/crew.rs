//! What the benchmark's ranks tell each other, over a host communicator of its own.

use allhands::{Communicator, Config, Device, Result, UniqueId};

const TEXT_BYTES: usize = 256;

pub(super) struct Crew(Communicator);

impl Crew {
    pub(super) fn join(id: &UniqueId, rank: usize, ranks: usize) -> Result<Self> {
        Communicator::new(id, rank, ranks, &Config::new(Device::Host)).map(Self)
    }

    /// By all-to-all, which `NCCL_ALGO` cannot rule out.
    fn all_gather<T: allhands::Element>(&self, own: &[T]) -> Result<Vec<T>> {
        let mut all = own.repeat(self.0.size());
        self.0.all_to_all_in_place(&mut all).map(|()| all)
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
