// What the host and the kernels share. `src/abi.rs` mirrors it, and both assert the sizes.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 THREADS = 512;
constexpr u32 MAX_RANKS = 64;
constexpr u32 MAX_BLOCKS = 64;
constexpr u32 MAX_STRIPES = 32;
constexpr u32 MAX_OPERANDS = 6 * MAX_RANKS;
constexpr u32 DIRECT_RANKS = 16;
constexpr u32 LANES = 2;
constexpr u32 LINK_DEPTH = 2;
constexpr u32 LINES_PER_THREAD = 2;
constexpr u32 INLINE_TRANSFERS = 16;
constexpr u32 STAGED_TRANSFERS = 112;

enum DataType : u8 { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2 };
enum Fold : u8 { SUM, PRODUCT, MAX, MIN, DIVIDED_SUM, SCALED_SUM };
enum Trouble : u32 { NO_TROUBLE, MISMATCH, DEPARTURE, BAD_PROBE };

// Eight bytes that need no separate flag and no fence: each half is stored whole, with its flag.
struct alignas(16) Line {
    u64 halves[2];
};

// A rank's arena is memory that its peers write and it reads. It starts with one of these for each
// block and peer.
struct alignas(256) Port {
    Line greetings[2][4];
    u64 arrived[LANES];
    u64 consumed[LANES];
    u64 parted;
    u64 probe;
};
static_assert(sizeof(Port) == 256);

// The like for sends and receives: one for each peer and stripe.
struct alignas(32) StripePort {
    u64 arrived;
    u64 consumed;
    u64 signatures[LINK_DEPTH];
};
static_assert(sizeof(StripePort) == 32);

// What only this rank touches. The counters live here, not in arguments, so that graphs can replay.
struct Counters {
    struct Block {
        u64 calls;
        u64 small_calls;
        u64 messages[MAX_RANKS][LANES][2];  // received, sent
    } blocks[MAX_BLOCKS];
    u64 stripes[MAX_RANKS][2][MAX_STRIPES];  // received, sent
    u32 failed;
};
static_assert(sizeof(Counters) == 164872);

// Pinned host memory, by which the host ends waits and the kernels report.
struct Status {
    u32 abort;
    u32 trouble;
    u64 peer, number, own_signature, peer_signature;
    u32 gone[MAX_RANKS];
};
static_assert(sizeof(Status) == 296);

struct Comm {
    char* const* arenas;
    Counters* counters;
    Status* status;
    u32 rank, ranks;
    u32 lines_at, tiles_at, stripe_ports_at, stripe_tiles_at;
    u32 tile_bytes, stripe_tile_bytes, stripes, padding;
};
static_assert(sizeof(Comm) == 64);

struct Call {
    char* input;
    char* output;
    u64 bytes;  // of one block
    u64 signature;
    u64 factor;
    const char* factor_at;  // replaces `factor` unless null
    DataType type;
    Fold fold;
    u8 element_bytes;
    u8 root;
    bool all_send, all_receive, split, reduces;
};
static_assert(sizeof(Call) == 56);

enum Place : u8 { NOWHERE, INPUT, OUTPUT, LINK };
enum Action : u8 { REDUCES = 1, CONTINUES = 2, FINISHES = 4, IS_TARGET = 8 };

// A source or target of a plan's move. A move's operands are adjacent, sources first.
struct alignas(8) Operand {
    Place place;
    u8 rank;
    u8 index;  // of the block or the lane
    u8 slice, lag, action, sources, targets;
};
static_assert(sizeof(Operand) == 8);

// A plan, and how this call cuts its data. Block `b` of `g` runs round `r` on tile `r * g + b`.
struct Program {
    const Operand* operands;  // `width` for each step
    u64 slice_bytes;
    u32 tile_bytes, rounds, iterations;
    u16 steps, width;
};
static_assert(sizeof(Program) == 32);

struct Buffers {
    char* input;
    char* output;
};

struct PlanArguments {
    Comm comm;
    Call call;
    Program staged, direct;
    u32 offers;       // whether `offered` holds this rank's buffers as each peer sees them
    u32 hears_first;  // whether the first step needs anything from a peer
    Buffers offered[DIRECT_RANKS];
};
static_assert(sizeof(PlanArguments) == 448);

struct Transfer {
    char* buffer;
    u64 bytes;
    u64 signature;  // for a send to this rank itself, the address of its receive
    u32 tile_bytes;
    u16 queue;  // the transfers of one peer and direction share one
    u8 peer;
    bool sends;
};
static_assert(sizeof(Transfer) == 32);

struct TransferArguments {
    Comm comm;
    const Transfer* list;  // replaces `first` unless null
    u32 count, blocks_per_queue;
    Transfer first[INLINE_TRANSFERS];
};
static_assert(sizeof(TransferArguments) == 592);

struct StageArguments {
    Transfer* list;
    u64 count;
    Transfer transfers[STAGED_TRANSFERS];
};
static_assert(sizeof(StageArguments) == 3600);
