//! The two 8-bit floats. The conversions use selects, not branches, so loops over them vectorise.

const F32_MANTISSA: u32 = 23;
const F32_BIAS: u32 = 127;
const NAN: u32 = 0x7f;

struct Format {
    mantissa: u32,
    bias: u32,
    /// The bits of the largest finite value.
    largest: u32,
    infinity: Option<u32>,
}

impl Format {
    const fn shift(&self) -> u32 {
        F32_MANTISSA - self.mantissa
    }

    const fn rebias(&self) -> u32 {
        (F32_BIAS - self.bias) << F32_MANTISSA
    }

    /// The `f32` whose last place is worth the format's smallest subnormal. Going through it
    /// keeps subnormal `f32`s out of the arithmetic: they are slow, and hosts may flush them.
    const fn subnormal_anchor(&self) -> f32 {
        f32::from_bits(self.rebias() + ((self.shift() + 1) << F32_MANTISSA))
    }

    #[inline(always)]
    fn widen(&self, bits: u8) -> f32 {
        let magnitude = u32::from(bits & 0x7f);
        let anchor = self.subnormal_anchor();
        let subnormal = (f32::from_bits(anchor.to_bits() + magnitude) - anchor).to_bits();
        let normal = (magnitude << self.shift()) + self.rebias();
        let finite = if magnitude < 1 << self.mantissa { subnormal } else { normal };
        let special = if Some(magnitude) == self.infinity { f32::INFINITY } else { f32::NAN };
        let wide = if magnitude > self.largest { special.to_bits() } else { finite };
        f32::from_bits(wide | u32::from(bits & 0x80) << 24)
    }

    #[inline(always)]
    fn narrow(&self, value: f32) -> u8 {
        let magnitude = value.abs().to_bits().min((self.largest << self.shift()) + self.rebias());
        let anchor = self.subnormal_anchor();
        let subnormal = (f32::from_bits(magnitude) + anchor).to_bits() - anchor.to_bits();
        let to_even = (1 << (self.shift() - 1)) - 1 + ((magnitude >> self.shift()) & 1);
        let normal = (magnitude + to_even).wrapping_sub(self.rebias()) >> self.shift();
        let smallest_normal = self.rebias() + (1 << F32_MANTISSA);
        let rounded = if magnitude < smallest_normal { subnormal } else { normal };
        (if value.is_nan() { NAN } else { rounded | (value.to_bits() >> 24) & 0x80 }) as u8
    }
}

macro_rules! float8 {
    ($(#[$doc:meta])* $name:ident, $format:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            const FORMAT: Format = $format;

            /// The nearest value, ties to even. Magnitudes beyond the largest finite value,
            /// infinities too, become that value.
            #[inline(always)]
            pub fn from_f32(value: f32) -> Self {
                Self(Self::FORMAT.narrow(value))
            }

            /// The same value as an `f32`.
            #[inline(always)]
            pub fn to_f32(self) -> f32 {
                Self::FORMAT.widen(self.0)
            }

            /// The value with this representation.
            #[inline(always)]
            pub const fn from_ne_bytes([bits]: [u8; 1]) -> Self {
                Self(bits)
            }

            /// The value's representation.
            #[inline(always)]
            pub const fn to_ne_bytes(self) -> [u8; 1] {
                [self.0]
            }
        }
    };
}

float8! {
    /// An 8-bit float with 4 exponent and 3 mantissa bits. It reaches 448 and has no infinity.
    F8E4M3, Format { mantissa: 3, bias: 7, largest: 0x7e, infinity: None }
}

float8! {
    /// An 8-bit float with 5 exponent and 2 mantissa bits. It reaches 57,344.
    F8E5M2, Format { mantissa: 2, bias: 15, largest: 0x7b, infinity: Some(0x7c) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_widens_as_the_reference_does() {
        let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
        for bits in 0..=255 {
            assert!(same(F8E4M3(bits).to_f32(), float8::F8E4M3::from_bits(bits).to_f32()));
            assert!(same(F8E5M2(bits).to_f32(), float8::F8E5M2::from_bits(bits).to_f32()));
        }
    }

    #[test]
    fn ties_and_their_neighbours_round_as_the_reference_does() {
        for top in 0..=u32::from(u16::MAX) {
            for low in [0, 1, 0xffff] {
                let value = f32::from_bits(top << 16 | low);
                if value.is_finite() {
                    let ours = (F8E4M3::from_f32(value).0, F8E5M2::from_f32(value).0);
                    let e4m3 = float8::F8E4M3::from_f32(value).to_bits();
                    let e5m2 = float8::F8E5M2::from_f32(value).to_bits();
                    assert_eq!(ours, (e4m3, e5m2), "{value:e}");
                }
            }
        }
    }

    #[test]
    fn infinity_saturates_and_nan_stays() {
        assert_eq!(F8E4M3::from_f32(f32::INFINITY).to_f32(), 448.0);
        assert_eq!(F8E5M2::from_f32(f32::NEG_INFINITY).to_f32(), -57344.0);
        assert_eq!(F8E4M3::from_f32(-f32::NAN).0, 0x7f);
        assert_eq!(F8E5M2::from_f32(f32::NAN).0, 0x7f);
    }
}
