// An all-reduce too large for `one_shot`, in two trips: each rank reduces a slice, and shares it.
#pragma once
#include "errand.cuh"

// Each trip has half of a set of lines.
constexpr u32 SECOND_TRIP = SET_LINES / 2;

extern "C" __global__ __launch_bounds__(THREADS, 1) void two_shot(const __grid_constant__ Comm comm,
                                                                  const __grid_constant__ Call call,
                                                                  const Spread spread) {
    Errand errand(comm, spread);
    const auto start_of = [&](u32 rank) { return min(rank * spread.slice_bytes, u32(call.bytes)); };
    const u32 start = start_of(errand.rank), theirs = start_of(errand.rank + 1) - start;
    const u32 own = start_of(comm.rank + 1) - start_of(comm.rank);
    errand.run(call, call.input + start, theirs, own, [&] {
        // Lines past the slice's end give junk, which goes nowhere.
        u64* totals = received + (comm.rank << spread.lines_log);
        if (worker() < 1 << spread.lines_log) totals[worker()] = reduce_line(call, worker(), spread.lines_log, comm.ranks);
        __syncthreads();
        errand.for_each(errand.rank == comm.rank ? 0 : errand.share(own), [&](u32, u32 at) {
            store_line(errand.to + SECOND_TRIP + at, totals[errand.line + at], errand.flag);
        });
        const u32 share = errand.share(theirs);
        if (any_failed(!errand.receive(SECOND_TRIP, share))) return false;
        char* output = call.output + start + errand.offset;
        errand.for_each(share, [&](u32, u32 at) { store_word(output + at * 8, errand.words[at], share - at * 8); });
        return true;
    });
}
