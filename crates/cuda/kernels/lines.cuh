// Small messages travel in lines, which carry their own flags: one trip between GPUs, and no fence.
// Two sets of lines take turns.
#pragma once
#include "wait.cuh"

// Flags repeat after this many messages, so each set is wiped on its last use before that.
constexpr u32 FLAG_PERIOD = 4096;

INLINE u32 flag_of(u64 message) { return message % FLAG_PERIOD + 1; }

INLINE bool is_time_to_wipe(u32 flag) { return flag > FLAG_PERIOD - 2; }

// Call it after a barrier, by which the lines have been read, and let peers know after another.
OUTLINE void wipe(Line* set) {
    for (u32 line = threadIdx.x; line < SET_LINES; line += blockDim.x) store_line(set + line, 0, 0);
    __threadfence_system();
}

// Returns a line without the flag on failure.
OUTLINE Line wait_for_line(const Comm& comm, u32 peer, const Line* from, u32 flag) {
    Line line;
    wait_for(comm, peer, [&] { return has_flag(line = load_line(from), flag); });
    return line;
}
