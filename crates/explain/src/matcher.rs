//! Finds the next sign in a message.
//!
//! One automaton finds the words that signs start with, and a second is tried only there. A single
//! search for all the patterns would follow many of them at once, which on some text is 50 times slower.

use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input};
use regex_syntax::hir::literal::Extractor;

use crate::signs::Sign;

/// No sign is shorter than `SIGBUS`.
pub(crate) const SHORTEST: usize = 6;
/// No sign is followed further than this, which keeps the time linear.
const LONGEST: usize = 1024;

pub(crate) struct Matcher {
    starts: AhoCorasick,
    signs: Regex,
}

pub(crate) static MATCHER: LazyLock<Matcher> = LazyLock::new(|| {
    let patterns: Vec<_> = Sign::ALL.iter().map(|sign| sign.pattern()).collect();
    let syntax = syntax::Config::new().unicode(false).utf8(false);
    let patterns = syntax::parse_many_with(&patterns, &syntax).expect("valid patterns");
    let mut extractor = Extractor::new();
    extractor.limit_literal_len(16).limit_class(3).limit_repeat(1);
    let starts = patterns.iter().flat_map(|pattern| {
        let starts = extractor.extract(pattern);
        starts.literals().expect("a pattern starts with plain words").to_vec()
    });
    let starts = AhoCorasick::builder()
        .kind(Some(AhoCorasickKind::DFA))
        .match_kind(MatchKind::LeftmostFirst)
        .prefilter(false)
        .build(starts);
    let signs = Regex::builder()
        .configure(Regex::config().auto_prefilter(false).hybrid_cache_capacity(16 << 20))
        .build_many_from_hir(&patterns);
    Matcher {
        starts: starts.expect("few enough words"),
        signs: signs.expect("small enough patterns"),
    }
});

impl Matcher {
    pub(crate) fn find(
        &self,
        bytes: &[u8],
        mut within: Range<usize>,
    ) -> Option<(Sign, Range<usize>)> {
        while within.len() >= SHORTEST {
            let start = within.start + self.starts.find(&bytes[within.clone()])?.start();
            let input = Input::new(bytes).range(start..within.end.min(start + LONGEST));
            if let Some(found) = self.signs.search_half(&input.anchored(Anchored::Yes)) {
                return Some((Sign::ALL[found.pattern().as_usize()], start..found.offset()));
            }
            within.start = start + 1;
        }
        None
    }
}
