// Where things are in an arena, and the slot protocol by which tiles travel through it.
//
// A rank's arena is memory that its peers write and that it alone reads, so every poll is of local
// memory. Each function below names the arena's `owner` and the `writer`.
//
// A link is a queue of `LINK_DEPTH` slots in the receiver's arena, with two counts. To send message `m`,
// the sender waits until `consumed`, in its own arena, shows that slot `m % LINK_DEPTH` is free. All its
// threads fill the slot and meet at a barrier, and one stores `arrived = m + 1` in the receiver's arena,
// with release order. The receiver loads that with acquire order, passes a barrier, and reads the slot.
// After another barrier it stores `consumed = m + 1` in the sender's arena. That store is relaxed, as
// NCCL's is: the values that it could overtake have been loaded and used by then. Each count has one
// writer, only grows, and is too wide to wrap.
#pragma once
#include "prims/memory.cuh"

// A copy of `Comm::arenas`, as every acquiring load empties the first-level cache.
__shared__ char* arenas[2 * MAX_RANKS];

// Makes that copy in two halves. A kernel starts its other loads between them, and so waits for memory once.
struct ArenaLookup {
    u64 incoming = 0, outgoing = 0;

    INLINE explicit ArenaLookup(const Comm& comm) {
        const u64* table = reinterpret_cast<const u64*>(comm.arenas) + threadIdx.x;
        if (threadIdx.x < comm.ranks) incoming = __ldg(table), outgoing = __ldg(table + comm.ranks);
    }

    // The functions below work after this and a barrier.
    INLINE void finish(const Comm& comm) const {
        if (threadIdx.x >= comm.ranks) return;
        arenas[threadIdx.x] = reinterpret_cast<char*>(incoming);
        arenas[MAX_RANKS + threadIdx.x] = reinterpret_cast<char*>(outgoing);
    }
};

INLINE void find_arenas(const Comm& comm) { ArenaLookup(comm).finish(comm); }

INLINE char* arena(const Comm& comm, u32 owner, u32 writer) {
    return arenas[owner == comm.rank ? writer : MAX_RANKS + owner];
}

// The writer's place among the owner's peers. An arena has no part for its own rank.
INLINE u32 position(u32 owner, u32 writer) { return writer - (writer > owner); }

INLINE u32 port_index(const Comm& comm, u32 owner, u32 writer) {
    return blockIdx.x * (comm.ranks - 1) + position(owner, writer);
}

INLINE Port* port(const Comm& comm, u32 owner, u32 writer) {
    return reinterpret_cast<Port*>(arena(comm, owner, writer)) + port_index(comm, owner, writer);
}

// The LL packets of an arena: two sets for each peer's sends, then two for each block and peer.
INLINE Packet* send_packets(const Comm& comm, u32 owner, u32 writer, u32 set) {
    auto* all = reinterpret_cast<Packet*>(arena(comm, owner, writer) + comm.packets_at);
    return all + (position(owner, writer) * 2 + set) * SET_PACKETS;
}

INLINE Packet* packets(const Comm& comm, u32 owner, u32 writer, u32 set) {
    return send_packets(comm, owner, writer, set) + (blockIdx.x + 1) * (comm.ranks - 1) * 2 * SET_PACKETS;
}

INLINE char* tile(const Comm& comm, u32 owner, u32 writer, u32 link, u64 message) {
    const u32 slot = (port_index(comm, owner, writer) * LINKS + link) * LINK_DEPTH + message % LINK_DEPTH;
    return arena(comm, owner, writer) + comm.tiles_at + slot * comm.tile_bytes;
}

INLINE StripePort* stripe_port(const Comm& comm, u32 owner, u32 writer, u32 stripe) {
    auto* ports = reinterpret_cast<StripePort*>(arena(comm, owner, writer) + comm.stripe_ports_at);
    return ports + position(owner, writer) * comm.stripes + stripe;
}

INLINE char* stripe_tile(const Comm& comm, u32 owner, u32 writer, u32 stripe, u64 message) {
    const u32 slot = (position(owner, writer) * comm.stripes + stripe) * LINK_DEPTH + message % LINK_DEPTH;
    return arena(comm, owner, writer) + comm.stripe_tiles_at + slot * comm.stripe_tile_bytes;
}
