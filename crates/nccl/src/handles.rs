//! `ncclComm_t` is a slot's index and generation, not a pointer, so a stale one is caught.

use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};

use allhands::{Error, Result};
use allhands_core::lock;

use crate::comm::Comm;

const PAGE: usize = 256;
const INDEX_BITS: u32 = 16;

/// An `ncclComm_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Handle(usize);

/// Each has a lock and a cache line of its own, so that ranks in threads do not slow each other.
#[derive(Default)]
#[repr(align(128))]
struct Slot(RwLock<Option<(Handle, Arc<Comm>)>>);

struct Ledger {
    free: Vec<usize>,
    used: usize,
    generation: usize,
}

static PAGES: [OnceLock<Box<[Slot]>>; (1 << INDEX_BITS) / PAGE] = [const { OnceLock::new() }; _];
static LEDGER: Mutex<Ledger> = Mutex::new(Ledger { free: Vec::new(), used: 0, generation: 0 });

impl Handle {
    pub(crate) const NULL: Self = Self(0);

    pub(crate) fn issue(comm: Arc<Comm>) -> Result<Self> {
        let mut ledger = lock(&LEDGER);
        let index = ledger.free.pop().unwrap_or(ledger.used);
        let page = PAGES
            .get(index / PAGE)
            .ok_or_else(|| Error::invalid_usage("too many communicators"))?;
        (ledger.used, ledger.generation) = (ledger.used.max(index + 1), ledger.generation + 1);
        let handle = Self(ledger.generation << INDEX_BITS | index);
        let slot = &page.get_or_init(|| (0..PAGE).map(|_| Slot::default()).collect())[index % PAGE];
        *slot.0.write().unwrap_or_else(PoisonError::into_inner) = Some((handle, comm));
        Ok(handle)
    }

    #[inline]
    fn index(self) -> usize {
        self.0 % (1 << INDEX_BITS)
    }

    #[inline]
    fn slot(self) -> Option<&'static Slot> {
        Some(&PAGES[self.index() / PAGE].get()?[self.index() % PAGE])
    }

    /// The communicator, which stays alive for the caller even if another thread aborts it.
    #[inline(always)]
    pub(crate) fn get(self) -> Result<Arc<Comm>> {
        let entry = self.slot().map(|slot| slot.0.read().unwrap_or_else(PoisonError::into_inner));
        match entry.as_deref() {
            Some(Some((handle, comm))) if *handle == self => Ok(Arc::clone(comm)),
            _ if self == Self::NULL => Err(crate::arguments::null("comm")),
            _ => Err(Error::invalid_argument(format!(
                "{:#x} is not a communicator, or was destroyed",
                self.0
            ))),
        }
    }

    /// Makes the handle stale. The communicator goes with its last user.
    pub(crate) fn retire(self) {
        let retired = self.slot().and_then(|slot| {
            slot.0
                .write()
                .unwrap_or_else(PoisonError::into_inner)
                .take_if(|(handle, _)| *handle == self)
        });
        lock(&LEDGER).free.extend(retired.as_ref().map(|_| self.index()));
    }
}
