// A kernel's side of a channel to another machine. The proxy thread on the other side of the gate
// sends what the kernel has counted as sent, and counts what has arrived.
#pragma once
#include "wait.cuh"

// One message's way through a gate.
struct Passage {
    Gate* gate;
    u32 message;

    // Waits for the next slot of the `channel`th channel after `remote`, and returns it, or null on
    // failure. A sender leaves its `label`; a receiver checks it, and gets the sender's factor.
    INLINE char* open(const Comm& comm, Remote remote, u32 channel, u32 rank, bool sends, Label& label) {
        gate = remote.gate + channel;
        const u32* limit = sends ? &gate->by_proxy.credited : &gate->by_proxy.arrived;
        // Both loads cross PCIe at once.
        message = load_relaxed(sends ? &gate->by_kernel.sent : &gate->by_kernel.consumed);
        if (label.number == 0) current_mark = message;
        const auto ready = [&] { return load_acquire(limit) + (sends ? NET_DEPTH : 0) != message; };
        if (!wait_for(comm, MAX_RANKS + rank, &gate->by_proxy.gone, ready)) return nullptr;

        const u32 slot = message % NET_DEPTH;
        if (sends) {
            gate->outgoing[slot] = label;
        } else {
            const Label* from = &gate->incoming[slot];
            const Label theirs{load_relaxed(&from->signature), load_relaxed(&from->factor), load_relaxed(&from->number)};
            if (theirs.signature != label.signature || theirs.number != label.number) {
                fail(comm.counters, comm.status, MISMATCH, MAX_RANKS + rank, label.signature, theirs.signature,
                     theirs.number - label.number);
                return nullptr;
            }
            label.factor = theirs.factor;
        }
        return remote.slots + (channel * NET_DEPTH + slot) * u64(comm.tile_bytes);
    }

    // Call it after the barrier that ends the work on the slot.
    INLINE void close(bool sends) const {
        if (sends) store_release(&gate->by_kernel.sent, message + 1);
        else store_relaxed(&gate->by_kernel.consumed, message + 1);
    }
};
