// Any small collective, in one trip between GPUs.
#pragma once
#include "errand.cuh"

INLINE u32 bytes_between(const Call& call, u32 from, u32 to) {
    return (call.all_send || from == call.root) && (call.all_receive || to == call.root) ? call.bytes : 0;
}

INLINE void write_output(const Comm& comm, const Call& call, u32 lines_log) {
    const u32 blocks = call.all_send && !call.reduces ? comm.ranks : 1, bytes = call.bytes;
    const u64* words = received + (call.all_send ? 0 : call.root << lines_log);
#pragma unroll 1
    for (u32 index = worker(); index < blocks << lines_log; index += blockDim.x) {
        const u32 block = index >> lines_log, offset = (((blockIdx.x - block) << lines_log) + index) * 8;
        if (offset >= bytes) continue;
        const u64 word = call.reduces ? reduce_line(call, index, lines_log, comm.ranks) : words[index];
        store_word(call.output + (block * bytes + offset), word, bytes - offset);
    }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void one_shot(const __grid_constant__ Comm comm,
                                                                  const __grid_constant__ Call call,
                                                                  const Spread spread) {
    Errand errand(comm, spread);
    const char* input = call.input + (call.split ? errand.rank * u32(call.bytes) : 0);
    errand.run(call, input, bytes_between(call, comm.rank, errand.rank), bytes_between(call, errand.rank, comm.rank), [&] {
        if (call.all_receive || comm.rank == call.root) write_output(comm, call, spread.lines_log);
        return true;
    });
}
