// Loads and stores with their ordering spelt out. All are at system scope: peers are other GPUs.
#pragma once
#include "abi.cuh"

#define INLINE __device__ __forceinline__
#define OUTLINE __device__ __noinline__

// Waits until the stream's previous kernel has ended and its writes are visible. Before it, a kernel that
// may start early reads only constants. The loader takes the comment away on GPUs that have the instruction.
INLINE void await_stream() { asm volatile("/*griddepcontrol.wait;*/" ::: "memory"); }

INLINE u32 load_relaxed(const u32* from) {
    u32 value;
    asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
    return value;
}

INLINE u64 load_relaxed(const u64* from) {
    u64 value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
    return value;
}

INLINE u64 load_acquire(const u64* from) {
    u64 value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
    return value;
}

INLINE u32 load_acquire(const u32* from) {
    u32 value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
    return value;
}

INLINE void store_relaxed(u32* to, u32 value) {
    asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

INLINE void store_relaxed(u64* to, u64 value) {
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

// After a barrier, this publishes what the whole block wrote before it.
INLINE void store_release(u64* to, u64 value) {
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

INLINE void store_release(u32* to, u32 value) {
    asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

INLINE void store_line(Line* to, u64 value, u32 flag) {
    const u64 tag = u64(flag) << 32;
    asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(tag | u32(value)), "l"(tag | value >> 32)
                 : "memory");
}

INLINE Line load_line(const Line* from) {
    Line line;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(line.halves[0]), "=l"(line.halves[1])
                 : "l"(from)
                 : "memory");
    return line;
}

INLINE bool has_flag(Line line, u32 flag) {
    return u32(line.halves[0] >> 32) == flag && u32(line.halves[1] >> 32) == flag;
}

INLINE u64 value_of(Line line) { return u32(line.halves[0]) | line.halves[1] << 32; }

// Harmless before `await_stream`, as all of a GPU's writes go through this cache.
INLINE void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// Data is read and written once, so it goes past the first-level cache.
template <class T> INLINE T load_data(const char* from) { return __ldcg(reinterpret_cast<const T*>(from)); }

// What has been read makes room for the tiles on their way. Despite its name, the hint is measured to
// act on the second-level cache.
template <> INLINE uint4 load_data(const char* from) {
    uint4 pack;
    asm volatile("ld.relaxed.gpu.global.L1::evict_first.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
                 : "l"(from)
                 : "memory");
    return pack;
}

template <class T> INLINE void store_data(char* to, T value) { __stcg(reinterpret_cast<T*>(to), value); }

OUTLINE u64 load_bytes(const char* from, u32 bytes) {
    u64 word = 0;
#pragma unroll
    for (u32 index = 0; index < 8; index++)
        if (index < bytes) word |= u64(load_data<u8>(from + index)) << 8 * index;
    return word;
}

OUTLINE void store_bytes(char* to, u64 word, u32 bytes) {
    for (u32 index = 0; index < min(bytes, 8); index++) store_data<u8>(to + index, word >> 8 * index);
}

// The first eight of `bytes` at any address, or all if they are fewer.
INLINE u64 load_word(const char* from, u32 bytes) {
    return bytes >= 8 && u64(from) % 8 == 0 ? load_data<u64>(from) : load_bytes(from, bytes);
}

INLINE void store_word(char* to, u64 word, u32 bytes) {
    if (bytes >= 8 && u64(to) % 8 == 0) store_data(to, word);
    else store_bytes(to, word, bytes);
}

template <class To, class From> INLINE To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// Sixteen bytes that no kernel of this launch writes.
template <class T> INLINE T load_constant(const T* from) {
    return bit_cast<T>(__ldg(reinterpret_cast<const uint4*>(from)));
}

INLINE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}
