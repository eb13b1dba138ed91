//! Handing objects and shared memory to other ranks during a [`Meeting`].

use std::any::Any;
use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, iter};

use allhands_core::{Result, lock};
use allhands_log::info;
use allhands_sys::{Mailbox, Segment};

use crate::Meeting;

/// Objects on offer to ranks of this process, by the job's secret and the rank that offers.
static ON_OFFER: Mutex<BTreeMap<(u128, usize), Arc<dyn Any + Send + Sync>>> =
    Mutex::new(BTreeMap::new());

impl Meeting {
    /// The `object` of each rank in this process that has one.
    pub fn share_in_process<T: Any + Send + Sync>(
        &mut self,
        object: Option<Arc<T>>,
    ) -> Result<Vec<Option<Arc<T>>>> {
        let (secret, rank, ranks) = (self.cards[0].secret, self.rank(), self.cards.len());
        if let Some(object) = object {
            lock(&ON_OFFER).insert((secret, rank), object);
        }
        let taken = self.barrier().and_then(|()| {
            let take = |peer| lock(&ON_OFFER).get(&(secret, peer)).cloned()?.downcast().ok();
            let taken = (0..ranks).map(take).collect();
            self.barrier().map(|()| taken)
        });
        let _withdrawn = lock(&ON_OFFER).remove(&(secret, rank));
        taken
    }

    /// A new segment of `bytes` for all ranks. Each process gets one descriptor of it, because
    /// closing a second one would drop the [locks](Segment::hold) that its ranks hold.
    pub fn share_segment(&mut self, bytes: usize) -> Result<Arc<Segment>> {
        let segment = match self.pass_descriptor(bytes)? {
            Some(passed) => passed,
            None => self.open_by_name(bytes)?,
        };
        let leader = self.leader_of(self.rank());
        let mut shared = self.share_in_process(segment.map(Arc::new))?;
        Ok(shared.swap_remove(leader).expect("a process's first rank holds its segment"))
    }

    fn leader_of(&self, rank: usize) -> usize {
        self.cards
            .iter()
            .position(|card| card.shares_process_with(&self.cards[rank]))
            .unwrap_or(rank)
    }

    fn is_leader(&self, rank: usize) -> bool {
        self.leader_of(rank) == rank
    }

    /// The segment, for leaders; or `None` on all ranks if any leader could not be reached.
    fn pass_descriptor(&mut self, bytes: usize) -> Result<Option<Option<Segment>>> {
        let label = [self.cards[0].secret, self.rounds as u128].map(u128::to_le_bytes).concat();
        let mut segment = None;
        if self.rank() == 0 {
            let created = segment.insert(Segment::create(bytes)?);
            for leader in (1..self.cards.len()).filter(|&rank| self.is_leader(rank)) {
                // A socket each, because unread letters count against their sender's buffer.
                if let Err(error) =
                    Mailbox::open()?.send(self.cards[leader].mailbox, &label, Some(created.as_fd()))
                {
                    info!(
                        Shm,
                        "SHM: no descriptor reaches rank {leader}, so /dev/shm is used: {error}"
                    );
                }
            }
        }
        self.barrier()?;
        let letter = iter::from_fn(|| self.mailbox.receive(Duration::ZERO))
            .find(|letter| letter.bytes == label);
        let segment = segment.or(letter.and_then(|letter| letter.descriptor).map(Segment::from));
        let served = self.all_gather(&(segment.is_some() || !self.is_leader(self.rank())))?;
        Ok(served.iter().all(|served| *served).then_some(segment))
    }

    fn open_by_name(&mut self, bytes: usize) -> Result<Option<Segment>> {
        let path = PathBuf::from(format!(
            "/dev/shm/allhands-{:032x}-{}",
            self.cards[0].mailbox, self.rounds
        ));
        let mut open = || {
            let created =
                (self.rank() == 0).then(|| Segment::create_at(&path, bytes)).transpose()?;
            self.barrier()?;
            let opens = self.rank() != 0 && self.is_leader(self.rank());
            let opened = opens.then(|| Segment::open_at(&path)).transpose()?;
            self.barrier().map(|()| created.or(opened))
        };
        let segment = open();
        // Every rank removes it, so that it goes even if rank 0 has died.
        let _ = fs::remove_file(&path);
        segment
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::os::fd::AsRawFd;

    use allhands_core::settings::{Settings, Source};

    use super::*;
    use crate::UniqueId;

    #[test]
    fn ranks_that_cannot_pass_descriptors_share_a_file_and_remove_it() {
        if rustix::fs::access("/dev/shm", rustix::fs::Access::WRITE_OK).is_err() {
            return eprintln!("skipped: /dev/shm is not writable");
        }
        let id = UniqueId::listen_on(Ipv4Addr::LOCALHOST.into()).unwrap();
        let rank = move |rank: usize| {
            let settings = Settings::read(&Source::default())?;
            Meeting::hold(
                &id,
                (rank, 2),
                &settings,
                false,
                (&Arc::default(), &|| Ok(())),
                |meeting| {
                    // As if rank 1 were a process in another network namespace.
                    meeting.cards[1].pid += 1;
                    meeting.cards[1].mailbox = 0;
                    let segment = meeting.share_segment(4096)?;
                    let status = rustix::fs::fstat(&*segment).unwrap();
                    let name =
                        fs::read_link(format!("/proc/self/fd/{}", segment.as_fd().as_raw_fd()));
                    assert!(name.unwrap().starts_with("/dev/shm"));
                    Ok((status.st_ino, status.st_nlink, status.st_blocks))
                },
            )
        };
        let [first, second] = [0, 1]
            .map(|index| std::thread::spawn(move || rank(index)))
            .map(|each| each.join().unwrap().unwrap());
        assert_eq!((first, first.1, first.2), (second, 0, 8));
    }
}
