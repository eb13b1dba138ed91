// Copies and reductions of one tile by one block. Warps take interleaved parts of the tile, and each
// thread has several loads in flight before it uses one. Arrays that are filled conditionally are
// zeroed first: otherwise the compiler keeps their old values alive, and spills.
//
// What bounds a block is its multiprocessor's port to the cache, which takes 32 bytes a cycle on an H100.
// These loops fill it, so sm_90's bulk copies would gain only 4 to 7%, and take most of the shared memory.
#pragma once
#include "prims/numbers.cuh"

constexpr u32 WARP = 32, WARPS = THREADS / WARP;
constexpr u32 PACK_BYTES_PER_WARP = WARP * sizeof(uint4);
constexpr u32 COPY_PACKS = 8, COPY_BYTES_PER_WARP = COPY_PACKS * PACK_BYTES_PER_WARP;
// The loads that each thread has in flight in a long sum. More do not make a copy faster.
constexpr u32 LONG_PACKS = 16;

// The operands of the moves under way, and for a source, the factor of its rank.
__shared__ char* addresses[MAX_OPERANDS];
__shared__ u64 source_factors[MAX_OPERANDS];

struct Move {
    u16 first;  // of its operands
    u8 sources, targets;
    u32 bytes;
    u32 warp, warps;  // this warp's place among those that take part, and their number
    bool writes_output = false;  // whether the first target is a result, rather than a slot

    INLINE char* source(u32 index) const { return addresses[first + index]; }
    INLINE char* target(u32 index) const { return addresses[first + sources + index]; }

    // The offset of this thread's first pack.
    template <class Pack, u32 PACKS> INLINE u32 start() const {
        return (warp * WARP * PACKS + threadIdx.x % WARP) * sizeof(Pack);
    }

    // The most bytes, up to 16, that all operands are aligned to. The whole warp must call it.
    INLINE u32 alignment() const {
        u32 bits = 16;
#pragma unroll 1
        for (u32 index = threadIdx.x % WARP; index < sources + targets; index += WARP)
            bits |= u32(u64(addresses[first + index]));
        const auto any_has = [&](u32 mask) { return __any_sync(~0u, bits & mask); };
        return !any_has(15) ? 16 : !any_has(3) ? 4 : !any_has(1) ? 2 : 1;
    }
};

// A thread's packs lie a warp's width apart. These two skip those that do not start within `bytes`.
template <class Pack, u32 PACKS> INLINE void load_packs(Pack (&packs)[PACKS], const char* from, u32 bytes) {
#pragma unroll
    for (u32 index = 0, at = 0; index < PACKS; index++, at += WARP * sizeof(Pack))
        if (at < bytes) packs[index] = load_data<Pack>(from + at);
}

template <bool IS_RESULT = false, class Pack, u32 PACKS>
INLINE void store_packs(char* to, const Pack (&packs)[PACKS], u32 bytes) {
#pragma unroll
    for (u32 index = 0, at = 0; index < PACKS; index++, at += WARP * sizeof(Pack)) {
        if (at < bytes && IS_RESULT) store_result(to + at, packs[index]);
        if (at < bytes && !IS_RESULT) store_data(to + at, packs[index]);
    }
}

// Stores a thread's packs at offset `at` of every target but one that is `skipped`. Only long moves can push
// tiles out of the cache, so only they get the code that tells results from tiles.
template <class Pack, u32 PACKS>
INLINE void store_to_targets(Move move, u32 at, const Pack (&packs)[PACKS], u32 bytes, const char* skipped = nullptr) {
    constexpr bool IS_LONG = sizeof(packs) >= 2 * sizeof(uint4) && sizeof(Pack) == sizeof(uint4);
#pragma unroll 1
    for (u32 target = 0; target < move.targets; target++) {
        char* to = move.target(target) + at;
        if (to == skipped) continue;
        if (IS_LONG && target == 0 && move.writes_output) store_packs<true>(to, packs, bytes);
        else store_packs(to, packs, bytes);
    }
}

template <class Pack> INLINE void copy_packs(Move move, u32 begin, u32 end) {
#pragma unroll 1
    for (u32 at = begin + move.start<Pack, COPY_PACKS>(); at < end; at += move.warps * COPY_PACKS * WARP * sizeof(Pack)) {
        const char* from = move.source(0) + at;
        Pack packs[COPY_PACKS] = {};
        load_packs(packs, from, end - at);
        store_to_targets(move, at, packs, end - at, from);
    }
}

OUTLINE void copy(Move move) {
    if (move.targets == 1 && move.source(0) == move.target(0)) return;
    const u32 width = move.alignment();
    const u32 whole = width == 1 ? 0 : move.bytes & -width;
    if (width == 16) copy_packs<uint4>(move, 0, whole);
    if (width == 4) copy_packs<u32>(move, 0, whole);
    if (width == 2) copy_packs<u16>(move, 0, whole);
    if (whole < move.bytes) copy_packs<u8>(move, whole, move.bytes);
}

template <class T, Family FAMILY> struct Reduce {
    using Bits = typename T::Bits;

    // Each thread folds `PACKS` packs, loading from `BATCH` sources at a time.
    template <class Pack, u32 PACKS, u32 BATCH>
    static INLINE void in_batches(Move move, Arithmetic how, u32 begin, u32 end) {
        constexpr u32 PITCH = WARP * sizeof(Pack);
#pragma unroll 1
        for (u32 at = begin + move.start<Pack, PACKS>(); at < end; at += move.warps * PACKS * PITCH) {
            Accumulator<T, FAMILY, Pack> totals[PACKS] = {};
#pragma unroll 1
            for (u32 base = 0; base < move.sources; base += BATCH) {
                Pack loaded[BATCH][PACKS] = {};
#pragma unroll
                for (u32 source = 0; source < BATCH; source++) {
                    if (source > 0 && base + source >= move.sources) break;
                    load_packs(loaded[source], move.source(base + source) + at, end - at);
                }
#pragma unroll
                for (u32 source = 0; source < BATCH; source++) {
                    if (source > 0 && base + source >= move.sources) break;
                    const u64 factor = source_factors[move.first + base + source];
#pragma unroll
                    for (u32 index = 0; index < PACKS; index++)
                        totals[index].add(loaded[source][index], source == 0 && base == 0, base + source, factor, how);
                }
            }
            Pack results[PACKS];
#pragma unroll
            for (u32 index = 0; index < PACKS; index++) results[index] = totals[index].finish(how);
            store_to_targets(move, at, results, end - at);
        }
    }

    // Sums exactly `SOURCES` sources with `PACKS` loads of each in flight, and returns where it has stopped. There
    // are registers for that only if no load has a condition, so it leaves what would not fill a warp's turn.
    template <u32 SOURCES, u32 PACKS = LONG_PACKS / SOURCES> static INLINE u32 at_once(Move move, Arithmetic how) {
        constexpr u32 TURN_BYTES = PACKS * PACK_BYTES_PER_WARP;
        const u32 end = move.bytes / TURN_BYTES * TURN_BYTES;
#pragma unroll 1
        for (u32 at = move.start<uint4, PACKS>(); at < end; at += move.warps * TURN_BYTES) {
            uint4 loaded[SOURCES][PACKS], results[PACKS];
#pragma unroll
            for (u32 source = 0; source < SOURCES; source++) load_packs(loaded[source], move.source(source) + at, ~0u);
            // Without this the assembler saves registers by putting off a third of the loads.
            __syncwarp();
#pragma unroll
            for (u32 index = 0; index < PACKS; index++) {
                Accumulator<T, FAMILY, uint4> total = {};
#pragma unroll
                for (u32 source = 0; source < SOURCES; source++)
                    total.add(loaded[source][index], source == 0, source, source_factors[move.first + source], how);
                results[index] = total.finish(how);
            }
            store_to_targets(move, at, results, ~0u);
        }
        return end;
    }

    // The common sums. A move that gives each thread only a few packs is spread over all its warps, and waits
    // for memory once.
    static INLINE void sum_floats(Move move, Arithmetic how, u32 whole) {
        const u32 row = move.warps * PACK_BYTES_PER_WARP;
        if (whole <= row) return in_batches<uint4, 1, 8>(move, how, 0, whole);
        u32 done = 0;
        if (move.sources == 8) done = at_once<8>(move, how);
        else if (move.sources == 4 && whole > 2 * row) done = at_once<4>(move, how);
        else if (move.sources == 4) done = at_once<4, 2>(move, how);
        else if (move.sources == 2 && whole > 4 * row) done = at_once<2>(move, how);
        else if (move.sources == 2 && whole > 2 * row) done = at_once<2, 4>(move, how);
        else if (move.sources == 2) done = at_once<2, 2>(move, how);
        // The rest goes to the last warps, which have had the fewest turns.
        move.warp = move.warps - 1 - move.warp;
        in_batches<uint4, 2, 4>(move, how, done, whole);
    }

    // The first `whole` bytes are packs of sixteen.
    static OUTLINE void run(Move move, Arithmetic how, u32 whole) {
        if constexpr (FAMILY == ADDS && !T::IS_INTEGER && (sizeof(Bits) == 2 || sizeof(Bits) == 4)) {
            sum_floats(move, how, whole);
        } else if constexpr (FAMILY == ADDS && sizeof(Bits) >= 4) {
            in_batches<uint4, 4, 2>(move, how, 0, whole);
        } else {
            // The rest are too rare for more code, all of which the driver must compile.
            in_batches<uint4, 1, 2>(move, how, 0, whole);
        }
        if (whole < move.bytes) in_batches<Bits, FAMILY == ADDS ? 4 : 1, 2>(move, how, whole, move.bytes);
    }
};

INLINE void reduce(Move move, const Call& call, Arithmetic how) {
    const u32 whole = move.alignment() == 16 ? move.bytes / 16 * 16 : 0;
    // The commonest reductions go ahead of the dispatch, whose branches a short call would notice.
    if (call.fold == SUM && call.data_type == F32) return Reduce<Float32, ADDS>::run(move, how, whole);
    if (call.fold == SUM && call.data_type == BF16) return Reduce<BFloat16, ADDS>::run(move, how, whole);
    if (call.fold == SUM && call.data_type == F16) return Reduce<Float16, ADDS>::run(move, how, whole);
    dispatch<Reduce>(call, move, how, whole);
}
