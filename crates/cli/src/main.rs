//! The `allhands` command.
fn main() {}
