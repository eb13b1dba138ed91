//! The layout of the status page: shared memory in which each rank says how it is doing.

use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::Relaxed};

use allhands_core::Result;
use allhands_sys::{Mapping, Segment};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) const PRESENT: u32 = 0;
pub(crate) const LEFT: u32 = 1;
pub(crate) const DIED: u32 = 2;

#[repr(C, align(128))]
pub(crate) struct Header {
    /// One more than the rank whose fault came first, or 0.
    pub(crate) first_fault: AtomicU32,
}

/// Written on every call, so it keeps clear of the cache lines that peers watch.
#[repr(C, align(128))]
pub(crate) struct Flight {
    pub(crate) calls: AtomicU64,
    pub(crate) collectives: AtomicU64,
    /// Collectives that are over, on host memory only.
    pub(crate) finished: AtomicU64,
    /// The signatures of the latest calls.
    pub(crate) ring: [AtomicU64; 64],
}

#[repr(C)]
pub(crate) struct Seat {
    pub(crate) presence: AtomicU32,
    pub(crate) notes_posted: AtomicU64,
    pub(crate) notes: [Parcel<128>; 2],
    pub(crate) fault: Parcel<1024>,
    pub(crate) flight: Flight,
}

/// Room for a serialised value. A flag beside it orders the accesses.
#[repr(transparent)]
pub(crate) struct Parcel<const BYTES: usize>([AtomicU8; BYTES]);

impl<const BYTES: usize> Parcel<BYTES> {
    /// Stores `value` if it fits. If not, `read` finds nothing.
    pub(crate) fn write(&self, value: &impl Serialize) {
        let bytes = Some(crate::wire::encode(&Some(value))).filter(|bytes| bytes.len() <= BYTES);
        self.0
            .iter()
            .zip(bytes.unwrap_or(vec![0]))
            .for_each(|(cell, byte)| cell.store(byte, Relaxed));
    }

    pub(crate) fn read<T: DeserializeOwned>(&self) -> Option<T> {
        postcard::from_bytes(&self.0.each_ref().map(|cell| cell.load(Relaxed))).ok()?
    }
}

pub(crate) struct Page {
    mapping: Mapping,
    ranks: usize,
}

impl Page {
    pub(crate) fn bytes(ranks: usize) -> usize {
        size_of::<Header>() + ranks * size_of::<Seat>()
    }

    pub(crate) fn map(segment: &Segment, ranks: usize) -> Result<Self> {
        Ok(Self { mapping: segment.map(Self::bytes(ranks), true)?, ranks })
    }

    #[inline]
    pub(crate) fn header(&self) -> &Header {
        // SAFETY: the mapping starts with an aligned header, which is all atomics.
        unsafe { &*self.mapping.start().cast() }
    }

    #[inline]
    pub(crate) fn seats(&self) -> &[Seat] {
        // SAFETY: `ranks` aligned seats follow the header, and they too are all atomics.
        unsafe {
            std::slice::from_raw_parts(
                self.mapping.start().add(size_of::<Header>()).cast(),
                self.ranks,
            )
        }
    }
}
