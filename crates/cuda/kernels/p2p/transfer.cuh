// Sends and receives. Each peer and direction is a queue with blocks of its own, so none holds up
// another. Tile `t` of a transfer goes through stripe `t % stripes` of the link, and every block
// takes its tiles in order, so the two ends need not use as many blocks as each other.
#pragma once
#include "p2p/stripe.cuh"
#include "p2p/zero_copy.cuh"
#include "prims/moves.cuh"
#include "prims/proxy_fifo.cuh"

INLINE u32 tile_bytes(const Transfer& transfer) { return transfer.tile_units * TILE_UNIT; }

INLINE bool move_remote_tile(const Comm& comm, const Transfer& transfer, u32 stripe, u64 offset, Move move) {
    FifoMessage message;
    bool is_open = true;
    if (threadIdx.x == 0) {
        Label label{transfer.signature, 0, 0, move.bytes};
        addresses[!transfer.sends] = transfer.buffer + offset;
        is_open = addresses[transfer.sends] =
            message.open(comm, transfer.remote, stripe, transfer.peer, transfer.sends, label, transfer.sends);
    }
    if (any_failed(!is_open)) return false;
    copy(move);
    __syncthreads();
    if (threadIdx.x == 0) message.close(transfer.sends);
    return true;
}

// Returns false, in some threads, on failure.
INLINE bool move_packets(const Comm& comm, const Transfer& transfer, u32 flag) {
    const u32 peer = transfer.peer;
#pragma unroll 1
    for (u32 packet = threadIdx.x; packet * 8 < transfer.bytes; packet += THREADS) {
        char* word = transfer.buffer + packet * 8;
        const u32 bytes = transfer.bytes - packet * 8;
        if (transfer.sends) {
            store_packet(send_packets(comm, peer, comm.rank, flag % 2) + packet, load_word(word, bytes), flag);
            continue;
        }
        const Packet loaded = wait_for_packet(comm, peer, send_packets(comm, comm.rank, peer, flag % 2) + packet, flag);
        if (!has_flag(loaded, flag)) return false;
        store_word(word, value_of(loaded), bytes);
    }
    return true;
}

INLINE bool move_local_tile(const Comm& comm, const Transfer& transfer, u32 stripe, u64 offset, Move move) {
    const u32 peer = transfer.peer;
    u64& count = comm.counters->stripes[peer][transfer.sends][stripe];
    // Thread 0 may only just have written the count.
    __syncthreads();
    const StripeMessage message{comm, transfer, stripe, count};
    if (threadIdx.x == 0) {
        addresses[!transfer.sends] = transfer.buffer + offset;
        addresses[transfer.sends] = transfer.sends ? stripe_tile(comm, peer, comm.rank, stripe, message.index)
                                                   : stripe_tile(comm, comm.rank, peer, stripe, message.index);
    }
    if (any_failed(threadIdx.x == 0 && !message.open())) return false;
    const u32 flag = flag_of(message.index);
    if (!fits_packets(transfer)) copy(move);
    if (any_failed(fits_packets(transfer) && !move_packets(comm, transfer, flag))) return false;
    if (!transfer.sends && stripe == 0 && is_time_to_wipe(flag)) {
        wipe(send_packets(comm, comm.rank, peer, flag % 2));
        __syncthreads();
    }
    if (threadIdx.x == 0) {
        count = message.index + 1;
        message.close();
    }
    return true;
}

INLINE void move_own_tile(const Transfer& transfer, u64 offset, Move move) {
    if (threadIdx.x == 0) {
        addresses[0] = transfer.buffer + offset;
        addresses[1] = reinterpret_cast<char*>(transfer.signature) + offset;
    }
    __syncthreads();
    copy(move);
    __syncthreads();
}

// Starts the clock for a long transfer, unless that is a copy within the rank.
INLINE void time_from_start(u64 signature, u32 peer, u32 rank, bool is_remote) {
    if (is_remote || peer != rank) start_clock(signature, is_remote ? MAX_RANKS + peer : peer);
}

// A queue's first block has a part in each of its transfers, and so reports for all. Inline, that test would
// be made by every warp of every launch, and delay the end of a short one.
OUTLINE void report_timing(Counters* counters, Status* status, u32 first_stripe) {
    if (first_stripe == 0) write_timing(counters, status, clock_signature, clock_peer);
}

// Returns false on failure, in every thread alike.
INLINE bool move_tile(const Comm& comm, const Transfer& transfer, u32 stripe, u64 offset) {
    const Move move{0, 1, 1, u32(min(u64(tile_bytes(transfer)), transfer.bytes - offset)), threadIdx.x / WARP, WARPS};
    if (threadIdx.x == 0) {
        current_signature = transfer.signature;
        if (transfer.bytes >= TIMED_BYTES) time_from_start(transfer.signature, transfer.peer, comm.rank, transfer.remote.fifo);
    }
    if (transfer.remote.fifo) return move_remote_tile(comm, transfer, stripe, offset, move);
    if (transfer.peer != comm.rank) return move_local_tile(comm, transfer, stripe, offset, move);
    move_own_tile(transfer, offset, move);
    return true;
}

// A block that fails does not report its end, which the proxy does not need once the rank has failed.
// Joining those paths again would cost registers, and make the copy loops spill.
template <bool MAY_BE_ZERO_COPY> INLINE void run_transfers(const TransferArguments& arguments) {
    const Comm& comm = arguments.comm;
    const ArenaLookup lookup(comm);
    await_stream();
    const u32 has_failed = load_relaxed(&comm.counters->failed);
    // Neighbouring blocks serve different queues. Otherwise a GPU with room for only the first few blocks
    // would fill it with receives, and so would its peer.
    const u32 queues = gridDim.x / arguments.blocks_per_queue;
    const u32 queue = blockIdx.x % queues, first_stripe = blockIdx.x / queues;
    lookup.finish(comm);
    if (threadIdx.x == 0) reset_clock(false);
    if (any_failed(has_failed)) return;
    for (u32 index = 0; index < arguments.count; index++) {
        const Transfer each = arguments.list ? arguments.list[index] : arguments.first[index];
        // An empty transfer is one empty tile, so that it too needs its match.
        const u64 end = each.queue == queue ? max(each.bytes, 1ull) : 0;
        if (MAY_BE_ZERO_COPY && end != 0 && !each.remote.fifo && each.remote.slots) {
            if (threadIdx.x == 0) start_clock(each.signature, each.peer);
            const Verdict verdict = try_zero_copy(arguments, index, first_stripe);
            if (verdict == HAS_FAILED) return;
            if (verdict != IS_STAGED) continue;
        }
        for (u64 row = 0; row < end; row += each.stripes * tile_bytes(each)) {
            for (u32 stripe = first_stripe; stripe < each.stripes; stripe += arguments.blocks_per_queue) {
                const u64 offset = row + stripe * tile_bytes(each);
                if (offset < end && !move_tile(comm, each, stripe, offset)) return;
            }
        }
    }
    // The last thread does it, as thread 0 is still handing on a slot.
    if (threadIdx.x == THREADS - 1 && is_clock_running()) report_timing(comm.counters, comm.status, first_stripe);
    report_end(comm, arguments.launch);
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void KERNEL_NAME(transfer)(
    const __grid_constant__ TransferArguments arguments) {
    run_transfers<false>(arguments);
}

// For a list with transfers that may be zero-copy. It is a kernel of its own, since it spills registers.
extern "C" __global__ __launch_bounds__(THREADS, 2) void KERNEL_NAME(zero_copy_transfer)(
    const __grid_constant__ TransferArguments arguments) {
    run_transfers<true>(arguments);
}
