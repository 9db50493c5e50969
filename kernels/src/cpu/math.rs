//! Functions of single elements, free of branches and library calls so that loops over them
//! vectorise. A vector lane and a leftover element get the same bits, and NaN stays NaN.

/// `(2ⁿ, eʳ − 1)` such that `eˣ = 2ⁿ eʳ` with `|r| ≤ ln 2 / 2`, for `x` in −87..88. It is one long chain,
/// so fusing each multiply with its add saves a third of the time.
#[inline(always)]
fn exp_parts(x: f32) -> (f32, f32) {
    // Adding 1.5 · 2²³ rounds to an integer and leaves that integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts, the first short enough that its product with n is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    let r = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, x));
    let mut series = 1.0f32 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0] {
        series = series.mul_add(r, 1.0 / factorial);
    }
    (f32::from_bits(shifted.to_bits().wrapping_add(127) << 23), series.mul_add(r * r, r))
}

/// `eˣ` for `x ≤ 0`, flushed to zero below the smallest normal number.
#[inline(always)]
pub fn exp_of_negative(x: f32) -> f32 {
    const LOWEST: f32 = -87.0;
    let (power, fraction) = exp_parts(if x < LOWEST { LOWEST } else { x });
    if x < LOWEST { 0.0 } else { power.mul_add(fraction, power) }
}

#[inline(always)]
pub fn relu(x: f32) -> f32 {
    if x < 0.0 { 0.0 } else { x }
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    // Beyond 10 the result rounds to 1.
    let (power, fraction) = exp_parts(2.0 * if x.abs() > 10.0 { 10.0 } else { x.abs() });
    let exp_minus_one = power * fraction + (power - 1.0);
    (exp_minus_one / (exp_minus_one + 2.0)).copysign(x)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let exp = exp_of_negative(-x.abs());
    (if x < 0.0 { exp } else { 1.0 }) / (1.0 + exp)
}

/// The sum of `term` over the values, in `f64` and in an order that depends only on their count.
#[inline(always)]
pub fn sum_of(values: &[f32], term: impl Fn(f32) -> f64) -> f64 {
    let (groups, rest) = values.as_chunks::<16>();
    let mut total = 0.0;
    if !groups.is_empty() {
        let mut lanes = [0.0; 16];
        for group in groups {
            for (lane, &value) in lanes.iter_mut().zip(group) {
                *lane += term(value);
            }
        }
        total = lanes.iter().sum();
    }
    for &value in rest {
        total += term(value);
    }
    total
}

/// The dot product of two slices of one length, in an order that depends only on that.
#[inline(always)]
pub fn dot<T: Copy>(left: &[f32], right: &[T], widen: impl Fn(T) -> f32) -> f32 {
    let ((lefts, left), (rights, right)) = (left.as_chunks::<32>(), right.as_chunks::<32>());
    let mut lanes = [0.0; 32];
    for (left, right) in lefts.iter().zip(rights) {
        for lane in 0..32 {
            lanes[lane] = left[lane].mul_add(widen(right[lane]), lanes[lane]);
        }
    }
    let eighths: [f32; 8] =
        std::array::from_fn(|at| (lanes[at] + lanes[at + 16]) + (lanes[at + 8] + lanes[at + 24]));
    let total = eighths.iter().sum();
    left.iter().zip(right).fold(total, |total, (left, &right)| left.mul_add(widen(right), total))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_are_within_four_rounding_steps_of_f64() {
        let close = |found: f32, exact: f64| {
            (f64::from(found) - exact).abs() <= 4.0 * f64::from(f32::EPSILON) * exact.abs()
        };
        let sizes = (0..40_000).map(|step| 1e-12 * 1.0008f64.powi(step) as f32);
        for x in sizes.filter(|&x| x < 87.0).flat_map(|x| [x, -x]) {
            let exact = f64::from(x);
            assert!(close(tanh(x), exact.tanh()), "tanh({x})");
            assert!(close(sigmoid(x), 1.0 / (1.0 + (-exact).exp())), "sigmoid({x})");
            assert!(close(exp_of_negative(-x.abs()), (-exact.abs()).exp()), "exp({x})");
        }
    }

    #[test]
    fn infinities_saturate_and_nan_is_kept() {
        assert_eq!([f32::NEG_INFINITY, f32::INFINITY].map(tanh), [-1.0, 1.0]);
        assert_eq!([f32::NEG_INFINITY, f32::INFINITY].map(sigmoid), [0.0, 1.0]);
        assert!([relu, tanh, sigmoid, exp_of_negative].iter().all(|f| f(f32::NAN).is_nan()));
    }
}
