// Copies and reductions of one tile by one block. Warps take turns at chunks of the tile, and each
// thread has several loads in flight before it uses one. Arrays that are filled conditionally are
// zeroed first: otherwise the compiler keeps their old values alive, and spills.
#pragma once
#include "numbers.cuh"

constexpr u32 WARP = 32, WARPS = THREADS / WARP;
constexpr u32 COPY_PACKS = 8, COPY_CHUNK = WARP * COPY_PACKS * sizeof(uint4);

// The operands of the moves under way, and for a source, the factor of its rank.
__shared__ char* addresses[MAX_OPERANDS];
__shared__ u64 source_factors[MAX_OPERANDS];

struct Move {
    u16 first;  // of its operands
    u8 sources, targets;
    u32 bytes;
    u32 turn;  // this warp's first chunk; it differs between moves, so that small ones run side by side

    INLINE char* source(u32 index) const { return addresses[first + index]; }
    INLINE char* target(u32 index) const { return addresses[first + sources + index]; }

    // The offset of this thread's first pack.
    template <class Pack, u32 PACKS> INLINE u32 start() const {
        return (turn * WARP * PACKS + threadIdx.x % WARP) * sizeof(Pack);
    }

    INLINE u32 misalignment() const {
        u32 bits = 0;
        for (u32 index = 0; index < sources + targets; index++) bits |= u32(u64(addresses[first + index]));
        return bits % 16;
    }
};

template <class Pack> INLINE void copy_packs(Move move, u32 begin, u32 end) {
    constexpr u32 PITCH = WARP * sizeof(Pack);
#pragma unroll 1
    for (u32 at = begin + move.start<Pack, COPY_PACKS>(); at < end; at += WARPS * COPY_PACKS * PITCH) {
        const char* from = move.source(0) + at;
        Pack packs[COPY_PACKS] = {};
#pragma unroll
        for (u32 index = 0; index < COPY_PACKS; index++)
            if (index * PITCH < end - at) packs[index] = load_data<Pack>(from + index * PITCH);
#pragma unroll 1
        for (u32 target = 0; target < move.targets; target++) {
            char* to = move.target(target) + at;
            if (to == from) continue;
#pragma unroll
            for (u32 index = 0; index < COPY_PACKS; index++)
                if (index * PITCH < end - at) store_data(to + index * PITCH, packs[index]);
        }
    }
}

OUTLINE void copy(Move move) {
    if (move.targets == 1 && move.source(0) == move.target(0)) return;
    const u32 misalignment = move.misalignment();
    const u32 width = misalignment == 0 ? 16 : misalignment % 4 == 0 ? 4 : misalignment % 2 == 0 ? 2 : 1;
    const u32 whole = width == 1 ? 0 : move.bytes & -width;
    if (width == 16) copy_packs<uint4>(move, 0, whole);
    if (width == 4) copy_packs<u32>(move, 0, whole);
    if (width == 2) copy_packs<u16>(move, 0, whole);
    copy_packs<u8>(move, whole, move.bytes);
}

template <class T, Family FAMILY> struct Reduce {
    using Bits = typename T::Bits;

    // Each thread folds `PACKS` packs, loading from `BATCH` sources at a time.
    template <class Pack, u32 PACKS, u32 BATCH>
    static INLINE void packs(Move move, Arithmetic how, u32 begin, u32 end) {
        constexpr u32 PITCH = WARP * sizeof(Pack);
#pragma unroll 1
        for (u32 at = begin + move.start<Pack, PACKS>(); at < end; at += WARPS * PACKS * PITCH) {
            Accumulator<T, FAMILY, Pack> totals[PACKS] = {};
#pragma unroll 1
            for (u32 base = 0; base < move.sources; base += BATCH) {
                Pack loaded[BATCH][PACKS] = {};
#pragma unroll
                for (u32 source = 0; source < BATCH; source++) {
                    if (source > 0 && base + source >= move.sources) break;
                    const char* from = move.source(base + source) + at;
#pragma unroll
                    for (u32 index = 0; index < PACKS; index++)
                        if (index * PITCH < end - at) loaded[source][index] = load_data<Pack>(from + index * PITCH);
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
#pragma unroll 1
            for (u32 target = 0; target < move.targets; target++) {
                char* to = move.target(target) + at;
#pragma unroll
                for (u32 index = 0; index < PACKS; index++)
                    if (index * PITCH < end - at) store_data(to + index * PITCH, results[index]);
            }
        }
    }

    static OUTLINE void run(Move move, Arithmetic how, u32 whole) {
        // Sixteen accumulators, whatever the type; and only sums are worth the longer code.
        constexpr u32 PACKS = FAMILY != ADDS ? 1 : sizeof(Bits) < 4 ? sizeof(Bits) : 4;
        packs<uint4, PACKS, 2>(move, how, 0, whole);
        packs<Bits, FAMILY == ADDS ? 4 : 1, 2>(move, how, whole, move.bytes);
    }
};

INLINE void reduce(Move move, const Call& call, Arithmetic how) {
    dispatch<Reduce>(call, move, how, move.misalignment() == 0 ? move.bytes / 16 * 16 : 0);
}
