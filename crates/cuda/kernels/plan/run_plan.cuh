// The kernel that runs a whole plan: zero-copy if all ranks of the machine offer their buffers, and
// otherwise staged through the slots of the arenas.
#pragma once
#include "plan/interpreter.cuh"
#include "plan/zero_copy.cuh"

// All that follows the sending of the handshake. It sets `handshake.is_direct`. Returns false, in every
// thread alike, on failure or after a peer's retraction.
INLINE bool run_iterations(const PlanArguments& arguments, Handshake& handshake, PackedOperand operand) {
    RetractionWatch watch;
    const auto watch_offers = [&] {
        if (arguments.offers) watch.poll(handshake);
    };
    // A first step that only sends goes ahead of the peers' handshakes, which hides their latency.
    Buffers* const offers = arguments.offers ? buffers : nullptr;
    if (arguments.awaits_handshake && any_failed(!handshake.receive(factors, offers, watch_offers))) return false;
    const bool is_direct = handshake.is_direct =
        arguments.offers && __syncthreads_and(!handshake.has_peer() || buffers[threadIdx.x].input);

    const Program& program = is_direct ? arguments.direct : arguments.staged;
    if (arguments.offers && !is_direct) {
        operand = operand_of(program, 0);
        if (handshake.has_peer()) release_unused(handshake, threadIdx.x);
    }
    bool is_retracted = is_direct && watch.has_found;
    for (u32 iteration = 0; iteration < program.iterations; iteration++) {
        for (u32 step = 0; step < program.steps; step++) {
            const bool is_first = iteration + step == 0;
            if (is_direct && !is_first) is_retracted = !offer_stands(handshake);
            if (!run_step(handshake, program, iteration, step, operand, is_retracted)) return false;
            const bool lacks_handshakes = is_first && !arguments.awaits_handshake;
            if (lacks_handshakes && any_failed(!handshake.receive(factors, nullptr))) return false;
        }
    }
    return !is_direct || exit_barrier(handshake);
}

// A copy of the count in `Counters`. The moves leave no register for it.
__shared__ u64 zero_copy_calls;

INLINE void run_call(const PlanArguments& arguments) {
    const Comm& comm = arguments.comm;
    const PackedOperand operand = operand_of(arguments.offers ? arguments.direct : arguments.staged, 0);
    // `buffers` holds this rank's offer to each peer until that peer's own offer replaces it. Threads that
    // read different words of the arguments are served one after another, so this is done early.
    if (threadIdx.x < comm.ranks) buffers[threadIdx.x] = arguments.offers ? arguments.offered[threadIdx.x] : Buffers{};
    if (threadIdx.x == comm.rank) buffers[comm.rank] = {arguments.call.input, arguments.call.output};
    const ArenaLookup lookup(comm);
    await_stream();

    // All loads are started before any is used, so that they take one trip to memory together.
    const u32 has_failed = load_relaxed(&comm.counters->failed);
    const u64 count = carries_count(comm) ? saved_count(comm) : 0;
    const u64 earlier_zero_copy_calls = load_relaxed(&comm.counters->zero_copy_calls);
    Handshake handshake(comm, arguments.call);
    lookup.finish(comm);
    if (carries_count(comm)) working_count() = count;
    if (threadIdx.x == 0) zero_copy_calls = earlier_zero_copy_calls;
    handshake.enter();
    if (any_failed(has_failed)) return;

    handshake.send(buffers[threadIdx.x % MAX_RANKS]);
    if (!run_iterations(arguments, handshake, operand)) {
        if (arguments.offers) retract_offer(handshake);
        return;
    }
    if (carries_count(comm)) saved_count(comm) = working_count();
    handshake.count();
    if (handshake.is_direct && blockIdx.x == 0 && threadIdx.x == 0)
        store_relaxed(&comm.status->zero_copy_calls, comm.counters->zero_copy_calls = zero_copy_calls + 1);
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void KERNEL_NAME(run_plan)(
    const __grid_constant__ PlanArguments arguments) {
    run_call(arguments);
    report_end(arguments.comm, arguments.launch);
}
