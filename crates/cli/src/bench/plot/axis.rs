//! Scales, with round numbers for ticks.

const MOST_TICKS: usize = 8;

pub(super) struct Axis {
    is_logarithmic: bool,
    /// The values at both ends.
    ends: [f64; 2],
    pub(super) ticks: Vec<(f64, String)>,
}

/// The least and the greatest of `values`; 1 for both if there is none.
fn span(values: impl Iterator<Item = f64> + Clone) -> [f64; 2] {
    [f64::min, f64::max].map(|pick| values.clone().reduce(pick).unwrap_or(1.0))
}

/// `base` to `power`, in the largest of `units` that fits, each `step` powers above the last.
fn in_units(base: f64, power: i32, step: i32, units: &[&str]) -> String {
    let unit = (power / step).clamp(0, units.len() as i32 - 1);
    format!("{} {}", base.powi(power - unit * step), units[unit as usize])
}

impl Axis {
    /// Covers `values` with whole powers of `base`.
    fn logarithmic(
        values: impl Iterator<Item = f64> + Clone,
        base: f64,
        name: impl Fn(i32) -> String,
    ) -> Self {
        let [least, greatest] = span(values).map(|value| value.log2() / base.log2());
        let first = least.floor() as i32;
        let last = (greatest.ceil() as i32).max(first + 1);
        let stride = ((last - first) as usize).div_ceil(MOST_TICKS);
        let ticks = (first..=last).step_by(stride).map(|power| (base.powi(power), name(power)));
        let ends = [first, last].map(|power| base.powi(power));
        Self { is_logarithmic: true, ends, ticks: ticks.collect() }
    }

    pub(super) fn of_bytes(values: impl Iterator<Item = f64> + Clone) -> Self {
        Self::logarithmic(values, 2.0, |power| {
            in_units(2.0, power, 10, &["B", "KiB", "MiB", "GiB"])
        })
    }

    pub(super) fn of_microseconds(values: impl Iterator<Item = f64> + Clone) -> Self {
        Self::logarithmic(values, 10.0, |power| {
            in_units(10.0, power + 3, 3, &["ns", "µs", "ms", "s"])
        })
    }

    /// Covers `values` from 0, in steps of 1, 2 or 5 times a power of ten.
    pub(super) fn linear(values: impl Iterator<Item = f64> + Clone) -> Self {
        let greatest = span(values)[1].max(0.01);
        let least_step = greatest / MOST_TICKS as f64;
        let decade = 10f64.powf(least_step.log10().floor());
        let step = [1.0, 2.0, 5.0].into_iter().find(|factor| factor * decade >= least_step);
        let step = step.unwrap_or(10.0) * decade;
        let (steps, decimals) = ((greatest / step).ceil(), (-step.log10() - 1e-9).ceil() as usize);
        let ticks = (0..=steps as usize).map(|index| index as f64 * step);
        let ticks = ticks.map(|value| (value, format!("{value:.decimals$}"))).collect();
        Self { is_logarithmic: false, ends: [0.0, steps * step], ticks }
    }

    /// Where `value` lies, from 0 to 1.
    pub(super) fn fraction(&self, value: f64) -> f64 {
        let [value, start, end] = [value, self.ends[0], self.ends[1]]
            .map(|value| if self.is_logarithmic { value.ln() } else { value });
        (value - start) / (end - start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_the_ends_cover_the_values() {
        let check = |make: fn(std::array::IntoIter<f64, 2>) -> Axis, values: [f64; 2], names| {
            let axis = make(values.into_iter());
            let ticks: Vec<_> = axis.ticks.iter().map(|tick| tick.1.as_str()).collect();
            assert_eq!(ticks.join(", "), names);
            assert!(values.iter().all(|value| (0.0..=1.0).contains(&axis.fraction(*value))));
        };
        check(
            Axis::of_bytes,
            [8.0, 134217728.0],
            "8 B, 64 B, 512 B, 4 KiB, 32 KiB, 256 KiB, 2 MiB, 16 MiB, 128 MiB",
        );
        check(Axis::of_bytes, [1024.0; 2], "1 KiB, 2 KiB");
        check(Axis::of_microseconds, [0.3, 1500.0], "100 ns, 1 µs, 10 µs, 100 µs, 1 ms, 10 ms");
        check(Axis::linear, [3.0, 470.0], "0, 100, 200, 300, 400, 500");
        check(Axis::linear, [0.0, 0.45], "0.0, 0.1, 0.2, 0.3, 0.4, 0.5");
        check(Axis::linear, [0.0; 2], "0.000, 0.002, 0.004, 0.006, 0.008, 0.010");
    }
}
