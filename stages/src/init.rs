//! Initial weights. They depend on the seed and the parameter's name, and on nothing else.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sternwheel_kernels::{DType, Tensor, TensorError};

/// How a parameter starts. Fans are read from a shape of `[outputs, inputs, window…]`.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub enum Init {
    /// This value everywhere.
    Constant(f32),
    /// Uniform within plus or minus this bound.
    Uniform(f32),
    /// Normal around zero with this standard deviation.
    Normal(f32),
    /// Uniform within `±√(6 / (fan in + fan out))`: Paddle's default for dense layers.
    Xavier,
    /// Normal with deviation `√(2 / fan in)`: Paddle's default for convolutions.
    Kaiming,
}

impl Init {
    pub(crate) fn fault(self) -> Option<&'static str> {
        match self {
            Self::Constant(x) | Self::Uniform(x) | Self::Normal(x) if !x.is_finite() => {
                Some("its initialiser's number is not finite")
            }
            _ => None,
        }
    }
}

/// FNV-1a, because the standard library's hash may change between releases of Rust.
fn stable_hash(name: &str) -> u64 {
    name.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    })
}

/// A parameter's first value.
pub fn initial_value(
    init: Init,
    seed: u64,
    name: &str,
    shape: &[usize],
) -> Result<Tensor, TensorError> {
    let mut tensor = Tensor::try_zeros(DType::F32, shape)?;
    let axis = |index: usize| shape.get(index).copied().unwrap_or(1);
    let (fan_in, fan_out) = (tensor.len() / axis(0), tensor.len() / axis(1));
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    rng.set_stream(stable_hash(name));
    let values = tensor.as_mut_slice();
    match init {
        Init::Constant(value) => values.fill(value),
        Init::Uniform(bound) => uniform(&mut rng, bound, values),
        Init::Xavier => uniform(&mut rng, (6.0 / (fan_in + fan_out) as f32).sqrt(), values),
        Init::Normal(deviation) => normal(&mut rng, deviation, values),
        Init::Kaiming => normal(&mut rng, (2.0 / fan_in as f32).sqrt(), values),
    }
    Ok(tensor)
}

fn uniform(rng: &mut ChaCha8Rng, bound: f32, values: &mut [f32]) {
    values.fill_with(|| bound * (2.0 * rng.random::<f32>() - 1.0));
}

/// The Box-Muller transform, which makes two values at a time.
fn normal(rng: &mut ChaCha8Rng, deviation: f32, values: &mut [f32]) {
    for pair in values.chunks_mut(2) {
        let radius = deviation * (-2.0 * (1.0 - rng.random::<f32>()).ln()).sqrt();
        let (sin, cos) = (std::f32::consts::TAU * rng.random::<f32>()).sin_cos();
        pair.copy_from_slice(&[radius * cos, radius * sin][..pair.len()]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spreads_follow_the_fans() {
        let cases = [
            (Init::Xavier, 2.0 / (500.0 + 1250.0)),
            (Init::Kaiming, 2.0 / 500.0),
            (Init::Uniform(3.0), 3.0),
            (Init::Normal(0.5), 0.25),
        ];
        for (init, variance) in cases {
            let values = initial_value(init, 0, "w", &[50, 20, 5, 5]).unwrap().to_f32();
            let moment = |power| values.iter().map(|x| x.powi(power)).sum::<f32>() / 25_000.0;
            assert!((moment(2) / variance - 1.0).abs() < 0.03, "{init:?}");
            assert!(moment(1).abs() < 0.03 * variance.sqrt(), "{init:?}");
        }
    }

    #[test]
    fn the_seed_and_the_name_decide_the_values() {
        let value = |seed, name| initial_value(Init::Kaiming, seed, name, &[3, 3]).unwrap();
        assert_eq!(value(1, "a"), value(1, "a"));
        assert_ne!(value(1, "a"), value(2, "a"));
        assert_ne!(value(1, "a"), value(1, "b"));
    }
}
