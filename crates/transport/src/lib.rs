//! Internal to allhands: shared-memory protocols between ranks.
