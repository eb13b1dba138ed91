// What the host and the kernels share. `src/abi/mod.rs` mirrors it, and a test there compiles this file
// against every size, offset and value of the mirror.
//
// Kernels know the ranks of their machine by their indices on it. A `peer` in a report to the host is
// such an index, or `MAX_RANKS` plus the rank of a peer on another machine.
#pragma once

// A kernel's symbol. Trace analysers count a kernel as communication only if it is named like NCCL's.
#define KERNEL_NAME(name) ncclKernel_allhands_##name

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 THREADS = 512;   // in a block, at most
constexpr u32 MAX_RANKS = 64;  // on one machine
constexpr u32 MAX_BLOCKS = 64;
constexpr u32 MAX_STRIPES = 32;              // the parallel links for sends to one peer
constexpr u32 MAX_OPERANDS = 6 * MAX_RANKS;  // in a step of a plan
constexpr u32 DIRECT_RANKS = 16;             // in a zero-copy collective, at most
constexpr u32 LINKS = 2;                     // from a block to each peer
constexpr u32 LINK_DEPTH = 2;                // the slots of a link on this machine
constexpr u32 NET_DEPTH = 4;                 // the slots of a proxy FIFO, in each direction
constexpr u32 SET_PACKETS = 1024;            // LL packets from one peer to one block in one call
constexpr u32 BLOCK_PACKETS = 4096;          // the same from all ranks together
constexpr u32 PASS_WORDS = 2048;             // in a message of an LL plan, at most
constexpr u32 MAX_LL_MOVES = 2 * MAX_RANKS;  // in an LL plan
constexpr u32 INLINE_TRANSFERS = 16;         // the sends and receives that fit in a kernel's arguments
constexpr u32 TILE_UNIT = 128;               // the bytes in which a transfer's tile is measured
constexpr u32 UPLOAD_PACKS = 240;            // the 16-byte packs that fit in a kernel's arguments

enum DataType : u8 { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2 };
enum Fold : u8 { SUM, PRODUCT, MAX, MIN, DIVIDED_SUM, SCALED_SUM };
enum Trouble : u32 { NO_TROUBLE, MISMATCH, DEPARTURE, BAD_PROBE };
enum WarningKind : u32 { TYPES_DIFFER, UNRECEIVED, WARNING_KINDS };

// What the host knows of a peer. LEFT is a destroy or an abort, and LOST is death or silence.
enum Presence : u32 { PRESENT, LOST, LEFT };

// Fields of a call's signature, which `allhands_core::Signature` defines.
constexpr u64 SIGNATURE_MOVES_BYTES = 8;
constexpr u64 SIGNATURE_TYPE_BITS = 0xf0;
constexpr u32 SIGNATURE_TYPE_SHIFT = 4;

// Eight bytes of data in the LL protocol: see `ll/packets.cuh`.
struct alignas(16) Packet {
    u64 halves[2];
};

// What one block of one peer writes to this rank, apart from data. An arena starts with these.
struct alignas(256) Port {
    Packet handshakes[2][4];  // for even and odd calls
    u64 arrived[LINKS];       // the messages that the peer has sent
    u64 consumed[LINKS];      // the messages of this rank that the peer has read
    u64 finished_call;        // the latest call in which the peer has reached the exit barrier
    u64 released;             // the latest call in which the peer has said that it will not use this rank's buffers
    u64 retracted;            // the call in which the peer has taken its own buffers back
    u64 probe;                // the test pattern of start-up
    u64 signals;              // the signals that the peer has given; only in its first port
    u64 ll_passes;            // the latest pass of an LL plan that the peer has begun, unless a call began with it
};

// What a peer says of a transfer that may be zero-copy: see `p2p/zero_copy.cuh`. The counts name the transfer
// by its first message on the stripe.
struct StripeClaims {
    u64 offer;      // its buffer as this rank sees it, or 0
    u64 claimed;    // the latest transfer in which it may use this rank's buffer
    u64 released;   // the latest in which it has stopped
    u64 retracted;  // the one in which it has taken its own buffer back
};

// The same as a `Port` for sends and receives: one for each peer and stripe.
struct alignas(128) StripePort {
    u64 arrived;
    u64 consumed;
    Packet signatures[LINK_DEPTH];
    StripeClaims claims[2];  // as the receiver, and as the sender
};

// The header of a message over the network. `number` counts collectives, and is 0 in a send.
struct Label {
    u64 signature, factor, number, bytes;
};

// Each side's counts have a cache line of their own. They wrap.
struct alignas(128) ProxyCounts {
    u32 arrived, credited;
    u32 gone;  // a `Presence`
};

struct alignas(128) KernelCounts {
    u32 sent, consumed;
};

// One channel to and from a rank of another machine: see `prims/proxy_fifo.cuh`.
struct ProxyFifo {
    ProxyCounts by_proxy;
    KernelCounts by_kernel;
    Label incoming[NET_DEPTH], outgoing[NET_DEPTH];
};

// The first of some adjacent channels to one peer: its FIFO, and its slots in one direction.
struct alignas(16) Remote {
    ProxyFifo* fifo;
    char* slots;
};

// Device memory that only this rank's kernels touch. The counts live here, and not in arguments, so that
// graphs can be replayed.
struct Counters {
    struct Block {
        u64 calls;                          // the collectives that this block has run
        u64 ll_calls;                       // those of them that used LL, modulo the period of its flags
        u64 ll_passes;                      // the passes of LL plans, which have packets of their own
        u64 collectives;                    // all collectives, also those whose grids lacked this block
        u64 messages[MAX_RANKS][LINKS][2];  // received, sent
    } blocks[MAX_BLOCKS];
    u64 stripes[MAX_RANKS][2][MAX_STRIPES];  // messages received, sent
    u64 zero_copy_calls;                     // the collectives that block 0 has finished zero-copy
    u64 timings;                             // the calls that have been timed
    u64 clock_started;                       // block 0's, between the launches of a time-sliced call
    u32 failed;
    u32 ended_blocks;  // of the launch that is running, if the proxy follows it
    u32 warned[WARNING_KINDS];
    u64 signals[MAX_RANKS][2];  // awaited, given
    u64 signal_launches;
};

// What a block is waiting for. The host clears `peer` when it has looked, unless that is IN_STREAM.
struct Stall {
    u64 peer;  // plus one, so that 0 means no wait
    u64 signature;
    u64 mark;  // a collective's number, or a count that changes as a transfer goes on
    u64 seal;  // a hash of the three, as the host may read while they are rewritten
};
constexpr u64 IN_STREAM = ~0ull;  // under time slicing: the stream is waiting, and no kernel runs
constexpr u64 SEAL_FACTOR = 0x9e3779b97f4a7c15;
constexpr u32 STALLS = 512;

// A call that a block has timed: see `prims/clock.cuh`. The records form a ring, which the host reads.
struct Timing {
    u64 serial;  // from 1
    u64 signature;
    u64 subject;     // a collective's number, or the `peer` of a send or a receive
    u64 start, end;  // in nanoseconds, on the GPU's clock
    u64 seal;        // a hash of the five
};
constexpr u32 TIMINGS = 512;
// A call whose larger buffer has this many bytes is timed from its start. Otherwise the rank that comes last,
// and so never waits, would seem to have spent the time of the transfer on work of its own. Timing takes up to
// two microseconds, which a shorter call would notice.
constexpr u32 TIMED_BYTES = 8 << 20;

// The first call of a rank that ran, but is probably the user's mistake.
struct Warning {
    u64 peer;  // plus one, and written last
    u64 own_signature, peer_signature;
};

// Pinned host memory, through which the host ends waits and the kernels report.
struct Status {
    // Written by the host.
    u32 abort;
    u32 gone[MAX_RANKS];    // a `Presence` for each peer
    u32 exited[MAX_RANKS];  // whether the peer's process, or its CUDA context, has ended

    // The first failure. `trouble` is written last.
    u32 trouble;
    u64 peer;
    u64 number, own_signature, peer_number, peer_signature;

    u32 awaits_claims[MAX_BLOCKS];  // whether the block has failed, and peers still use its buffers
    u64 ended_launch;               // the latest launch that the proxy follows and that has ended
    u64 finished;                   // the collectives that block 0 has done its part in
    u64 zero_copy_calls;            // those of them that ran zero-copy
    Warning warnings[WARNING_KINDS];
    Stall stalls[STALLS];
    Timing timings[TIMINGS];
};

// A rank's view of its communicator, which every kernel gets.
struct Comm {
    char* const* arenas;  // for each peer the one that it writes to this rank, then the reverse
    Counters* counters;
    Status* status;
    u32 rank, ranks;                                             // on this machine
    u32 packets_at, tiles_at, stripe_ports_at, stripe_tiles_at;  // offsets in an arena
    u32 tile_bytes, stripe_tile_bytes;                           // the sizes of slots
    u32 stripes;
    u32 all_ranks;  // on all machines
};

// One collective.
struct Call {
    char* input;
    char* output;
    u64 bytes;  // of one chunk: the part of a buffer that comes from one rank, or goes to one
    u64 signature;
    u64 factor;             // this rank's, in a scaled sum
    const char* factor_at;  // replaces `factor` unless null
    u32 root;
    DataType data_type;
    Fold fold;
    u8 element_bytes;
    bool all_send, all_receive;  // or else only the root does
    bool split;                  // whether the input has a chunk for each receiver
    bool reduces;
    bool only_gives;  // whether this rank's output needs nothing from a peer
    bool is_timed;    // from its start: it is long, or a trace wants it
};

// How an LL collective is divided: each block has `1 << packets_log` packets of every rank, and
// `1 << threads_log` threads for them.
struct LlShape {
    u32 packets_log, threads_log;
    u32 slice_bytes;  // what each rank reduces in `two_shot`
};

// A move of a plan that runs in the LL protocol. It takes a message, or a tile of the input, or reduces the two.
// The result goes to the output, or on in a message, or both.
struct alignas(16) LlMove {
    bool receives, reads, writes, sends;
    u8 slice;
    u8 input, output;   // chunks
    u8 from, to;        // ranks
    u8 received, sent;  // the positions of the messages in their receivers' sets of packets
    u8 partials;        // as in a `Head`
    bool finishes;
    u8 padding[3];
};

// Such a plan, and how this call's chunks are cut: into rounds and tiles as by a `Program`, and tiles into passes.
struct LlProgram {
    const LlMove* table;  // `moves` for each channel
    u32 channels, moves;
    u32 rounds, round_bytes, tile_bytes, pass_bytes;
    u32 packets_at, set_packets;  // in an arena: two sets for each block, which all writers share
};

enum Place : u8 { NOWHERE, INPUT, OUTPUT, LINK, NETWORK };
enum Action : u8 { REDUCES = 1, FINISHES = 2, IS_TARGET = 4, STARTS_MOVE = 8 };

// Where an operand is, and what its move does. All operands of a move repeat the move's fields.
struct alignas(8) Head {
    Place place;
    u8 action;            // bits of `Action`
    u8 sources, targets;  // how many the move has
    u8 partials;          // how many of the first sources are reduced and scaled already
    u8 link;
    u16 rank;  // over the network a rank, and otherwise an index on this machine
};

// A source or target of a plan's move. A move's operands are adjacent, sources first.
struct alignas(16) Operand {
    Head head;
    u16 chunk;        // of the input or output
    u16 slice, span;  // the first of the round's tiles that it covers, and how many
    u16 lag;          // in iteration `i` it works on round `i - lag`
};

struct Entry {
    Operand operand;
    Remote remote;  // null unless the place is NETWORK
};

// A plan, and how this call's chunks are cut into rounds of `slices` tiles. The blocks take the rounds in
// rotation, and each has `rounds` of them.
struct Program {
    const Entry* entries;  // by channel, then `width` for each step
    u32 tile_bytes, rounds, iterations, steps;
    u16 width, channels;
    u32 slices;
};

struct Buffers {
    char* input;
    char* output;
};

struct PlanArguments {
    Comm comm;
    Call call;
    Program staged, direct;
    u32 offers;            // whether `offered` holds this rank's buffers as each peer sees them
    u32 awaits_handshake;  // whether the first step needs the peers' handshakes
    u64 launch;            // its number for the proxy, or 0
    Buffers offered[DIRECT_RANKS];
};

// One iteration of a plan: see `plan/time_sliced.cuh`.
struct TimeSlicedArguments {
    Comm comm;
    Call call;
    Program program;
    u32* tokens;  // by receiver, then sender
    u32 iteration;
    u32 awaits_handshake;
};

constexpr u64 NO_OFFER = 1;

// One send or receive.
struct Transfer {
    char* buffer;
    u64 bytes;
    u64 signature;   // for a send to this rank itself, the address of its receive
    u16 tile_units;  // of TILE_UNIT bytes
    u16 queue;       // the transfers of one peer and direction share one
    u16 peer;        // as `rank` in a `Head`
    u8 stripes;
    bool sends;
    // On this machine `fifo` is null. So is `slots`, unless the transfer may be zero-copy: then it is the
    // buffer as the peer sees it, or `NO_OFFER`.
    Remote remote;
};

struct TransferArguments {
    Comm comm;
    const Transfer* list;  // replaces `first` unless null
    u32 count, blocks_per_queue;
    u64 launch;  // its number for the proxy, or 0
    Transfer first[INLINE_TRANSFERS];
};

// Gives each rank of this machine so many signals, or waits for so many from it.
struct SignalArguments {
    Comm comm;
    u64 signature;  // of a signal to this rank, for reports of stalls
    u64 gives;      // 1 or 0
    u64 counts[MAX_RANKS];
};

// In the `bytes` of a label that the proxy gives a wait, it marks the last tile of a put.
constexpr u64 ENDS_PUT = 1ull << 32;

// A put to a rank of another machine, or a wait for its signals.
struct RemoteSignalArguments {
    Comm comm;
    Remote remote;
    char* source;
    u64 count;           // the bytes of a put, or the signals of a wait
    u64 signature;       // of the put, or of a signal to this rank
    u64 window, offset;  // of a put; 0 in a wait
    u64 launch;          // its number for the proxy, or 0
    u32 peer;
    u32 gives;  // 1 or 0
};

struct UploadArguments {
    uint4* to;
    u64 count;
    uint4 packs[UPLOAD_PACKS];
};
