// Waiting for a peer. Every wait ends: on abort, on a failure of this rank, or when the peer is gone.
#pragma once
#include "memory.cuh"

// The host's memory is a PCIe round trip away, so it is looked at only this often.
constexpr u32 SPINS_BETWEEN_LOOKS = 2048;

// Fails this rank for good: running kernels stop waiting, and later ones do nothing. The first
// trouble reaches the host before the kernel ends, and so before the stream moves on.
OUTLINE void fail(Counters* counters, Status* status, Trouble trouble, u32 peer, u64 own = 0, u64 theirs = 0,
                  u64 calls_ahead = 0) {
    if (atomicExch(&counters->failed, 1) != 0 || trouble == NO_TROUBLE) return;
    volatile Status* report = status;
    report->peer = peer;
    // Block 0 is in every collective, and has not counted one that failed.
    const u64 number = load_relaxed(&counters->blocks[0].calls) + 1;
    report->number = number;
    report->peer_number = number + calls_ahead;
    report->own_signature = own;
    report->peer_signature = theirs;
    __threadfence_system();
    report->trouble = trouble;
    __threadfence_system();
}

// What this block is doing, as in a `Stall`.
__shared__ u64 current_signature, current_mark;

INLINE void report_stall(Status* status, u64 peer) {
    Stall* stall = &status->stalls[blockIdx.x % STALLS];
    store_relaxed(&stall->signature, current_signature);
    store_relaxed(&stall->mark, current_mark);
    store_relaxed(&stall->seal, (current_mark * SEAL_FACTOR + peer) * SEAL_FACTOR + current_signature);
    store_relaxed(&stall->peer, peer);
}

enum Outlook { WAIT_ON, LAST_CHANCE, GIVE_UP };

OUTLINE Outlook look_around(Counters* counters, Status* status, u32 peer, const u32* gone, Outlook before) {
    if (before == LAST_CHANCE || load_relaxed(&counters->failed) || load_relaxed(&status->abort)) {
        fail(counters, status, before == LAST_CHANCE ? DEPARTURE : NO_TROUBLE, peer);
        return GIVE_UP;
    }
    report_stall(status, peer + 1);
    // A peer may have sent what we wait for just before it left.
    return load_acquire(gone) ? LAST_CHANCE : WAIT_ON;
}

// Spins until `ready()`, which depends on `peer`. Returns false if the rank has failed instead.
template <class Ready> INLINE bool wait_for(const Comm& comm, u32 peer, const u32* gone, Ready ready) {
    Outlook outlook = WAIT_ON;
#pragma unroll 1
    for (u32 spins = 1; !ready(); spins++) {
        if (spins % SPINS_BETWEEN_LOOKS != 0) continue;
        outlook = look_around(comm.counters, comm.status, peer, gone, outlook);
        if (outlook == GIVE_UP) return false;
    }
    return true;
}

template <class Ready> INLINE bool wait_for(const Comm& comm, u32 peer, Ready ready) {
    return wait_for(comm, peer, &comm.status->gone[peer], ready);
}

INLINE bool wait_to_reach(const Comm& comm, u32 peer, const u64* counter, u64 value) {
    return wait_for(comm, peer, [&] { return load_acquire(counter) >= value; });
}

// Whether any thread of the block has failed. All must call it, and all get the same answer, so
// that they leave together and none is left at a barrier.
INLINE bool any_failed(bool failed) { return __syncthreads_or(failed); }
