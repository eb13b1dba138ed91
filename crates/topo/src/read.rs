//! Telling the forms of a topology apart.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use allhands_core::{Error, Result, settings};

use crate::{Snapshot, find_matrix, json, xml};

/// Room for a log round the matrix, and an end for a device named by mistake.
const MOST_BYTES: u64 = 256 << 20;

/// Reads a saved snapshot, NCCL's XML or the output of `nvidia-smi topo -m`, with any text round
/// it. What the source lacks is in [`Snapshot::missing`].
pub fn read(bytes: &[u8]) -> Result<Snapshot> {
    let text = decode(bytes);
    if text.contains(&format!("\"{}\"", json::FORMAT)) {
        return json::parse(&text);
    }
    match xml::find(&text) {
        Some(Ok(snapshot)) => Ok(snapshot),
        damaged => find_matrix(&text).or(damaged).unwrap_or_else(|| {
            Err(Error::invalid_argument(
                "found no topology: expected the output of `nvidia-smi topo -m` or of \
                 `allhands topo --json`, or NCCL's XML with a <system> element",
            ))
        }),
    }
}

/// Does [`read`] on a file, or on standard input for `-`.
pub fn read_file(path: &Path) -> Result<Snapshot> {
    let mut bytes = Vec::new();
    let mut load = |source: &mut dyn Read| source.take(MOST_BYTES + 1).read_to_end(&mut bytes);
    let (name, loaded) = match path.to_str() {
        Some("-") => ("standard input".to_owned(), load(&mut io::stdin())),
        _ => (path.display().to_string(), File::open(path).and_then(|mut file| load(&mut file))),
    };
    match loaded {
        Ok(size) if size as u64 <= MOST_BYTES => read(&bytes).map_err(|error| error.within(name)),
        Ok(_) => Err(Error::invalid_argument(format!("{name} is over {} MiB", MOST_BYTES >> 20))),
        Err(error) => Err(Error::invalid_argument(format!("cannot read {name}: {error}"))),
    }
}

/// The text, with each line ending in `\n`.
fn decode(bytes: &[u8]) -> String {
    let text = settings::decode(bytes);
    // Where there are line feeds, a lone return redraws a progress bar and starts no new line.
    text.replace('\r', if text.contains('\n') { " " } else { "\n" })
}

/// A part of a text, on the lines that it had there.
pub(crate) fn excerpt(text: &str, part: Range<usize>) -> String {
    "\n".repeat(text[..part.start].matches('\n').count()) + &text[part]
}

pub(crate) fn fault(line: impl Display, problem: impl Display) -> Error {
    Error::invalid_argument(format!("line {line}: {problem}"))
}
