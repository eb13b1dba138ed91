//! Which of a rank's buffers its peers can reach, and at what addresses.

use std::collections::BTreeMap;
use std::sync::Arc;

use allhands_control::Membership;
use allhands_core::{Request, Result};
use allhands_log::info;

use crate::abi::{Buffers, DIRECT_RANKS};
use crate::layout::Path;
use crate::memory::{self, provenance};
use crate::resources::Resources;

/// Stands for a buffer that the call does not use, as a null input means "no offer".
const UNUSED: usize = 1;

/// A whole allocation that the ranks of other processes have mapped.
struct Export {
    key: u64,
    bytes: usize,
    buffer_id: u64,
    /// Where each rank sees it; 0 for ranks of this process.
    addresses: Vec<usize>,
}

pub(crate) struct Registry {
    membership: Arc<Membership>,
    resources: Arc<Resources>,
    may_offer: bool,
    is_alone: bool,
    last_key: u64,
    /// By the allocation's address, with the number of registrations within it.
    exports: BTreeMap<usize, (Export, usize)>,
    /// Exports that are no longer registered, but that queued work may still use.
    retired: Vec<u64>,
}

impl Registry {
    pub(crate) fn new(
        membership: &Arc<Membership>,
        resources: &Arc<Resources>,
        among_siblings: bool,
    ) -> Self {
        let ranks = membership.ranks();
        let siblings = (0..ranks).filter(|&peer| membership.is_sibling(peer)).count();
        Self {
            membership: Arc::clone(membership),
            resources: Arc::clone(resources),
            may_offer: resources.layout.path == Path::Peer
                && ranks <= DIRECT_RANKS
                && (among_siblings || siblings == 1),
            is_alone: siblings == ranks,
            last_key: 0,
            exports: BTreeMap::new(),
            retired: Vec::new(),
        }
    }

    /// Has peers map the allocation that holds `address`, and returns its key. Registering is a
    /// hint, so memory that cannot be shared is no error.
    pub(crate) fn register(&mut self, address: usize) -> Option<u64> {
        if !self.may_offer || self.is_alone {
            return None;
        }
        let exported = self
            .export(address)
            .inspect_err(|error| info!(Reg, "REG: {address:#x} stays private: {error}"));
        exported.ok().flatten()
    }

    fn export(&mut self, address: usize) -> Result<Option<u64>> {
        let gpu = self.resources.gpu;
        let (_entered, mut start, mut bytes) = (gpu.enter()?, 0, 0);
        // SAFETY: both are valid places for the results, and the driver checks `address`.
        unsafe { cu!(gpu.driver, cuMemGetAddressRange(&mut start, &mut bytes, address)) }?;
        let buffer_id = provenance(&gpu, start).buffer_id;
        if let Some((export, users)) =
            self.exports.get_mut(&start).filter(|(export, _)| export.buffer_id == buffer_id)
        {
            *users += 1;
            return Ok(Some(export.key));
        }
        self.last_key += 1;
        let key = self.last_key;
        let Some(addresses) = self.membership.export(key, &memory::export(&gpu, start)?, None)
        else {
            return Ok(None);
        };
        let replaced = self.exports.insert(start, (Export { key, bytes, buffer_id, addresses }, 1));
        self.retired.extend(replaced.map(|(export, _)| export.key));
        info!(Reg, "REG: peers have mapped {bytes} bytes at {start:#x}");
        Ok(Some(key))
    }

    pub(crate) fn deregister(&mut self, key: u64) {
        self.exports.retain(|_, (export, users)| {
            *users -= usize::from(export.key == key);
            self.retired.extend((*users == 0).then_some(key));
            *users > 0
        });
    }

    pub(crate) fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    /// The keys of the retired exports. Call it only when no work can use them any more.
    pub(crate) fn take_retired(&mut self) -> Vec<u64> {
        std::mem::take(&mut self.retired)
    }

    /// The request's buffers as each rank sees them, if all can reach them. The GPU's context must
    /// be current.
    pub(crate) fn offer(&self, request: &Request) -> Option<[Buffers; DIRECT_RANKS]> {
        if !self.may_offer || !request.allows_direct_access() {
            return None;
        }
        let ranks = self.membership.ranks();
        let extents = request.extents(self.membership.rank(), ranks);
        let (input, output) =
            (self.locate(request.input, extents.0)?, self.locate(request.output, extents.1)?);
        Some(std::array::from_fn(|rank| Buffers {
            input: input(rank % ranks),
            output: output(rank % ranks),
        }))
    }

    fn locate(&self, address: usize, bytes: usize) -> Option<impl Fn(usize) -> usize> {
        let gpu = &self.resources.gpu;
        let exported = if bytes == 0 || self.is_alone {
            None
        } else {
            let (start, (export, _)) = self.exports.range(..=address).next_back()?;
            // The allocation may have been freed while registered, and its address reused.
            let holds = address - start + bytes <= export.bytes
                && provenance(gpu, address).buffer_id == export.buffer_id;
            Some(holds.then_some((&export.addresses, address - start))?)
        };
        if bytes > 0 && self.resources.arenas.spans_contexts && !provenance(gpu, address).is_plain {
            return None;
        }
        Some(move |rank: usize| match exported {
            _ if bytes == 0 => UNUSED,
            Some((addresses, offset)) if addresses[rank] != 0 => addresses[rank] + offset,
            _ => address,
        })
    }
}
