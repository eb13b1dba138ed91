// Runs any plan. Each block is a channel of its own, with its own links to its twins.
#pragma once
#include "greeting.cuh"
#include "moves.cuh"

// How long a failed rank keeps its buffers for peers that may still be using them.
constexpr u64 GRACE_NANOSECONDS = 100'000'000;

__shared__ Operand operands[MAX_OPERANDS];
__shared__ u32 operand_bytes[MAX_OPERANDS];
__shared__ u64 messages[MAX_RANKS][LANES][2];
__shared__ u64 factors[MAX_RANKS];
__shared__ Buffers buffers[MAX_RANKS];

// One operand of a step, looked after by the thread of the same index.
struct Duty {
    Operand operand;
    bool is_active;

    INLINE bool is_target() const { return operand.action & IS_TARGET; }
    INLINE u64& count() const { return messages[operand.rank][operand.index][is_target()]; }

    // Works out the operand's address, and waits for its link. Returns false on failure.
    INLINE bool prepare(const PlanArguments& arguments, const Program& program, u32 iteration, u32 step) {
        const Comm& comm = arguments.comm;
        const Call& call = arguments.call;
        is_active = false;
        if (threadIdx.x >= program.width) return true;
        const u64* encoded = reinterpret_cast<const u64*>(program.operands) + step * program.width + threadIdx.x;
        operands[threadIdx.x] = operand = bit_cast<Operand>(__ldg(encoded));
        const u32 round = iteration - operand.lag, peer = operand.rank;
        operand_bytes[threadIdx.x] = 0;
        is_active = operand.place != NOWHERE && round < program.rounds;
        if (!is_active) return true;

        const u64 within = min((u64(round) * gridDim.x + blockIdx.x) * program.tile_bytes, program.slice_bytes);
        const u64 start = min(operand.slice * program.slice_bytes + within, call.bytes);
        operand_bytes[threadIdx.x] = min(u64(program.tile_bytes), min(program.slice_bytes - within, call.bytes - start));
        source_factors[threadIdx.x] = factors[peer];
        if (operand.place != LINK) {
            char* buffer = operand.place == INPUT ? buffers[peer].input : buffers[peer].output;
            addresses[threadIdx.x] = buffer + operand.index * call.bytes + start;
            return true;
        }
        const u64 message = count();
        const Port* own = port(comm, comm.rank, peer);
        if (is_target()) {
            addresses[threadIdx.x] = tile(comm, peer, comm.rank, operand.index, message);
            return wait_to_reach(comm, peer, &own->consumed[operand.index], max(message + 1, u64(LINK_DEPTH)) - LINK_DEPTH);
        }
        addresses[threadIdx.x] = tile(comm, comm.rank, peer, operand.index, message);
        return wait_to_reach(comm, peer, &own->arrived[operand.index], message + 1);
    }

    // Call it after the barrier that ends the step's moves.
    INLINE void signal(const Comm& comm) const {
        if (!is_active || operand.place != LINK) return;
        Port* theirs = port(comm, operand.rank, comm.rank);
        // Handing a slot back needs no fence: its loads returned before their values were stored.
        if (is_target()) store_release(&theirs->arrived[operand.index], ++count());
        else store_relaxed(&theirs->consumed[operand.index], ++count());
    }
};

INLINE void run_moves(const PlanArguments& arguments, u32 width) {
    u32 turn = threadIdx.x / WARP;
    for (u32 first = 0; first < width && operands[first].place != NOWHERE;) {
        const Operand head = operands[first];
        const Move move{u16(first), head.sources, head.targets, operand_bytes[first], turn % WARPS};
        first += head.sources + head.targets;
        if (move.bytes == 0) continue;
        if (head.action & REDUCES) {
            const bool continues = head.action & CONTINUES, finishes = head.action & FINISHES;
            reduce(move, arguments.call, arithmetic_of(arguments.call, arguments.comm.ranks, continues, finishes));
        } else {
            copy(move);
        }
        turn -= (move.bytes + COPY_CHUNK - 1) / COPY_CHUNK;
    }
}

// The exit barrier of a direct plan. A rank that `has_failed` takes back its offer, and then still
// gives peers that have taken it some time to finish.
INLINE void part(const Greeting& greeting, bool has_failed) {
    if (!greeting.has_peer()) return;
    const Comm& comm = greeting.comm;
    const u64* parted = &port(comm, comm.rank, threadIdx.x)->parted;
    if (!has_failed) {
        store_release(&port(comm, threadIdx.x, comm.rank)->parted, greeting.number);
        if (wait_to_reach(comm, threadIdx.x, parted, greeting.number)) return;
    }
    store_line(greeting.outgoing() + OFFERED_INPUT, 0, greeting.number);
    const u64 deadline = nanoseconds() + GRACE_NANOSECONDS;
    while (load_acquire(parted) < greeting.number && nanoseconds() < deadline) {}
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void run_plan(const __grid_constant__ PlanArguments arguments) {
    const Comm& comm = arguments.comm;
    const Greeting greeting(comm, arguments.call);
    u64* saved_messages = &comm.counters->blocks[blockIdx.x].messages[0][0][0];
    const bool keeps_count = threadIdx.x < comm.ranks * LANES * 2;
    if (keeps_count) (&messages[0][0][0])[threadIdx.x] = saved_messages[threadIdx.x];
    if (threadIdx.x == 0) buffers[comm.rank] = {arguments.call.input, arguments.call.output};
    if (any_failed(load_relaxed(&comm.counters->failed))) return;

    // A rank that offers nothing knows that the call is staged, and need not hear first.
    greeting.send(arguments.offers ? arguments.offered[threadIdx.x % DIRECT_RANKS] : Buffers{});
    bool has_heard = arguments.hears_first, is_direct = false;
    if (has_heard && any_failed(!greeting.hear(factors, buffers))) {
        if (arguments.offers) part(greeting, true);
        return;
    }
    if (arguments.offers) is_direct = __syncthreads_and(!greeting.has_peer() || buffers[threadIdx.x].input);

    const Program& program = is_direct ? arguments.direct : arguments.staged;
    for (u32 iteration = 0; iteration < program.iterations; iteration++) {
        for (u32 step = 0; step < program.steps; step++) {
            Duty duty;
            if (any_failed(!duty.prepare(arguments, program, iteration, step))) return;
            run_moves(arguments, program.width);
            __syncthreads();
            duty.signal(comm);
            // The next step may give a link to another thread.
            if (any_failed(!has_heard && !greeting.hear(factors, nullptr))) return;
            has_heard = true;
        }
    }
    if (is_direct) part(greeting, false);
    if (keeps_count) saved_messages[threadIdx.x] = (&messages[0][0][0])[threadIdx.x];
    greeting.count();
}
