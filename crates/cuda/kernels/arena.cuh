// Where things are in an arena. Each function names the arena's `owner` and the peer that writes.
#pragma once
#include "memory.cuh"

INLINE char* arena(const Comm& comm, u32 owner, u32 writer) {
    const u32 index = owner == comm.rank ? writer : comm.ranks + owner;
    return reinterpret_cast<char*>(__ldg(reinterpret_cast<const u64*>(comm.arenas) + index));
}

// An arena has no room for its own rank.
INLINE u32 position(u32 owner, u32 writer) { return writer - (writer > owner); }

INLINE u32 port_index(const Comm& comm, u32 owner, u32 writer) {
    return blockIdx.x * (comm.ranks - 1) + position(owner, writer);
}

INLINE Port* port(const Comm& comm, u32 owner, u32 writer) {
    return reinterpret_cast<Port*>(arena(comm, owner, writer)) + port_index(comm, owner, writer);
}

INLINE Line* lines(const Comm& comm, u32 owner, u32 writer, u32 parity) {
    const u32 row = port_index(comm, owner, writer) * 2 + parity;
    return reinterpret_cast<Line*>(arena(comm, owner, writer) + comm.lines_at) + row * (LINES_PER_THREAD * THREADS);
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
