//! A gradient that the caller has computed.

use sternwheel_kernels::{Shape, Tensor};

/// One weight's gradient, in any floating-point type.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Gradient<'a> {
    /// A tensor of the weight's shape.
    Dense(&'a Tensor),
    /// Paddle's `SelectedRows`: row numbers, which may repeat, and a row of values for each.
    Rows(&'a [i64], &'a Tensor),
}

impl<'a> From<&'a Tensor> for Gradient<'a> {
    fn from(dense: &'a Tensor) -> Self {
        Self::Dense(dense)
    }
}

/// Any row numbers, and the values, if they fit a weight of this shape.
pub fn fit_gradient<'a>(
    name: &str,
    gradient: Gradient<'a>,
    shape: &[usize],
) -> Result<(Option<&'a [i64]>, &'a Tensor), String> {
    let mut shape = Shape::from_slice(shape);
    let (rows, values) = match gradient {
        Gradient::Dense(values) => (None, values),
        Gradient::Rows(rows, values) => {
            let height = shape.first_mut().ok_or_else(|| format!("`{name}` has no rows"))?;
            if let Some(row) = rows.iter().find(|row| !(0..*height as i64).contains(row)) {
                let last = *height - 1;
                return Err(format!("the gradient of `{name}` has row {row}, outside 0 to {last}"));
            }
            *height = rows.len();
            (Some(rows), values)
        }
    };
    let (dtype, found) = (values.dtype(), values.shape());
    if *found != *shape || !dtype.is_float() {
        return Err(format!(
            "the gradient of `{name}` is {dtype}{found:?}, not floats of {shape:?}"
        ));
    }
    Ok((rows, values))
}
