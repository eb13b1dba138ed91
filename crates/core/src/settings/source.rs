//! Where the text of settings comes from.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use crate::{Error, Result};

/// The text of every setting that is set. The first to give a name a value wins.
#[derive(Clone, Debug, Default)]
pub struct Source {
    entries: BTreeMap<String, Entry>,
    /// What could not be read, as warnings.
    skipped: Vec<String>,
}

#[derive(Clone, Debug)]
struct Entry {
    text: String,
    origin: String,
}

impl Source {
    /// The environment, then `NCCL_CONF_FILE` or else `~/.nccl.conf`, then `/etc/nccl.conf`.
    pub fn of_process() -> Self {
        let mut source = Self::default();
        for (name, text) in env::vars_os() {
            source.offer(&name.to_string_lossy(), &text.to_string_lossy(), "environment");
        }
        match source.get("NCCL_CONF_FILE").map(PathBuf::from) {
            Some(named) => source.offer_file(&named, true),
            None => {
                if let Some(home) = env::home_dir() {
                    source.offer_file(&home.join(".nccl.conf"), false);
                }
            }
        }
        source.offer_file(Path::new("/etc/nccl.conf"), false);
        source
    }

    /// Adds a value from the program, which counts where nothing else sets `name`.
    pub fn offer_default(&mut self, name: &str, text: &str) -> Result<()> {
        if !super::known_names().any(|known| known == name) {
            let hint = super::spelling::hint(name).unwrap_or_default();
            return Err(Error::invalid_argument(format!("{name} is not a setting{hint}")));
        }
        self.offer(name, text, "configuration");
        Ok(())
    }

    /// The text of `name`.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.entries.get(name).map(|entry| entry.text.as_str())
    }

    /// Each name that is set, with its text and where that came from.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &str, &str)> {
        self.entries.iter().map(|(name, entry)| (&**name, &*entry.text, &*entry.origin))
    }

    /// A warning for each file or line that could not be read.
    pub fn skipped(&self) -> &[String] {
        &self.skipped
    }

    fn offer(&mut self, name: &str, text: &str, origin: &str) {
        if is_ours(name) && !text.is_empty() {
            let entry = || Entry { text: text.into(), origin: origin.into() };
            self.entries.entry(name.into()).or_insert_with(entry);
        }
    }

    fn offer_file(&mut self, path: &Path, expected: bool) {
        match fs::read(path) {
            Ok(bytes) => self.offer_lines(&decode(&bytes), &path.to_string_lossy()),
            Err(error) if !expected && error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => self.skipped.push(format!("cannot read {}: {error}", path.display())),
        }
    }

    /// As in NCCL, nothing is trimmed or unquoted, and the first line for a name wins.
    pub(super) fn offer_lines(&mut self, lines: &str, origin: &str) {
        for (index, line) in lines.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
            match line.split_once('=') {
                _ if line.trim().is_empty() || line.trim_start().starts_with('#') => {}
                Some((name, text)) if !name.contains(char::is_whitespace) => {
                    self.offer(name, text, origin);
                }
                _ => self.skipped.push(format!(
                    "{origin}:{}: ignoring {line:?}: write NAME=VALUE, without spaces",
                    index + 1
                )),
            }
        }
    }
}

fn is_ours(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    name.starts_with("NCCL_") || name.starts_with("ALLHANDS_")
}

/// The text of a file, whichever byte-order mark an editor gave it.
pub fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &rest.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>(),
        )
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}
