use super::*;

/// The API's tests hold the best level to a scalar reference. This holds the others to that level.
#[test]
fn every_instruction_set_gives_the_same_bits() {
    let mut rng = fastrand::Rng::with_seed(1);
    let levels = Level::supported();
    if levels.len() < 3 {
        eprintln!("skipped in part: this machine runs only {levels:?}");
    }
    for &data_type in DataType::ALL {
        let average = if data_type.is_float() { Fold::ScaledSum } else { Fold::DividedSum };
        for fold in [Fold::Sum, Fold::Product, Fold::Max, Fold::Min, Fold::ScaledSum, average] {
            for _ in 0..20 {
                let (size, ranks) = (data_type.size(), rng.usize(1..5));
                let (bytes, skew) = (size * rng.usize(..700), size * rng.usize(..9));
                let inputs: Vec<Vec<u8>> =
                    (0..ranks).map(|_| (0..bytes).map(|_| rng.u8(..)).collect()).collect();
                let source = |input: &Vec<u8>| Source {
                    address: input.as_ptr() as usize,
                    factor: rng.u64(..),
                };
                let sources: Vec<_> = inputs.iter().map(source).collect();
                let partials = rng.usize(..3);
                let results = levels.iter().flat_map(|&level| {
                    let mut outputs =
                        [vec![0xa5u8; skew + bytes + 64], vec![0xa5; skew + bytes + 64]];
                    let targets = [0, 1].map(|index| Target {
                        address: outputs[index].as_mut_ptr() as usize + skew,
                        streams: index == 1,
                    });
                    let job = Job {
                        sources: &sources,
                        targets: &targets,
                        bytes,
                        partials,
                        divisor: ranks,
                    };
                    // SAFETY: the vectors hold `bytes` from those addresses.
                    unsafe { kernel::select(level, data_type, fold)(&job) };
                    outputs
                });
                let results: Vec<_> = results.collect();
                assert!(results.iter().all(|result| *result == results[0]), "{data_type} {fold:?}");
                assert!(
                    results[0][..skew]
                        .iter()
                        .chain(&results[0][skew + bytes..])
                        .all(|byte| *byte == 0xa5)
                );
            }
        }
    }
}
