//! What ranks must agree on in a call, packed so that checking it is one comparison.
//!
//! Equal words always agree. Unequal words agree only if the call just moves bytes and nothing but
//! the type differs. A kernel tests that as
//! `(own & MOVES_BYTES) != 0 && ((own ^ theirs) & !TYPE_BITS) == 0`. That test would be wrong for
//! a reduction of the `EXTENDED` kind, so those run only on the host.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};

use crate::request::MAX_COUNT;
use crate::uneven::UNEVEN;
use crate::{
    Collective, CollectiveRequest, DataType, Direction, Override, Pattern, ReduceOp,
    TransferRequest,
};

/// One of a collective's [`kinds_of`], or `SEND`, `RECEIVE` or `EXTENDED`.
const KIND: Field = Field { shift: 0, bits: 4 };
const TYPE: Field = Field { shift: 4, bits: 4 };
/// The root or the peer. A reduction that has no root keeps its operation here.
const ROOT: Field = Field { shift: 8, bits: 14 };
/// The elements of a reduction, or the bytes of any other call: see [`length_of`].
const LENGTH: Field = Field { shift: 22, bits: 41 };

/// Set if empty collectives came just before. The fields below then take the place of `LENGTH`.
const FOLLOWS_EMPTY: Field = Field { shift: 63, bits: 1 };
/// Whether the rest is `LONG_LENGTH`, rather than `SHORT_LENGTH` and `SKIPPED`.
const IS_LONG: Field = Field { shift: 62, bits: 1 };
const LONG_LENGTH: Field = Field { shift: 22, bits: 39 };
const SHORT_LENGTH: Field = Field { shift: 22, bits: 34 };
const SKIPPED: Field = Field { shift: 56, bits: 6 };

/// All set if the root or the peer is *far*: too large for `ROOT`, which keeps its low bits. The
/// fields below then take the place of `LENGTH` and of those that replace it.
const IS_FAR: Field = Field { shift: 61, bits: 3 };
const FAR_ROOT: Field = Field { shift: 58, bits: 3 };
const FAR_FOLLOWS_EMPTY: Field = Field { shift: 57, bits: 1 };
const FAR_LENGTH: Field = Field { shift: 22, bits: 35 };

/// No far root has a `FAR_ROOT` of 0, so that marks a collective with an [`Override`]. The fields below
/// then take the place of `ROOT` and `FAR_LENGTH`.
const OVERRIDDEN_ROOT: Field = Field { shift: 8, bits: 5 };
const OVERRIDE_LOW: Field = Field { shift: 13, bits: 9 };
const OVERRIDDEN_LENGTH: Field = Field { shift: 22, bits: 32 };
const OVERRIDE_HIGH: Field = Field { shift: 54, bits: Override::BITS - OVERRIDE_LOW.bits };

/// `SKIPPED` holds smaller numbers as they are, and others as this plus a remainder.
const MANY_SKIPPED: usize = 32;
/// A prime, so that numbers that differ by a round amount leave different remainders.
const SKIPPED_MODULUS: usize = 31;

/// Kinds with this bit only move bytes, and those without it reduce. Kernels rely on that.
const MOVES_BYTES_KIND: usize = 8;
const SEND: usize = 13;
const RECEIVE: usize = 14;
/// In place of a type, it makes a `SEND` a put or a signal, and a `RECEIVE` a wait for signals. So
/// whatever follows transfers, such as the search for deadlocks, follows these too.
const ONE_SIDED: usize = TYPE.max();
/// The kind of the calls for which `KIND` has no value left. `EXTENSION` tells them apart.
const EXTENDED: usize = 15;
/// In a call of the `EXTENDED` kind, the lowest bits of `LENGTH`. The count has the others, and so
/// is known only modulo 2 to the 38th, or with a far root to the 32nd.
const EXTENSION: Field = Field { shift: LENGTH.shift, bits: 3 };
/// The extension for a reduce whose operation is the exact average.
const EXACT_REDUCE: usize = 0;
/// The extension for the first of the [`UNEVEN`] collectives. They have no count.
const FIRST_UNEVEN: usize = 1;

/// The values of `KIND` that stand for `collective`. One that needs `ROOT` for its root and also
/// reduces has a value for each operation before `EXACT_AVERAGE`.
#[inline(always)]
const fn kinds_of(collective: Collective) -> Range<usize> {
    match collective {
        Collective::AllReduce => 0..1,
        Collective::ReduceScatter => 1..2,
        Collective::Reduce => 2..8,
        Collective::Broadcast => 8..9,
        Collective::AllGather => 9..10,
        Collective::AllToAll => 10..11,
        Collective::Gather => 11..12,
        Collective::Scatter => 12..13,
    }
}

// A new collective compiles only with kinds that are its own, fit the field, and obey the bit rule.
const _: () = {
    assert!(MAX_COUNT == LENGTH.max());
    assert!(DataType::ALL.len() <= ONE_SIDED);
    assert!(OVERRIDE_HIGH.shift + OVERRIDE_HIGH.bits <= FAR_FOLLOWS_EMPTY.shift);
    assert!(FIRST_UNEVEN + UNEVEN.len() <= EXTENSION.max() + 1);
    let (mut taken, mut index) = (1u32 << SEND | 1 << RECEIVE | 1 << EXTENDED, 0);
    while index < Collective::ALL.len() {
        let pattern = Pattern::of(Collective::ALL[index]);
        let Range { start: mut kind, end } = kinds_of(Collective::ALL[index]);
        let needed = if pattern.reduces() && pattern.is_rooted() { EXACT_AVERAGE } else { 1 };
        assert!(end - kind == needed, "a collective has the wrong number of kinds");
        while kind < end {
            assert!(kind <= KIND.max() && taken & 1 << kind == 0, "a kind is not free");
            assert!(
                (kind & MOVES_BYTES_KIND == 0) == pattern.reduces(),
                "a kind has the wrong bit"
            );
            taken |= 1 << kind;
            kind += 1;
        }
        index += 1;
    }
};

const OP_NAMES: [&str; 7] =
    ["sum", "product", "max", "min", "average", "premulsum", "exact average"];
const EXACT_AVERAGE: usize = 6;
/// The operation of an all-reduce that stands for a barrier.
const BARRIER: usize = OP_NAMES.len();

struct Field {
    shift: u32,
    bits: u32,
}

impl Field {
    const fn max(&self) -> usize {
        (1 << self.bits) - 1
    }

    const fn mask(&self) -> u64 {
        self.pack(self.max())
    }

    const fn pack(&self, value: usize) -> u64 {
        ((value & self.max()) as u64) << self.shift
    }

    const fn unpack(&self, word: u64) -> usize {
        (word >> self.shift) as usize & self.max()
    }
}

/// A call's kind, count, type, operation and root or peer, and how many empty collectives came
/// just before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(transparent)]
pub struct Signature(pub u64);

/// Whether two ranks' calls go together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Agreement {
    /// They are the same, or they move the same bytes and one of the types is a byte.
    Agree,
    /// They move the same bytes, as different types. That runs, but may be the user's mistake.
    AgreeButForType,
    /// They must not run.
    Mismatch,
}

impl Signature {
    /// The largest count that a signature holds.
    pub const MAX_COUNT: usize = MAX_COUNT;
    /// The number of ranks that a signature tells apart.
    pub const MAX_RANKS: usize = 1 << (ROOT.bits + FAR_ROOT.bits);
    /// The first rank that is far. A call that names one can move only `MAX_FAR_BYTES` for each rank.
    pub(crate) const FIRST_FAR_RANK: usize = ROOT.max() + 1;
    pub(crate) const MAX_FAR_BYTES: usize = FAR_LENGTH.max();
    /// The bit that is set if the call only moves bytes.
    pub const MOVES_BYTES: u64 = KIND.pack(MOVES_BYTES_KIND);
    /// The bits of the type, in which calls that only move bytes may differ.
    pub const TYPE_BITS: u64 = TYPE.mask();

    /// The signature of a collective that follows no empty one.
    #[inline(always)]
    pub fn of_collective(request: &CollectiveRequest) -> Self {
        let op = match request.op {
            ReduceOp::Sum => 0,
            ReduceOp::Product => 1,
            ReduceOp::MaxForBarrier if request.collective == Collective::AllReduce => BARRIER,
            ReduceOp::Max | ReduceOp::MaxForBarrier => 2,
            ReduceOp::Min => 3,
            ReduceOp::Average if request.is_exact_average() => EXACT_AVERAGE,
            ReduceOp::Average | ReduceOp::WrappingAverage => 4,
            ReduceOp::PreMulSum(_) => 5,
        };
        let (pattern, kind) = (request.pattern(), kinds_of(request.collective).start);
        let (kind, root, length) = match (pattern.reduces(), pattern.is_rooted()) {
            (reduces, _) if request.uneven.is_some() => {
                let place = UNEVEN.iter().take_while(|&&each| each != request.collective).count();
                (EXTENDED, if reduces { op } else { request.root }, FIRST_UNEVEN + place)
            }
            (true, true) if op == EXACT_AVERAGE => {
                (EXTENDED, request.root, request.count << EXTENSION.bits | EXACT_REDUCE)
            }
            (true, true) => (kind + op, request.root, request.count),
            (true, false) => (kind, op, request.count),
            (false, _) => (kind, request.root, length_of(request.chunk_bytes())),
        };
        Self::pack(kind, request.data_type, root, length)
    }

    /// The signature of a send or a receive.
    #[inline(always)]
    pub fn of_transfer(request: &TransferRequest) -> Self {
        let kind = match request.direction {
            Direction::Send => SEND,
            Direction::Receive => RECEIVE,
        };
        Self::pack(kind, request.data_type, request.peer, length_of(request.bytes()))
    }

    /// The signature of a put of `bytes` to `peer`. With none, it is only a signal.
    pub fn of_put(peer: usize, bytes: usize) -> Self {
        Self(KIND.pack(SEND) | TYPE.pack(ONE_SIDED) | place(peer, bytes))
    }

    /// The signature of a wait for signals from `peer`.
    pub fn of_wait(peer: usize) -> Self {
        Self::of_put(peer, 0).redirect(RECEIVE, peer)
    }

    #[inline(always)]
    fn pack(kind: usize, data_type: DataType, root: usize, length: usize) -> Self {
        Self(KIND.pack(kind) | TYPE.pack(data_type as usize) | place(root, length))
    }

    /// This transfer as one of `kind` with `peer`.
    #[inline(always)]
    fn redirect(self, kind: usize, peer: usize) -> Self {
        Self(KIND.pack(kind) | self.0 & TYPE.mask() | place(peer, self.length()))
    }

    /// This collective's signature when it runs as `overridden` says, if there is room for that.
    pub(crate) fn with_override(self, overridden: Override) -> Option<Self> {
        let code = overridden.code();
        let marks = OVERRIDE_LOW.pack(code) | OVERRIDE_HIGH.pack(code >> OVERRIDE_LOW.bits);
        let has_room = ROOT.unpack(self.0) <= OVERRIDDEN_ROOT.max()
            && self.0 >> LENGTH.shift <= OVERRIDDEN_LENGTH.max() as u64;
        has_room.then_some(Self(self.0 | IS_FAR.mask() | marks))
    }

    fn overridden(self) -> Option<Override> {
        let code = OVERRIDE_LOW.unpack(self.0) | OVERRIDE_HIGH.unpack(self.0) << OVERRIDE_LOW.bits;
        Override::from_code(code).filter(|_| self.is_overridden())
    }

    /// Whether [`after_empty`](Self::after_empty) has room for its number. From a length of 16 Gi
    /// it can only say that there were some, as it can with a far root or an override, and from 512 Gi not even that.
    #[inline]
    pub(crate) fn has_room_for_skipped(self) -> bool {
        !self.is_far() && LENGTH.unpack(self.0) <= SHORT_LENGTH.max()
    }

    /// This collective's signature when `skipped` empty ones, at least 1, came just before it.
    #[cold]
    pub(crate) fn after_empty(self, skipped: u32) -> Self {
        let skipped = skipped as usize;
        let code =
            if skipped < MANY_SKIPPED { skipped } else { MANY_SKIPPED + skipped % SKIPPED_MODULUS };
        let (length, marked) = (LENGTH.unpack(self.0), self.0 | FOLLOWS_EMPTY.mask());
        if self.is_far() {
            Self(self.0 | FAR_FOLLOWS_EMPTY.mask())
        } else if length <= SHORT_LENGTH.max() {
            Self(marked | SKIPPED.pack(code))
        } else if length <= LONG_LENGTH.max() {
            Self(marked | IS_LONG.mask())
        } else {
            self
        }
    }

    /// The send that a transfer consists of, given the call that `rank` made at either end.
    #[inline(always)]
    pub fn as_send(self, rank: usize) -> Self {
        if self.is_send() {
            return self;
        }
        self.redirect(SEND, rank)
    }

    /// The inverse of [`as_send`](Self::as_send): the call that `rank` made with `peer`.
    #[inline]
    pub fn seen_by(self, rank: usize, peer: usize) -> Self {
        if self.peer() != rank {
            return self;
        }
        self.redirect(RECEIVE, peer)
    }

    /// Whether the two calls go together. Where time counts, test the words for equality first.
    #[cold]
    pub fn compare(self, other: Self) -> Agreement {
        if self == other {
            return Agreement::Agree;
        }
        let (Some(own), Some(theirs)) = (self.data_type(), other.data_type()) else {
            return Agreement::Mismatch;
        };
        // The test of the bytes adds nothing below 2 TiB, where kernels do without it.
        let moves_same_bytes = self.essentials() == other.essentials()
            && self.count() * own.size() == other.count() * theirs.size();
        let is_byte = |data_type| matches!(data_type, DataType::I8 | DataType::U8);
        if !moves_same_bytes {
            Agreement::Mismatch
        } else if is_byte(own) || is_byte(theirs) {
            Agreement::Agree
        } else {
            Agreement::AgreeButForType
        }
    }

    /// Whether the two calls may run together.
    #[inline]
    pub fn agrees_with(self, other: Self) -> bool {
        self == other || self.compare(other) != Agreement::Mismatch
    }

    /// The word without the bits in which calls that agree may differ.
    pub fn essentials(self) -> u64 {
        if self.moves_bytes() { self.0 & !Self::TYPE_BITS } else { self.0 }
    }

    /// The warning for two ranks whose calls [agree but for the type](Agreement::AgreeButForType).
    /// For a transfer, `rank` is the one that receives. A process gets only one such warning,
    /// whichever of its ranks and devices asks first, and `None` from then on.
    #[cold]
    pub fn first_type_warning(
        (rank, own): (usize, Self),
        (peer, theirs): (usize, Self),
    ) -> Option<String> {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        // The load keeps the ranks of a process from writing one cache line at every message.
        if HAS_WARNED.load(Ordering::Relaxed) || HAS_WARNED.swap(true, Ordering::Relaxed) {
            return None;
        }
        let calls = if own.is_transfer() {
            let (sent, received) = (theirs.amount(), own.amount());
            format!("rank {peer} sent {sent}, but rank {rank} receives {received}")
        } else {
            format!("rank {peer} called {theirs}, but rank {rank} called {own}")
        };
        Some(format!(
            "{calls}. The lengths in bytes are equal, so the bytes are copied unconverted"
        ))
    }

    /// Whether this transfer is a put, a signal or a wait for signals.
    #[inline]
    pub fn is_one_sided(self) -> bool {
        TYPE.unpack(self.0) == ONE_SIDED
    }

    /// Whether this describes a send or a receive, or a [one-sided](Self::is_one_sided) call.
    #[inline]
    pub fn is_transfer(self) -> bool {
        matches!(KIND.unpack(self.0), SEND | RECEIVE)
    }

    /// Whether this describes a send.
    #[inline]
    pub fn is_send(self) -> bool {
        KIND.unpack(self.0) == SEND
    }

    /// The other rank of a send or a receive.
    #[inline]
    pub fn peer(self) -> usize {
        match self.is_far() {
            false => ROOT.unpack(self.0),
            true if self.is_overridden() => OVERRIDDEN_ROOT.unpack(self.0),
            true => ROOT.unpack(self.0) | FAR_ROOT.unpack(self.0) << ROOT.bits,
        }
    }

    /// The bytes of the call's count of elements.
    #[inline]
    pub fn bytes(self) -> usize {
        self.count() * self.data_type().map_or(1, DataType::size)
    }

    /// The least word of a call with this many elements to reduce, or bytes to move. Words are in the
    /// order of those lengths, except that a rare call may pass for longer than it is.
    pub const fn least_of_length(length: usize) -> u64 {
        LENGTH.pack(length)
    }

    /// What was called, such as `all_reduce`, `barrier` or `send`.
    pub fn name(self) -> &'static str {
        match (KIND.unpack(self.0), self.collective()) {
            (SEND, _) if self.is_one_sided() => "put_signal",
            (RECEIVE, _) if self.is_one_sided() => "wait_signal",
            (SEND, _) => "send",
            (RECEIVE, _) => "receive",
            (_, Some((_, BARRIER))) => "barrier",
            (_, Some((collective, _))) => collective.name(),
            (_, None) => "unknown",
        }
    }

    /// The root, if this describes a collective that has one.
    pub fn root(self) -> Option<usize> {
        let (collective, _) = self.collective()?;
        Pattern::of(collective).is_rooted().then_some(self.peer())
    }

    /// The count and the type, in words.
    pub fn amount(self) -> String {
        match self.data_type() {
            Some(data_type) => format!("{} {data_type}", self.count()),
            None => format!("{} elements", self.count()),
        }
    }

    fn moves_bytes(self) -> bool {
        match self.extension() {
            None => self.0 & Self::MOVES_BYTES != 0,
            Some(_) => self.uneven().is_some_and(|collective| !Pattern::of(collective).reduces()),
        }
    }

    fn extension(self) -> Option<usize> {
        (KIND.unpack(self.0) == EXTENDED).then_some(EXTENSION.unpack(self.0))
    }

    /// The collective, if this describes an uneven one.
    fn uneven(self) -> Option<Collective> {
        UNEVEN.get(self.extension()?.checked_sub(FIRST_UNEVEN)?).copied()
    }

    /// The collective and the index of its operation in `OP_NAMES`, if this describes a collective.
    fn collective(self) -> Option<(Collective, usize)> {
        if let Some(collective) = self.uneven() {
            let op = if Pattern::of(collective).reduces() { ROOT.unpack(self.0) } else { 0 };
            return Some((collective, op));
        }
        if let Some(extension) = self.extension() {
            return (extension == EXACT_REDUCE).then_some((Collective::Reduce, EXACT_AVERAGE));
        }
        let kind = KIND.unpack(self.0);
        let &collective = Collective::ALL.iter().find(|&&each| kinds_of(each).contains(&kind))?;
        let pattern = Pattern::of(collective);
        let has_op_for_root = pattern.reduces() && !pattern.is_rooted();
        let op = if has_op_for_root { self.peer() } else { kind - kinds_of(collective).start };
        Some((collective, op))
    }

    /// The type of the elements.
    pub fn data_type(self) -> Option<DataType> {
        DataType::ALL.get(TYPE.unpack(self.0)).copied()
    }

    #[inline(always)]
    fn has(self, flag: Field) -> bool {
        flag.unpack(self.0) != 0
    }

    #[inline(always)]
    fn is_far(self) -> bool {
        IS_FAR.unpack(self.0) == IS_FAR.max()
    }

    #[inline(always)]
    fn is_overridden(self) -> bool {
        self.is_far() && !self.has(FAR_ROOT)
    }

    #[inline(always)]
    fn length(self) -> usize {
        match (self.has(FOLLOWS_EMPTY), self.has(IS_LONG)) {
            (false, _) => LENGTH.unpack(self.0),
            _ if self.is_overridden() => OVERRIDDEN_LENGTH.unpack(self.0),
            _ if self.is_far() => FAR_LENGTH.unpack(self.0),
            (true, true) => LONG_LENGTH.unpack(self.0),
            (true, false) => SHORT_LENGTH.unpack(self.0),
        }
    }

    /// The caller's own count. This is the inverse of `length_of`.
    pub fn count(self) -> usize {
        let length = self.length();
        match self.data_type() {
            _ if self.extension().is_some() => length >> EXTENSION.bits,
            Some(data_type) if self.moves_bytes() => {
                // Sizes are powers of two, which saves each message a division.
                let size = data_type.size();
                ((length & (size - 1)) << LENGTH.bits | length) >> size.trailing_zeros()
            }
            _ => length,
        }
    }
}

/// The bits that hold a call's root or peer, and its length.
#[inline(always)]
fn place(root: usize, length: usize) -> u64 {
    match root >> ROOT.bits {
        0 => ROOT.pack(root) | LENGTH.pack(length),
        high => ROOT.pack(root) | IS_FAR.mask() | FAR_ROOT.pack(high) | FAR_LENGTH.pack(length),
    }
}

/// The value of `LENGTH` for a call that moves `bytes`. Bytes can take three bits more than a count.
/// Those go in the lowest bits, which are zero in a multiple of the element's size.
#[inline(always)]
fn length_of(bytes: usize) -> usize {
    (bytes | bytes >> LENGTH.bits) & LENGTH.max()
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (root, amount) = (self.peer(), self.amount());
        let (collective, op) = match (KIND.unpack(self.0), self.collective()) {
            (SEND, _) if self.is_one_sided() => {
                return match self.bytes() {
                    0 => write!(f, "signal to rank {root}"),
                    bytes => write!(f, "put of {bytes} bytes to rank {root}"),
                };
            }
            (RECEIVE, _) if self.is_one_sided() => {
                return write!(f, "wait_signal from rank {root}");
            }
            (SEND, _) => return write!(f, "send of {amount} to rank {root}"),
            (RECEIVE, _) => return write!(f, "receive of {amount} from rank {root}"),
            (_, None) => return f.write_str("an unknown call"),
            (_, Some(known)) => known,
        };
        match self.uneven().and(self.data_type()) {
            _ if op == BARRIER => f.write_str("barrier")?,
            Some(data_type) => write!(f, "uneven {collective} of {data_type}")?,
            None => write!(f, "{collective} of {amount}")?,
        }
        if op != 0 && op != BARRIER {
            write!(f, " ({})", OP_NAMES.get(op).unwrap_or(&"an unknown operation"))?;
        }
        if Pattern::of(collective).is_rooted() {
            write!(f, " with root {root}")?;
        }
        if let Some(overridden) = self.overridden() {
            write!(f, ", configured as {overridden}")?;
        }
        match SKIPPED.unpack(self.0) {
            _ if !self.has(if self.is_far() { FAR_FOLLOWS_EMPTY } else { FOLLOWS_EMPTY }) => Ok(()),
            _ if self.has(IS_LONG) => f.write_str(" after one or more empty collectives"),
            1 => f.write_str(" after 1 empty collective"),
            few @ ..MANY_SKIPPED => write!(f, " after {few} empty collectives"),
            code => write!(
                f,
                " after {MANY_SKIPPED} or more empty collectives ({} modulo {SKIPPED_MODULUS})",
                code - MANY_SKIPPED
            ),
        }
    }
}

#[cfg(test)]
mod tests;
