// One-shot for small messages, tuned by hand. Data travels in lines, which carry their own flags,
// so a call costs one trip between GPUs and no fence. It gives the bits of the one-shot plan.
#pragma once
#include "greeting.cuh"
#include "numbers.cuh"

// Flags repeat after this many calls, so each set of lines is wiped on its last use before that.
constexpr u32 FLAG_PERIOD = 4096;
constexpr u32 LINE_BATCH = 4;

__shared__ u64 small_factors[MAX_RANKS];
__shared__ u64 received[LINE_BATCH][THREADS];

// One thread's eight bytes of every block.
struct Share {
    u64 offset;
    u32 bytes, line, flag;

    INLINE u32 parity() const { return flag % 2; }
};

OUTLINE Line wait_for_line(const Comm& comm, u32 peer, const Line* from, u32 flag) {
    Line line;
    wait_for(comm, peer, [&] { return has_flag(line = load_line(from), flag); });
    return line;
}

// Fills `received` with the words of ranks `base` and up; this rank's is `own`. After a failure they
// are junk. Going through shared memory lets this code exist once, not once for every type.
OUTLINE void receive_batch(const Comm& comm, Share share, u32 base, u32 end, u64 own) {
    const auto is_peer = [&](u32 rank) { return rank < end && rank != comm.rank; };
    const auto line_of = [&](u32 peer) { return lines(comm, comm.rank, peer, share.parity()) + share.line; };
    Line loaded[LINE_BATCH] = {};
#pragma unroll
    for (u32 index = 0; index < LINE_BATCH; index++)
        if (is_peer(base + index)) loaded[index] = load_line(line_of(base + index));
#pragma unroll
    for (u32 index = 0; index < LINE_BATCH; index++) {
        const u32 rank = base + index;
        if (is_peer(rank) && !has_flag(loaded[index], share.flag))
            loaded[index] = wait_for_line(comm, rank, line_of(rank), share.flag);
        received[index][threadIdx.x] = is_peer(rank) ? value_of(loaded[index]) : own;
    }
}

template <class T, Family FAMILY> struct ReduceLines {
    static OUTLINE u64 run(const Comm* comm, Share share, Arithmetic how, u64 own) {
        Accumulator<T, FAMILY, u64> total = {};
#pragma unroll 1
        for (u32 rank = 0; rank < comm->ranks; rank++) {
            if (rank % LINE_BATCH == 0) receive_batch(*comm, share, rank, comm->ranks, own);
            total.add(received[rank % LINE_BATCH][threadIdx.x], rank == 0, rank, small_factors[rank], how);
        }
        return total.finish(how);
    }
};

// Sends this thread's share to every receiver, and returns the word that is meant for this rank.
INLINE u64 send(const Comm& comm, const Call& call, Share share) {
    const auto word_for = [&](u32 rank) {
        return load_word(call.input + rank * call.bytes + share.offset, share.bytes);
    };
    const u64 own = word_for(call.split ? comm.rank : 0);
    const u32 end = call.all_receive ? comm.ranks : call.root + 1;
    for (u32 base = call.all_receive ? 0 : call.root; base < end; base += LINE_BATCH) {
        u64 words[LINE_BATCH];
#pragma unroll
        for (u32 index = 0; index < LINE_BATCH; index++)
            words[index] = call.split && base + index < end ? word_for(base + index) : own;
#pragma unroll
        for (u32 index = 0; index < LINE_BATCH; index++)
            if (const u32 peer = base + index; peer < end && peer != comm.rank)
                store_line(lines(comm, peer, comm.rank, share.parity()) + share.line, words[index], share.flag);
    }
    return own;
}

INLINE void combine(const Comm& comm, const Call& call, Share share, u64 own) {
    char* output = call.output + share.offset;
    if (call.reduces) {
        const u64 total = dispatch<ReduceLines>(call, &comm, share, arithmetic_of(call, comm.ranks, 0, true), own);
        return store_word(output, total, share.bytes);
    }
    const u32 first = call.all_send ? 0 : call.root, senders = call.all_send ? comm.ranks : 1;
    for (u32 block = 0; block < senders; block++) {
        if (block % LINE_BATCH == 0) receive_batch(comm, share, first + block, first + senders, own);
        store_word(output + block * call.bytes, received[block % LINE_BATCH][threadIdx.x], share.bytes);
    }
}

OUTLINE void wipe(const Comm& comm, u32 parity) {
    __syncthreads();
    for (u32 peer = 0; peer < comm.ranks; peer++)
        for (u32 line = threadIdx.x; peer != comm.rank && line < LINES_PER_THREAD * THREADS; line += blockDim.x)
            store_line(lines(comm, comm.rank, peer, parity) + line, 0, 0);
    // Peers write these lines again only once this rank's next kernel has greeted them.
    __threadfence_system();
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void one_shot(const __grid_constant__ Comm comm,
                                                                  const __grid_constant__ Call call) {
    await_stream();
    const Greeting greeting(comm, call);
    u64& small_calls = comm.counters->blocks[blockIdx.x].small_calls;
    const u32 flag = small_calls % FLAG_PERIOD + 1;
    greeting.enter();
    if (any_failed(load_relaxed(&comm.counters->failed))) return;
    greeting.send({});

    const auto share = [&](u32 turn) {
        const u64 offset = ((turn * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x) * 8;
        return Share{offset, u32(min(8ull, call.bytes - min(offset, call.bytes))), turn * THREADS + threadIdx.x, flag};
    };
    static_assert(LINES_PER_THREAD == 2);
    u64 own[2] = {};
    if (call.all_send || comm.rank == call.root) {
#pragma unroll
        for (u32 turn = 0; turn < 2; turn++)
            if (share(turn).bytes > 0) own[turn] = send(comm, call, share(turn));
    }
    if (any_failed(!greeting.hear(small_factors, nullptr))) return;
    greeting.count();
    if (threadIdx.x == 0) small_calls = flag;
    if (call.all_receive || comm.rank == call.root) {
#pragma unroll 1
        for (u32 turn = 0; turn < 2 && share(turn).bytes > 0; turn++)
            combine(comm, call, share(turn), turn ? own[1] : own[0]);
    }
    if (flag > FLAG_PERIOD - 2) wipe(comm, flag % 2);
}
