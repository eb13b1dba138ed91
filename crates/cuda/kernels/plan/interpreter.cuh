// Runs the steps of a plan. Each block runs one channel's plan, over links of its own to the block of
// the same index on each peer.
//
// A step has three phases, with barriers between them. First thread `i` finds the address of operand `i`
// and waits for its slot, if it has one. Then the warps run the step's moves. Then the peers, or the proxy,
// are told which slots are full or free.
#pragma once
#include "plan/notices.cuh"
#include "plan/zero_copy.cuh"
#include "prims/handshake.cuh"
#include "prims/moves.cuh"
#include "prims/proxy_fifo.cuh"

// For each operand of the current step.
__shared__ Head heads[MAX_OPERANDS];
__shared__ u32 operand_bytes[MAX_OPERANDS];
// For the first operand of each move: the warps that run the move, as bits, and the first of them.
__shared__ u16 warp_sets[MAX_OPERANDS];
__shared__ u8 first_warps[MAX_OPERANDS];
// For each rank of this machine. `messages` is a copy of the block's counts in `Counters`.
__shared__ u64 messages[MAX_RANKS][LINKS][2];
__shared__ u64 factors[MAX_RANKS];
__shared__ Buffers buffers[MAX_RANKS];

// The first threads each carry one word of `messages` from one launch to the next.
INLINE bool carries_count(const Comm& comm) { return threadIdx.x < comm.ranks * LINKS * 2; }
INLINE u64& saved_count(const Comm& comm) { return (&comm.counters->blocks[blockIdx.x].messages[0][0][0])[threadIdx.x]; }
INLINE u64& working_count() { return (&messages[0][0][0])[threadIdx.x]; }

// This thread's entry in a step, if it has one.
INLINE const Entry* entry_of(const Program& program, u32 step) {
    const u32 row = blockIdx.x % program.channels * program.steps + step;
    return program.entries + row * program.width + threadIdx.x;
}

// An `Operand` as it was loaded. Taking it apart would make the thread wait for the load.
using PackedOperand = uint4;

INLINE PackedOperand operand_of(const Program& program, u32 step) {
    if (threadIdx.x >= program.width) return {};
    return __ldg(reinterpret_cast<const PackedOperand*>(&entry_of(program, step)->operand));
}

// Gives the move that starts at this thread's operand as many warps as its `bytes` can keep busy. Short
// moves get different warps, and so run side by side.
INLINE void assign_warps(Head head, u32 bytes) {
    const u32 wanted = head.action & REDUCES ? (bytes + PACK_BYTES_PER_WARP - 1) / PACK_BYTES_PER_WARP
                                             : (bytes + COPY_BYTES_PER_WARP - 1) / COPY_BYTES_PER_WARP;
    // Most moves have two operands, so half the operand's index is about the move's.
    const u32 first = threadIdx.x / 2 * wanted % WARPS, set = ((1 << min(wanted, WARPS)) - 1) << first;
    warp_sets[threadIdx.x] = set | set >> WARPS;
    first_warps[threadIdx.x] = first;
}

// Works out the address of this thread's operand, waits for its slot, and leaves the notice that will hand the
// slot on. Returns false on failure.
INLINE bool prepare(const Handshake& handshake, const Program& program, u32 iteration, u32 step, Operand operand,
                    Notice* list) {
    const Comm& comm = handshake.comm;
    const Call& call = handshake.call;
    if (threadIdx.x >= program.width) return true;
    const Head head = heads[threadIdx.x] = operand.head;
    const bool is_target = head.action & IS_TARGET;
    // Before its lag has passed, the round wraps to a large number.
    const u32 round = iteration - operand.lag, peer = head.rank;
    warp_sets[threadIdx.x] = 0;
    Notice& notice = list[threadIdx.x] = {};
    if (head.place == NOWHERE || round >= program.rounds) return true;

    const u64 grid_round = u64(round) * gridDim.x + blockIdx.x;
    const u64 start = min((grid_round * program.slices + operand.slice) * program.tile_bytes, call.bytes);
    const u32 bytes = operand_bytes[threadIdx.x] = min(u64(operand.span) * program.tile_bytes, call.bytes - start);
    if (head.action & STARTS_MOVE) assign_warps(head, bytes);
    char*& address = addresses[threadIdx.x];
    if (head.place == NETWORK) {
        Label label{call.signature, handshake.own_factor(), handshake.number, bytes};
        const Remote remote = load_constant(&entry_of(program, step)->remote);
        const bool is_optional = call.only_gives && (is_target || peer == call.root);
        FifoMessage message;
        const auto is_called_off = [&] { return uses_retracted_buffers(handshake); };
        address = message.open(comm, remote, blockIdx.x * LINKS, peer, is_target, label, is_optional, is_called_off);
        source_factors[threadIdx.x] = label.factor;
        notice = {message.counter(is_target), message.index + 1, true, is_target};
        return address;
    }
    source_factors[threadIdx.x] = factors[peer];
    if (head.place != LINK) {
        char* buffer = head.place == INPUT ? buffers[peer].input : buffers[peer].output;
        address = buffer + operand.chunk * call.bytes + start;
        return true;
    }
    const u64 message = messages[peer][head.link][is_target]++;
    Port *const own = port(comm, comm.rank, peer), *const theirs = port(comm, peer, comm.rank);
    notice = {(is_target ? theirs->arrived : theirs->consumed) + head.link, message + 1, false, is_target};
    if (is_target) {
        address = tile(comm, peer, comm.rank, head.link, message);
        const u64 must_be_consumed = max(message + 1, u64(LINK_DEPTH)) - LINK_DEPTH;
        return wait_to_reach(comm, peer, &own->consumed[head.link], must_be_consumed, [&] { return call.only_gives; });
    }
    address = tile(comm, comm.rank, peer, head.link, message);
    return wait_to_reach(comm, peer, &own->arrived[head.link], message + 1, [&] { return has_root_left(comm, call); });
}

// Runs this warp's part of the move whose first operand is `first`.
INLINE void run_move(const Comm& comm, const Call& call, u32 first) {
    const Head head = heads[first];
    const u32 warp = (threadIdx.x / WARP - first_warps[first]) % WARPS, warps = __popc(warp_sets[first]);
    const bool writes_output = heads[first + head.sources].place == OUTPUT;
    const Move move{u16(first), head.sources, head.targets, operand_bytes[first], warp, warps, writes_output};
    if (!(head.action & REDUCES)) return copy(move);
    reduce(move, call, arithmetic_of(call, comm.all_ranks, head.partials, head.action & FINISHES));
}

// Each warp runs the moves to which it is assigned. Its lanes look at 32 operands at a time. Odd warps go
// backwards, so that a block sends and receives at once, and both directions of a link are busy.
INLINE void run_moves(const Comm& comm, const Call& call, u32 width) {
    const auto operand_at = [&](u32 place) { return threadIdx.x / WARP % 2 ? width - 1 - place : place; };
#pragma unroll 1
    for (u32 base = 0; base < width; base += WARP) {
        const u32 place = base + threadIdx.x % WARP;
        u32 own = __ballot_sync(~0u, place < width && warp_sets[operand_at(place)] >> threadIdx.x / WARP & 1);
#pragma unroll 1
        for (; own != 0; own &= own - 1) run_move(comm, call, operand_at(base + __ffs(own) - 1));
    }
}

// Runs one step, unless some thread `has_failed` already. `operand` is this thread's, and is replaced by
// that of the next step. Returns false on failure, in every thread alike.
INLINE bool run_step(const Handshake& handshake, const Program& program, u32 iteration, u32 step,
                     PackedOperand& operand, bool has_failed) {
    const Comm& comm = handshake.comm;
    Notice* const list = notices[(iteration * program.steps + step) % 2];
    const bool is_prepared = prepare(handshake, program, iteration, step, bit_cast<Operand>(operand), list);
    if (any_failed(!is_prepared || has_failed)) return false;
    run_moves(comm, handshake.call, program.width);
    // Loaded here so that the barrier hides its latency.
    operand = operand_of(program, step + 1 < program.steps ? step + 1 : 0);
    __syncthreads();
    if (threadIdx.x / WARP == WARPS - 1) post(list, program.width);
    // The next step finds its place in a proxy FIFO by the count that has just been posted.
    if (comm.ranks != comm.all_ranks) __syncthreads();
    return true;
}
