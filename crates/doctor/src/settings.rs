//! Settings, read without giving up: a bad value is for the doctor to report, not to fail on.

use allhands_core::Result;
use allhands_core::settings::{Settings, Source};
use allhands_topo::Level;
use allhands_verbs::Survey;

use crate::snapshot::Machine;

pub(crate) fn is_known(name: &str) -> bool {
    Source::default().offer_default(name, "").is_ok()
}

/// Fails if the library would refuse this value.
pub(crate) fn validate(name: &str, text: &str) -> Result<()> {
    let settings = read([(name, text)])?;
    if matches!(name, "NCCL_P2P_LEVEL" | "NCCL_NET_GDR_LEVEL") {
        Level::parse(name, text)?;
    }
    let empty = Survey { version: 1, library_error: None, memlock: None, devices: Vec::new() };
    empty.judge(&settings).map(drop)
}

/// The settings that `entries` give, less those with bad values. The first for a name wins.
pub(crate) fn lenient<'a>(entries: impl IntoIterator<Item = (&'a str, &'a str)>) -> Settings {
    let valid = entries.into_iter().filter(|(name, text)| validate(name, text).is_ok());
    read(valid).expect("each value is valid on its own")
}

fn read<'a>(entries: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Settings> {
    let mut source = Source::default();
    for (name, text) in entries {
        // It refuses only the names that allhands does not know.
        let _ = source.offer_default(name, text);
    }
    Settings::read(&source)
}

impl Machine {
    /// The name and text of each setting that is not hidden.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&str, &str)> {
        self.settings.iter().filter_map(|(name, set)| Some((&**name, set.text.as_deref()?)))
    }

    /// A setting as evidence.
    pub(crate) fn quote(&self, name: &str) -> String {
        match self.settings.get(name) {
            Some(set) => {
                format!("{name}={} ({})", set.text.as_deref().unwrap_or("(hidden)"), set.origin)
            }
            None => format!("{name} is not set"),
        }
    }
}
