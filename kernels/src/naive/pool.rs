use super::unravel;
use crate::{Pool, PoolKind};

/// Visits each (output, pixel) with the share that the pixel has in that output.
pub fn each_share(pool: &Pool, image: &[f64], mut visit: impl FnMut(usize, usize, f64)) {
    let shape = [pool.planes, pool.output()[0], pool.output()[1]];
    let count = pool.window[0] * pool.window[1];
    for pooled in 0..shape.iter().product() {
        let at = unravel(pooled, &shape);
        let pixels = (0..count).map(|index| {
            let row = at[1] * pool.stride[0] + index / pool.window[1];
            let column = at[2] * pool.stride[1] + index % pool.window[1];
            (at[0] * pool.image[0] + row) * pool.image[1] + column
        });
        match pool.kind {
            PoolKind::Average => pixels.for_each(|pixel| visit(pooled, pixel, 1.0 / count as f64)),
            PoolKind::Max => {
                let first =
                    pixels.reduce(|best, at| if image[at] > image[best] { at } else { best });
                visit(pooled, first.expect("a window is not empty"), 1.0);
            }
        }
    }
}
