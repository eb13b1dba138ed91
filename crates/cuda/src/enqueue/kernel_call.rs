//! A collective in the form that kernels take.

use std::marker::PhantomData;

use allhands_core::{DataType, Party, Pattern, ScalarValue, ValidCollective};
use allhands_health::Membership;

use crate::abi;

/// It can be made only from a valid request, so its buffers last until its kernel has run.
#[derive(Clone, Copy)]
pub(super) struct KernelCall<'a> {
    call: abi::Call,
    request: PhantomData<ValidCollective<'a>>,
}

impl<'a> KernelCall<'a> {
    #[inline]
    pub(super) fn new(request: &ValidCollective<'a>, membership: &Membership) -> Self {
        let (rank, ranks) = (membership.peers.rank(), membership.peers.ranks());
        let pattern = Pattern::of(request.collective);
        let (fold, factor) = request.fold(ranks);
        let (factor, factor_at) = match factor {
            ScalarValue::Bits(bits) => (bits, 0),
            ScalarValue::At(address) => (0, address),
        };
        // The kernels lack 16-bit integers. Those are only moved, so a type of their size stands in.
        let data_type = match request.data_type {
            DataType::I16 | DataType::U16 => DataType::F16,
            known => known,
        };
        let chunks = pattern.most_chunks(ranks);
        let call = abi::Call {
            input: request.input.on_device().get(),
            output: request.output.on_device().get(),
            bytes: request.chunk_bytes(),
            signature: request.signature().0,
            factor,
            factor_at,
            data_type: data_type as u8,
            fold: fold as u8,
            element_bytes: request.data_type.size() as u8,
            root: request.root as u32,
            all_send: pattern.senders == Party::All,
            all_receive: pattern.receivers == Party::All,
            split: pattern.split,
            reduces: pattern.reduces(),
            only_gives: !pattern.receivers.includes(rank, request.root)
                || (pattern.senders == Party::Root && rank == request.root),
            is_timed: chunks * request.chunk_bytes() >= abi::TIMED_BYTES
                || membership.is_observed(),
        };
        Self { call, request: PhantomData }
    }

    #[inline]
    pub(super) fn get(&self) -> &abi::Call {
        &self.call
    }
}
