//! What ranks must agree on in a call, packed so that checking it is one comparison.

use std::fmt;

use crate::{Collective, DataType, Kind, Pattern, ReduceOp, Request};

const KIND: Field = Field { shift: 0, bits: 4 };
const TYPE: Field = Field { shift: 4, bits: 4 };
const OP: Field = Field { shift: 8, bits: 3 };
const ROOT: Field = Field { shift: 11, bits: 10 };
const COUNT: Field = Field { shift: 21, bits: 43 };

const SEND: usize = 8;
const RECEIVE: usize = 9;
const OP_NAMES: [&str; 6] = ["sum", "product", "max", "min", "average", "premulsum"];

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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Signature(pub u64);

impl Signature {
    /// The largest count that a signature holds.
    pub const MAX_COUNT: usize = COUNT.max();
    /// The number of ranks that a signature tells apart.
    pub const MAX_RANKS: usize = ROOT.max() + 1;

    /// The signature of `request`.
    #[inline]
    pub fn of(request: &Request) -> Self {
        let kind = match request.kind {
            Kind::Collective(collective) => collective as usize,
            Kind::Send => SEND,
            Kind::Receive => RECEIVE,
        };
        let op = match request.op {
            ReduceOp::Sum => 0,
            ReduceOp::Product => 1,
            ReduceOp::Max => 2,
            ReduceOp::Min => 3,
            ReduceOp::Average => 4,
            ReduceOp::PreMulSum(_) => 5,
        };
        Self(
            KIND.pack(kind)
                | TYPE.pack(request.data_type as usize)
                | OP.pack(op)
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

    /// Whether this describes a send or a receive.
    pub fn is_transfer(self) -> bool {
        KIND.unpack(self.0) >= SEND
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
        let Some(&collective) = Collective::ALL.get(kind) else {
            return match kind {
                SEND => write!(f, "send of {amount} to rank {root}"),
                _ => write!(f, "receive of {amount} from rank {root}"),
            };
        };
        write!(f, "{collective} of {amount}")?;
        if let op @ 1.. = OP.unpack(self.0) {
            write!(f, " ({})", OP_NAMES.get(op).unwrap_or(&"unknown operation"))?;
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
            root: 1023,
            stream: 0,
        };
        let text = |request| Signature::of(&request).to_string();
        assert_eq!(text(request), "reduce of 8796093022207 bfloat16 (min) with root 1023");
        let receive = Request { kind: Kind::Receive, count: 0, root: 2, ..request };
        assert_eq!(text(receive), "receive of 0 bfloat16 from rank 2");
        let send = Request { kind: Kind::Send, root: 5, ..receive };
        assert_eq!(Signature::of_transfer(&send, 2), Signature::of_transfer(&receive, 5));
    }
}
