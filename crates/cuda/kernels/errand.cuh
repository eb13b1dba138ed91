// What the kernels for small collectives share. They give the bits of the flat plans.
//
// Their time is that of one thread's chain of instructions and loads. So each thread deals with one
// rank only, finds its addresses before the stream's turn comes, and starts all its loads at once.
#pragma once
#include "greeting.cuh"
#include "lines.cuh"
#include "numbers.cuh"

constexpr u32 LINES_PER_THREAD = BLOCK_LINES / THREADS;

__shared__ u64 small_factors[MAX_RANKS];
__shared__ u64 received[BLOCK_LINES];  // by rank, then line

// From the last thread down, as the first ones have the greetings.
INLINE u32 worker() { return blockDim.x - 1 - threadIdx.x; }

// The lines that this thread sends to one rank and receives from it.
struct Errand {
    const Comm& comm;
    u32 rank, pitch;
    u32 line, offset, end;  // its first line; where that is in a message, and where the block's end
    u64* words;
    Line* to;
    const Line* from;
    u32 flag;

    INLINE Errand(const Comm& comm, Spread spread) : comm(comm) {
        rank = worker() >> spread.threads_log, pitch = 1 << spread.threads_log, line = worker() % pitch;
        offset = ((blockIdx.x << spread.lines_log) + line) * 8;
        end = rank < comm.ranks ? ((blockIdx.x + 1) << spread.lines_log) * 8 : 0;
        rank = min(rank, comm.ranks - 1);
        words = received + (rank << spread.lines_log) + line;
        find_arenas(comm);
        __syncthreads();
        to = lines(comm, rank, comm.rank, 0) + line, from = lines(comm, comm.rank, rank, 0) + line;
    }

    // What the block has of a message of `bytes`, from this thread's first line on.
    INLINE u32 share(u32 bytes) const { return max(min(bytes, end), offset) - offset; }

    // Calls `work` with each turn and its distance in lines from the first.
    template <class Work> INLINE void for_each(u32 share, Work work) const {
#pragma unroll
        for (u32 turn = 0; turn < LINES_PER_THREAD; turn++) {
            if (turn * pitch * 8 >= share) break;
            work(turn, turn * pitch);
        }
    }

    // Fills in `words` from the lines that start at `first`. Returns false on failure.
    INLINE bool receive(u32 first, u32 share) const {
        if (share == 0 || rank == comm.rank) return true;
        Line loaded[LINES_PER_THREAD] = {};
        return wait_for(comm, rank, [&] {
            bool are_there = true;
            for_each(share, [&](u32 turn, u32 at) { loaded[turn] = load_line(from + first + at); });
            for_each(share, [&](u32 turn, u32 at) {
                are_there &= has_flag(loaded[turn], flag);
                words[at] = value_of(loaded[turn]);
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
        

        u64& small_calls = comm.counters->blocks[blockIdx.x].small_calls;
        const u32 small_call = small_calls, has_failed = load_relaxed(&comm.counters->failed);
        const Greeting greeting(comm, call);
        u64 loaded[LINES_PER_THREAD] = {};
        for_each(sent, [&](u32 turn, u32 at) { loaded[turn] = load_word(input + at * 8, sent - at * 8); });
        greeting.enter();
        if (any_failed(has_failed)) return;

        flag = flag_of(small_call);
        to += flag % 2 * SET_LINES, from += flag % 2 * SET_LINES;
        greeting.send({});
        for_each(sent, [&](u32 turn, u32 at) {
            if (rank == comm.rank) words[at] = loaded[turn];
            else store_line(to + at, loaded[turn], flag);
        });
        if (any_failed(!greeting.hear(small_factors, nullptr) || !receive(0, awaited)) || !finish()) return;

        greeting.count();
        if (threadIdx.x == 0) small_calls = flag;
        // Peers write these lines again only once this rank's next kernel has greeted them.
        for (u32 writer = 0; is_time_to_wipe(flag) && writer < comm.ranks; writer++)
            if (writer != comm.rank) wipe(lines(comm, comm.rank, writer, flag % 2));
    }
};

template <class T, Family FAMILY> struct ReduceLine {
    static OUTLINE u64 run(u32 line, u32 lines_log, u32 ranks, Arithmetic how) {
        Accumulator<T, FAMILY, u64> total = {};
#pragma unroll 1
        for (u32 rank = 0; rank < ranks; rank++)
            total.add(received[(rank << lines_log) + line], rank == 0, rank, small_factors[rank], how);
        return total.finish(how);
    }
};

// The commonest reductions, without the dispatch and the factors.
template <class T> INLINE u64 sum_line(u32 line, u32 lines_log, u32 ranks) {
    constexpr Arithmetic PLAIN{SUM, false, 0, 1};
    Accumulator<T, ADDS, u64> total = {};
    total.add(received[line], true, 0, 0, PLAIN);
#pragma unroll 4
    for (u32 rank = 1; rank < ranks; rank++) total.add(received[(rank << lines_log) + line], false, rank, 0, PLAIN);
    return total.finish(PLAIN);
}

// Folds what all ranks have sent in the block's `line`th line.
INLINE u64 reduce_line(const Call& call, u32 line, u32 lines_log, u32 ranks) {
    if (call.fold == SUM && call.type == F32) return sum_line<Float32>(line, lines_log, ranks);
    if (call.fold == SUM && call.type == BF16) return sum_line<BFloat16>(line, lines_log, ranks);
    if (call.fold == SUM && call.type == F16) return sum_line<Float16>(line, lines_log, ranks);
    return dispatch<ReduceLine>(call, line, lines_log, ranks, arithmetic_of(call, ranks, 0, true));
}
