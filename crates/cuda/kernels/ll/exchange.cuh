// What the kernels for LL collectives share. Their results equal those of the one-shot and two-shot
// plans, bit for bit.
//
// Their time is that of one thread's chain of instructions and loads. So each thread deals with one
// rank only, and starts all its loads at once.
#pragma once
#include "ll/packets.cuh"
#include "prims/handshake.cuh"
#include "prims/numbers.cuh"

constexpr u32 PACKETS_PER_THREAD = BLOCK_PACKETS / THREADS;

__shared__ u64 ll_factors[MAX_RANKS];
__shared__ u64 received[BLOCK_PACKETS];  // by rank, then packet

// This thread's index among those that move data. It counts from the last thread down, as the first
// threads are busy with the handshake.
INLINE u32 worker() { return blockDim.x - 1 - threadIdx.x; }

// The packets that this thread sends to one rank and receives from it.
struct Exchange {
    const Comm& comm;
    const ArenaLookup lookup;
    u32 rank;
    u32 pitch;  // the threads for each rank, and so the distance between one thread's packets
    u32 packet;       // this thread's first, among the block's
    u32 offset, end;  // in a message: where that packet's data starts, and where the block's ends
    u64* words;       // this thread's first entry of `received`
    Packet* to;
    const Packet* from;
    u32 flag;

    INLINE Exchange(const Comm& comm, LlShape shape) : comm(comm), lookup(comm) {
        rank = worker() >> shape.threads_log, pitch = 1 << shape.threads_log, packet = worker() % pitch;
        offset = ((blockIdx.x << shape.packets_log) + packet) * 8;
        end = rank < comm.ranks ? ((blockIdx.x + 1) << shape.packets_log) * 8 : 0;
        rank = min(rank, comm.ranks - 1);
        words = received + (rank << shape.packets_log) + packet;
    }

    // How many bytes this block has of a message of `bytes`, from this thread's first packet on.
    INLINE u32 share(u32 bytes) const { return max(min(bytes, end), offset) - offset; }

    // Calls `work` with the index of each of this thread's packets, and its distance in packets from the first.
    template <class Work> INLINE void for_each(u32 share, Work work) const {
#pragma unroll
        for (u32 index = 0; index < PACKETS_PER_THREAD; index++) {
            if (index * pitch * 8 >= share) break;
            work(index, index * pitch);
        }
    }

    // Fills in `words` from the packets that start at `first`. Returns false on failure.
    INLINE bool receive(u32 first, u32 share) const {
        if (share == 0 || rank == comm.rank) return true;
        Packet loaded[PACKETS_PER_THREAD] = {};
        return wait_for(comm, rank, [&] {
            bool are_there = true;
            for_each(share, [&](u32 index, u32 at) { loaded[index] = load_packet(from + first + at); });
            for_each(share, [&](u32 index, u32 at) {
                are_there &= has_flag(loaded[index], flag);
                words[at] = value_of(loaded[index]);
            });
            return are_there;
        });
    }

    // Runs a call that starts by sending `sent` bytes at `input` and receiving `awaited`. `finish`
    // does the rest once `received` is complete, and returns false, in every thread, on failure.
    template <class Finish> INLINE void run(const Call& call, const char* input, u32 sent, u32 awaited, Finish finish) {
        input += offset, sent = share(sent), awaited = share(awaited);
        if (sent > 0) prefetch(input);
        await_stream();

        u64& ll_calls = comm.counters->blocks[blockIdx.x].ll_calls;
        const u32 ll_call = ll_calls, has_failed = load_relaxed(&comm.counters->failed);
        const Handshake handshake(comm, call);
        u64 loaded[PACKETS_PER_THREAD] = {};
        for_each(sent, [&](u32 index, u32 at) { loaded[index] = load_word(input + at * 8, sent - at * 8); });
        lookup.finish(comm);
        handshake.enter();
        if (any_failed(has_failed)) return;

        flag = flag_of(ll_call);
        to = packets(comm, rank, comm.rank, flag % 2) + packet;
        from = packets(comm, comm.rank, rank, flag % 2) + packet;
        handshake.send({});
        for_each(sent, [&](u32 index, u32 at) {
            if (rank == comm.rank) words[at] = loaded[index];
            else store_packet(to + at, loaded[index], flag);
        });
        if (any_failed(!handshake.receive(ll_factors, nullptr) || !receive(0, awaited)) || !finish()) return;

        handshake.count();
        if (threadIdx.x == 0) ll_calls = flag;
        // Peers write these packets again only once this rank's next kernel has sent its handshake.
        for (u32 writer = 0; is_time_to_wipe(flag) && writer < comm.ranks; writer++)
            if (writer != comm.rank) wipe(packets(comm, comm.rank, writer, flag % 2));
    }
};

template <class T, Family FAMILY> struct ReducePacket {
    static OUTLINE u64 run(u32 packet, u32 packets_log, u32 ranks, Arithmetic how) {
        Accumulator<T, FAMILY, u64> total = {};
#pragma unroll 1
        for (u32 rank = 0; rank < ranks; rank++)
            total.add(received[(rank << packets_log) + packet], rank == 0, rank, ll_factors[rank], how);
        return total.finish(how);
    }
};

// The commonest reductions, without the dispatch and the factors.
template <class T> INLINE u64 sum_packet(u32 packet, u32 packets_log, u32 ranks) {
    constexpr Arithmetic PLAIN{SUM, false, 0, 1};
    Accumulator<T, ADDS, u64> total = {};
    total.add(received[packet], true, 0, 0, PLAIN);
#pragma unroll 4
    for (u32 rank = 1; rank < ranks; rank++) total.add(received[(rank << packets_log) + packet], false, rank, 0, PLAIN);
    return total.finish(PLAIN);
}

// Folds what all ranks have sent in the block's packet number `packet`.
INLINE u64 reduce_packet(const Call& call, u32 packet, u32 packets_log, u32 ranks) {
    if (call.fold == SUM && call.data_type == F32) return sum_packet<Float32>(packet, packets_log, ranks);
    if (call.fold == SUM && call.data_type == BF16) return sum_packet<BFloat16>(packet, packets_log, ranks);
    if (call.fold == SUM && call.data_type == F16) return sum_packet<Float16>(packet, packets_log, ranks);
    return dispatch<ReducePacket>(call, packet, packets_log, ranks, arithmetic_of(call, ranks, 0, true));
}
