use std::panic;

use fastrand::Rng;

use crate::{MATRIX, VERSION_1, XML, invariants};

const ROUNDS: usize = 1500;
const SPLICES: [&str; 12] = [
    "0",
    "-1",
    "4294967295",
    "\n",
    "\t",
    "é",
    "\x1b[",
    "\"",
    "null",
    "GPU0",
    " X ",
    "0000:11:00.0",
];

/// Cutting at words, more often than at bytes, keeps many inputs readable.
fn mutate(original: &str, random: &mut Rng) -> Vec<u8> {
    let is_break = |byte: &u8| b" \t\n\"".contains(byte);
    let mut pieces: Vec<&[u8]> =
        original.as_bytes().chunk_by(|a, b| !is_break(a) && !is_break(b)).collect();
    for _ in 0..random.usize(1..4) {
        let [at, other] = [(); 2].map(|()| random.usize(..pieces.len()));
        pieces[at] = match random.usize(..4) {
            0 => pieces[other],
            1 => &pieces[at][..random.usize(..=pieces[at].len())],
            _ => random.choice(SPLICES).unwrap().as_bytes(),
        };
    }
    let mut bytes = pieces.concat();
    let at = random.usize(..bytes.len());
    match random.usize(..8) {
        0 => bytes.truncate(at),
        1 => bytes[at] = random.u8(..),
        _ => {}
    }
    bytes
}

#[test]
fn no_damaged_input_panics() {
    let mut random = Rng::with_seed(4);
    for original in [MATRIX, XML, VERSION_1] {
        let accepted = (0..ROUNDS).filter(|_| {
            let input = mutate(original, &mut random);
            let outcome = panic::catch_unwind(|| invariants::check(&input));
            outcome.unwrap_or_else(|_| panic!("on:\n{}", String::from_utf8_lossy(&input)))
        });
        assert!((ROUNDS / 50..ROUNDS).contains(&accepted.count()));
    }
}
