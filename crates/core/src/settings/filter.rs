//! Settings that narrow a choice: of algorithms, protocols or network interfaces.

use super::Value;
use super::values::{Word, WordSet, words};
use crate::Collective;

words! {
    /// An algorithm, ours or NCCL's, as `NCCL_ALGO` names it.
    AlgorithmName {
        OneShot = "OneShot", TwoShot = "TwoShot", Direct = "Direct", Ring = "Ring", Tree = "Tree",
        CollnetDirect = "CollnetDirect", CollnetChain = "CollnetChain", Nvls = "NVLS",
        NvlsTree = "NVLSTree", Pat = "PAT", Doubling = "Doubling", Halving = "Halving",
        Hierarchical = "Hierarchical",
    }
}

words! {
    /// A protocol as `NCCL_PROTO` names it.
    Protocol { LowLatency = "LL", LowLatency128 = "LL128", Simple = "Simple" }
}

/// What is allowed for each collective, written like `ring,tree;allreduce:^tree`.
#[derive(Clone, Debug)]
pub struct Filter<T>(Vec<WordSet<T>>);

impl<T: Word> Filter<T> {
    /// What is allowed for `collective`.
    pub fn allowed(&self, collective: Collective) -> WordSet<T> {
        self.0[collective as usize]
    }
}

impl<T: Word> Value for Filter<T> {
    fn choices() -> String {
        format!(
            "{}. Further lists, for one collective each, follow as in ;allreduce:LIST",
            WordSet::<T>::choices()
        )
    }

    fn parse(text: &str) -> Option<Self> {
        let mut sets = vec![WordSet::ALL; Collective::ALL.len()];
        for (index, part) in text.split(';').filter(|part| !part.trim().is_empty()).enumerate() {
            match part.split_once(':') {
                None if index == 0 => sets.fill(WordSet::parse(part)?),
                None => return None,
                Some((name, list)) => {
                    let named = |collective: &Collective| {
                        collective.to_string().replace('_', "").eq_ignore_ascii_case(name.trim())
                    };
                    sets[Collective::ALL.iter().position(named)?] = WordSet::parse(list)?;
                }
            }
        }
        Some(Self(sets))
    }
}

/// The value of `NCCL_SOCKET_IFNAME`.
#[derive(Clone, Debug)]
pub struct InterfaceFilter {
    names: Vec<String>,
    exclude: bool,
    exact: bool,
}

impl InterfaceFilter {
    /// Whether the interface called `name` may be used.
    pub fn allows(&self, name: &str) -> bool {
        let fits = |own: &String| if self.exact { name == own } else { name.starts_with(own) };
        self.names.iter().any(fits) != self.exclude
    }
}

impl Value for InterfaceFilter {
    fn choices() -> String {
        "a comma list of prefixes; a leading ^ excludes them, and a following = makes them exact"
            .into()
    }

    fn parse(text: &str) -> Option<Self> {
        let excluded = text.trim().strip_prefix('^');
        let text = excluded.unwrap_or(text.trim());
        let exact = text.strip_prefix('=');
        let entries = exact.unwrap_or(text).split(',');
        let names = entries.filter_map(|entry| entry.trim().split(':').next());
        let names: Vec<_> = names.filter(|name| !name.is_empty()).map(String::from).collect();
        let (exclude, exact) = (excluded.is_some(), exact.is_some());
        (!names.is_empty()).then_some(Self { names, exclude, exact })
    }
}
