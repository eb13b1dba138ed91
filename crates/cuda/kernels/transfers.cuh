// Sends and receives. Each peer and direction is a queue with blocks of its own, so none holds up
// another. Tile `t` of a transfer goes through stripe `t % stripes` of the link, and every block
// takes its tiles in order, so the two ends need not use as many blocks as each other.
#pragma once
#include "arena.cuh"
#include "gate.cuh"
#include "moves.cuh"
#include "wait.cuh"

// Thread 0's part before a tile is copied. Returns false on failure.
INLINE bool prepare_tile(const Comm& comm, const Transfer& transfer, u32 stripe, u64 message, u64 offset) {
    const u32 peer = transfer.peer;
    current_mark = message;
    addresses[!transfer.sends] = transfer.buffer + offset;
    if (peer == comm.rank) {
        addresses[1] = reinterpret_cast<char*>(transfer.signature) + offset;
        return true;
    }
    const StripePort* own = stripe_port(comm, comm.rank, peer, stripe);
    if (transfer.sends) {
        addresses[1] = stripe_tile(comm, peer, comm.rank, stripe, message);
        if (!wait_to_reach(comm, peer, &own->consumed, max(message + 1, u64(LINK_DEPTH)) - LINK_DEPTH)) return false;
        store_relaxed(&stripe_port(comm, peer, comm.rank, stripe)->signatures[message % LINK_DEPTH],
                      transfer.signature);
        return true;
    }
    addresses[0] = stripe_tile(comm, comm.rank, peer, stripe, message);
    if (!wait_to_reach(comm, peer, &own->arrived, message + 1)) return false;
    const u64 theirs = load_relaxed(&own->signatures[message % LINK_DEPTH]);
    if (theirs != transfer.signature) fail(comm.counters, comm.status, MISMATCH, peer, transfer.signature, theirs);
    return theirs == transfer.signature;
}

INLINE u32 tile_bytes(const Transfer& transfer) { return transfer.tile_units * 128; }

INLINE bool move_remote_tile(const Comm& comm, const Transfer& transfer, u32 stripe, u64 offset, Move move) {
    Passage passage;
    bool is_open = true;
    if (threadIdx.x == 0) {
        Label label{transfer.signature, 0, 0, move.bytes};
        addresses[!transfer.sends] = transfer.buffer + offset;
        is_open = addresses[transfer.sends] =
            passage.open(comm, transfer.remote, stripe, transfer.peer, transfer.sends, label);
    }
    if (any_failed(!is_open)) return false;
    copy(move);
    __syncthreads();
    if (threadIdx.x == 0) passage.close(transfer.sends);
    return true;
}

INLINE bool move_tile(const Comm& comm, const Transfer& transfer, u32 stripe, u64 offset) {
    const Move move{0, 1, 1, u32(min(u64(tile_bytes(transfer)), transfer.bytes - offset)), threadIdx.x / WARP};
    if (threadIdx.x == 0) current_signature = transfer.signature;
    if (transfer.remote.gate) return move_remote_tile(comm, transfer, stripe, offset, move);
    u64& count = comm.counters->stripes[transfer.peer][transfer.sends][stripe];
    const u64 message = threadIdx.x == 0 ? count : 0;
    if (any_failed(threadIdx.x == 0 && !prepare_tile(comm, transfer, stripe, message, offset))) return false;
    copy(move);
    __syncthreads();
    if (threadIdx.x == 0 && transfer.peer != comm.rank) {
        StripePort* theirs = stripe_port(comm, transfer.peer, comm.rank, stripe);
        if (transfer.sends) store_release(&theirs->arrived, message + 1);
        else store_relaxed(&theirs->consumed, message + 1);
        count = message + 1;
    }
    return true;
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void transfer(const __grid_constant__ TransferArguments arguments) {
    await_stream();
    const Comm& comm = arguments.comm;
    if (any_failed(load_relaxed(&comm.counters->failed))) return;
    const u32 queue = blockIdx.x / arguments.blocks_per_queue, first_stripe = blockIdx.x % arguments.blocks_per_queue;
    for (u32 index = 0; index < arguments.count; index++) {
        const Transfer each = arguments.list ? arguments.list[index] : arguments.first[index];
        // An empty transfer is one empty tile, so that it too needs its match.
        const u64 end = each.queue == queue ? max(each.bytes, 1ull) : 0;
        for (u64 row = 0; row < end; row += each.stripes * tile_bytes(each)) {
            for (u32 stripe = first_stripe; stripe < each.stripes; stripe += arguments.blocks_per_queue) {
                const u64 offset = row + stripe * tile_bytes(each);
                if (offset < end && !move_tile(comm, each, stripe, offset)) return;
            }
        }
    }
}
