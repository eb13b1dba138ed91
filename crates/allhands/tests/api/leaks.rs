//! What making, using and dropping communicators leaves behind.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use allhands::{Communicator, Group, cuda};

use crate::harness::{Rank, World, config, dawdle, is_alone_or_rerun, on_gpu};

struct Counting;

static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);
thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size() as isize, Relaxed);
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Descriptors, threads, shared mappings, KiB of heap, and MiB of GPU memory.
fn usage() -> [isize; 5] {
    let entries = |folder| fs::read_dir(folder).unwrap().count() as isize;
    let mappings =
        fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:allhands").count() as isize;
    let on_gpu = if on_gpu() { -((cuda::free_memory(0).unwrap() >> 20) as isize) } else { 0 };
    [
        entries("/proc/self/fd"),
        entries("/proc/self/task"),
        mappings,
        LIVE_BYTES.load(Relaxed) >> 10,
        on_gpu,
    ]
}

fn cycle(index: usize) {
    let ranks = Communicator::new_all(&[config(0, &[]), config(1, &[])]).unwrap();
    let ranks: Vec<_> = ranks.into_iter().map(|each| Rank::new(each, 1 << 20, false)).collect();
    let mut group = Group::new();
    for rank in &ranks {
        group.add(&rank.communicator, rank.on_stream(rank.sum(0, 1 << (index % 21)))).unwrap();
    }
    group.run().unwrap();
    ranks.iter().for_each(|rank| rank.communicator.synchronize().unwrap());
    if index.is_multiple_of(3) {
        ranks.iter().for_each(|rank| rank.communicator.abort());
    }
}

#[test]
fn a_thousand_cycles_leak_nothing() {
    // The counts are of the whole process, so it must have no other test in it.
    if !is_alone_or_rerun(8) {
        return;
    }
    (0..21).for_each(cycle);
    dawdle();
    let before = usage();
    (0..1000).for_each(cycle);
    // One byte of heap for each cycle would pass; a helper thread may take a moment to end.
    let is_back = || {
        usage()
            .iter()
            .zip(before)
            .zip([0, 0, 0, 1, 0])
            .all(|((now, before), slack)| *now <= before + slack)
    };
    let deadline = Instant::now() + Duration::from_secs(10);
    while !is_back() {
        assert!(Instant::now() < deadline, "{before:?} became {:?}", usage());
        dawdle();
    }
}

#[test]
fn a_repeated_call_allocates_nothing() {
    for settings in [&[][..], &[("NCCL_P2P_DIRECT_DISABLE", "1")], &[("NCCL_ALGO", "Ring")]] {
        World::threads(3).with(settings).run(|rank| {
            let calls = || [8, 100_000, 4 << 20].map(|count| rank.run(rank.sum(0, count)).unwrap());
            calls();
            let before = ALLOCATIONS.get();
            calls();
            assert_eq!(ALLOCATIONS.get(), before);
        });
    }
}
