//! What ranks must agree on in a call, packed so that checking it is one comparison.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Collective, DataType, Kind, Pattern, ReduceOp, Request};

/// An index into [`Collective::ALL`], `SEND`, `RECEIVE`, or from `OTHER_OPS` a reduction that is no sum.
const KIND: Field = Field { shift: 0, bits: 5 };
const TYPE: Field = Field { shift: 5, bits: 4 };
const ROOT: Field = Field { shift: 9, bits: 14 };
const COUNT: Field = Field { shift: 23, bits: 41 };

const SEND: usize = 8;
const RECEIVE: usize = 9;
const OTHER_OPS: usize = 10;
const REDUCTIONS: [Collective; 3] =
    [Collective::AllReduce, Collective::Reduce, Collective::ReduceScatter];
const OP_NAMES: [&str; 5] = ["product", "max", "min", "average", "premulsum"];

struct Field {
    shift: u32,
    bits: u32,
}

impl Field {
    const fn max(&self) -> usize {
        (1 << self.bits) - 1
    }

    const fn pack(&self, value: usize) -> u64 {
        ((value & self.max()) as u64) << self.shift
    }

    const fn unpack(&self, word: u64) -> usize {
        (word >> self.shift) as usize & self.max()
    }
}

/// A call's kind, count, type, operation and root or peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature(pub u64);

impl Signature {
    /// The largest count that a signature holds.
    pub const MAX_COUNT: usize = COUNT.max();
    /// The number of ranks that a signature tells apart.
    pub const MAX_RANKS: usize = ROOT.max() + 1;

    /// The signature of `request`.
    #[inline(always)]
    pub fn of(request: &Request) -> Self {
        let op = match request.op {
            ReduceOp::Sum => None,
            ReduceOp::Product => Some(0),
            ReduceOp::Max => Some(1),
            ReduceOp::Min => Some(2),
            ReduceOp::Average => Some(3),
            ReduceOp::PreMulSum(_) => Some(4),
        };
        let kind = match request.kind {
            Kind::Collective(collective) => op
                .and_then(|op| {
                    let reduction = REDUCTIONS.iter().position(|each| *each == collective)?;
                    Some(OTHER_OPS + reduction * OP_NAMES.len() + op)
                })
                .unwrap_or(collective as usize),
            Kind::Send => SEND,
            Kind::Receive => RECEIVE,
        };
        Self(
            KIND.pack(kind)
                | TYPE.pack(request.data_type as usize)
                | ROOT.pack(request.root)
                | COUNT.pack(request.count),
        )
    }

    /// The signature of the send that a transfer consists of, as `rank` sees it from either end.
    #[inline]
    pub fn of_transfer(request: &Request, rank: usize) -> Self {
        let receiver = if request.kind == Kind::Send { request.root } else { rank };
        Self::of(&Request { kind: Kind::Send, root: receiver, ..*request })
    }

    /// A signature [of a transfer](Self::of_transfer) with `peer`, as the call that `rank` made.
    #[inline]
    pub fn seen_by(self, rank: usize, peer: usize) -> Self {
        if self.peer() != rank {
            return self;
        }
        let amount = self.0 & !(KIND.pack(KIND.max()) | ROOT.pack(ROOT.max()));
        Self(amount | KIND.pack(RECEIVE) | ROOT.pack(peer))
    }

    /// Whether this describes a send or a receive.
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
        ROOT.unpack(self.0)
    }

    /// The count and the type, in words.
    pub fn amount(self) -> String {
        let count = COUNT.unpack(self.0);
        match DataType::ALL.get(TYPE.unpack(self.0)) {
            Some(data_type) => format!("{count} {data_type}"),
            None => format!("{count} elements"),
        }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, root, amount) = (KIND.unpack(self.0), ROOT.unpack(self.0), self.amount());
        let (collective, op) = match kind {
            SEND => return write!(f, "send of {amount} to rank {root}"),
            RECEIVE => return write!(f, "receive of {amount} from rank {root}"),
            ..SEND => (Collective::ALL.get(kind), None),
            _ => {
                let index = kind - OTHER_OPS;
                (REDUCTIONS.get(index / OP_NAMES.len()), Some(OP_NAMES[index % OP_NAMES.len()]))
            }
        };
        let Some(&collective) = collective else { return f.write_str("an unknown call") };
        write!(f, "{collective} of {amount}")?;
        if let Some(op) = op {
            write!(f, " ({op})")?;
        }
        if Pattern::of(collective).is_rooted() {
            write!(f, " with root {root}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_says_all_that_was_called() {
        let request = Request {
            kind: Kind::Collective(Collective::Reduce),
            input: 0,
            output: 0,
            count: Signature::MAX_COUNT,
            data_type: DataType::BF16,
            op: ReduceOp::Min,
            root: 16383,
            stream: 0,
        };
        let text = |request| Signature::of(&request).to_string();
        assert_eq!(text(request), "reduce of 2199023255551 bfloat16 (min) with root 16383");
        for &collective in Collective::ALL {
            assert_eq!(Pattern::of(collective).reduces(), REDUCTIONS.contains(&collective));
        }
        let last = Request {
            kind: Kind::Collective(Collective::ReduceScatter),
            count: 1,
            op: ReduceOp::Average,
            ..request
        };
        assert_eq!(text(last), "reduce_scatter of 1 bfloat16 (average)");
        let receive = Request { kind: Kind::Receive, count: 0, root: 2, ..request };
        assert_eq!(text(receive), "receive of 0 bfloat16 from rank 2");
        let send = Request { kind: Kind::Send, root: 5, ..receive };
        assert_eq!(Signature::of_transfer(&send, 2), Signature::of_transfer(&receive, 5));
        assert_eq!(Signature::of_transfer(&send, 2).seen_by(2, 5), Signature::of(&send));
        assert_eq!(Signature::of_transfer(&send, 2).seen_by(5, 2), Signature::of(&receive));
    }
}
