// Where things are in an arena. Each function names the arena's `owner` and the peer that writes.
#pragma once
#include "memory.cuh"

// A copy of `Comm::arenas`, as every acquiring load empties the first-level cache.
__shared__ char* arenas[2 * MAX_RANKS];

// The functions below work after this and a barrier.
INLINE void find_arenas(const Comm& comm) {
    if (threadIdx.x >= comm.ranks) return;
    const u64* table = reinterpret_cast<const u64*>(comm.arenas) + threadIdx.x;
    const u64 incoming = __ldg(table), outgoing = __ldg(table + comm.ranks);
    arenas[threadIdx.x] = reinterpret_cast<char*>(incoming);
    arenas[MAX_RANKS + threadIdx.x] = reinterpret_cast<char*>(outgoing);
}

INLINE char* arena(const Comm& comm, u32 owner, u32 writer) {
    return arenas[owner == comm.rank ? writer : MAX_RANKS + owner];
}

// An arena has no room for its own rank.
INLINE u32 position(u32 owner, u32 writer) { return writer - (writer > owner); }

INLINE u32 port_index(const Comm& comm, u32 owner, u32 writer) {
    return blockIdx.x * (comm.ranks - 1) + position(owner, writer);
}

INLINE Port* port(const Comm& comm, u32 owner, u32 writer) {
    return reinterpret_cast<Port*>(arena(comm, owner, writer)) + port_index(comm, owner, writer);
}

// Each peer has two sets for sends, and then two for each block's collectives.
INLINE Line* send_lines(const Comm& comm, u32 owner, u32 writer, u32 set) {
    auto* all = reinterpret_cast<Line*>(arena(comm, owner, writer) + comm.lines_at);
    return all + (position(owner, writer) * 2 + set) * SET_LINES;
}

INLINE Line* lines(const Comm& comm, u32 owner, u32 writer, u32 set) {
    return send_lines(comm, owner, writer, set) + (blockIdx.x + 1) * (comm.ranks - 1) * 2 * SET_LINES;
}

INLINE char* tile(const Comm& comm, u32 owner, u32 writer, u32 lane, u64 message) {
    const u32 slot = (port_index(comm, owner, writer) * LANES + lane) * LINK_DEPTH + message % LINK_DEPTH;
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
