//! `NCCL_*` and `ALLHANDS_*` settings: where they come from and what they mean.

mod declared;
mod filter;
mod inert;
mod reference;
mod source;
mod spelling;
mod values;

pub use declared::Settings;
pub use filter::{AlgorithmName, Filter, InterfaceFilter, Protocol};
pub use reference::reference_page;
pub use source::{Source, decode};
pub use spelling::misspellings;
pub use values::{DeviceChoice, Family, Level, PortRange, Secret, Subsystem, WordSet};

use crate::{Error, Result};

/// A setting as the reference page shows it.
struct Declaration {
    name: &'static str,
    default: &'static str,
    help: &'static str,
}

/// A type that a setting's text can be read as.
trait Value: Sized {
    /// The values that are accepted, in words.
    fn choices() -> String;

    fn parse(text: &str) -> Option<Self>;
}

fn parse<T: Value>(name: &str, text: &str) -> Result<T> {
    T::parse(text).ok_or_else(|| {
        Error::invalid_argument(format!("{name}={text:?} is not valid: expected {}", T::choices()))
    })
}

fn known_names() -> impl Iterator<Item = &'static str> {
    declared::HONOURED.iter().map(|(setting, _)| setting.name).chain(inert::names())
}

#[cfg(test)]
mod tests;
