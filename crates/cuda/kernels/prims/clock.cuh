// Timing a block's call, from which the host learns who keeps whom waiting.
//
// A block reads the clock only in a call that is long, or once a wait has become slow. Any other call pays
// one store to shared memory as it starts, and one load as it ends.
#pragma once
#include "prims/instructions.cuh"

__shared__ u64 clock_started;  // or 0
// What started it. A block may go through several sends and receives, and reports them as this one.
__shared__ u64 clock_signature;
__shared__ u32 clock_peer;

// One thread calls it, before the kernel's first barrier.
INLINE void reset_clock(bool starts_now) { clock_started = starts_now ? nanoseconds() : 0; }

// The load is volatile so that the compiler leaves it to the thread that asks, rather than have all warps make it.
INLINE bool is_clock_running() { return static_cast<const volatile u64&>(clock_started) != 0; }

// Any thread may call it. Those that race read nearly the same time, and any of their stores will do.
INLINE void start_clock(u64 signature, u32 peer) {
    if (is_clock_running()) return;
    static_cast<volatile u64&>(clock_started) = nanoseconds();
    clock_signature = signature;
    clock_peer = peer;
}

// No fence orders the stores, since the host takes a record only once its seal fits.
OUTLINE void write_timing(Counters* counters, Status* status, u64 signature, u64 subject) {
    const u64 start = clock_started, end = nanoseconds(), serial = atomicAdd(&counters->timings, 1ull) + 1;
    Timing* timing = &status->timings[serial % TIMINGS];
    store_relaxed(&timing->serial, serial);
    store_relaxed(&timing->signature, signature);
    store_relaxed(&timing->subject, subject);
    store_relaxed(&timing->start, start);
    store_relaxed(&timing->end, end);
    const auto mix = [](u64 sum, u64 next) { return sum * SEAL_FACTOR + next; };
    store_relaxed(&timing->seal, mix(mix(mix(mix(serial, signature), subject), start), end));
}

// Tells the host of the call, if it was timed. One thread calls it, after a barrier that follows all waits.
INLINE void stop_clock(const Comm& comm, u64 signature, u64 subject) {
    if (is_clock_running()) write_timing(comm.counters, comm.status, signature, subject);
}
