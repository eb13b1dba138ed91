// Time slicing: collectives between processes that share one GPU without MPS.
//
// The GPU runs one process at a time, for milliseconds, so a kernel that spins for a peer wastes its whole
// slice. A stream that waits gives the GPU up at once. So each launch runs one iteration of a one-shot or
// two-shot plan, in which an iteration needs only what the peers did in earlier ones. A block that ends an
// iteration other than the last fences, and adds a token for each peer in pinned host memory. Before the
// next launch the stream waits until it has a token from every block of every peer, and each block of that
// launch takes one back. Tokens only decide when a kernel starts: it still checks the handshake and the
// slots' counts. So the host may add tokens to end a wait, and the kernel then finds out why.
#pragma once
#include "plan/interpreter.cuh"

INLINE u32* tokens(const TimeSlicedArguments& arguments, u32 receiver, u32 sender) {
    return arguments.tokens + receiver * MAX_RANKS + sender;
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void KERNEL_NAME(run_plan_iteration)(
    const __grid_constant__ TimeSlicedArguments arguments) {
    const Comm& comm = arguments.comm;
    const Program& program = arguments.program;
    if (threadIdx.x == 0) buffers[comm.rank] = {arguments.call.input, arguments.call.output};
    if (carries_count(comm)) working_count() = saved_count(comm);
    find_arenas(comm);
    const Handshake handshake(comm, arguments.call);
    handshake.enter();
    // The call waits between its launches, where no thread sees that. So it is timed from the first.
    if (threadIdx.x == 0 && blockIdx.x == 0) {
        if (arguments.iteration == 0) comm.counters->clock_started = nanoseconds();
        clock_started = comm.counters->clock_started;
    }
    if (any_failed(load_relaxed(&comm.counters->failed))) return;

    if (arguments.iteration == 0) handshake.send({});
    else if (handshake.has_peer()) atomicSub_system(tokens(arguments, comm.rank, threadIdx.x), 1);
    if (arguments.awaits_handshake && any_failed(!handshake.receive(factors, nullptr))) return;
    PackedOperand operand = operand_of(program, 0);
    for (u32 step = 0; step < program.steps; step++)
        if (!run_step(handshake, program, arguments.iteration, step, operand, false)) return;
    // A peer that gets a token should find its slots ready.
    __syncthreads();

    if (carries_count(comm)) saved_count(comm) = working_count();
    const bool is_last = arguments.iteration + 1 == program.iterations;
    // No kernel runs while the stream waits, so this one reports that wait in advance.
    if (threadIdx.x == 0 && blockIdx.x == 0) report_stall(comm.status, is_last ? 0 : IN_STREAM);
    if (is_last) return handshake.count();
    __threadfence_system();
    if (handshake.has_peer()) atomicAdd_system(tokens(arguments, threadIdx.x, comm.rank), 1);
}
