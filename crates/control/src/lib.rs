//! Internal to allhands: rendezvous, membership and flight records.
