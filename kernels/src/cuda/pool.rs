//! Maximum and average pooling.

use super::stream::launch::slides;
use super::{Buffer, Cuda, Result};
use crate::{Pool, PoolKind};

/// The elements of the image and of the result, whether it is a maximum, and the slides.
fn describe(pool: &Pool) -> ([usize; 2], bool, [[usize; 5]; 2]) {
    let lens = [pool.image, pool.output()].map(|[height, width]| pool.planes * height * width);
    let slides = slides([pool.image, pool.window, pool.stride, [0; 2], pool.output()]);
    (lens, pool.kind == PoolKind::Max, slides)
}

pub fn forward(cuda: &mut Cuda, pool: &Pool, image: Buffer, y: Buffer) -> Result {
    let ([pixels, len], is_max, slides) = describe(pool);
    let operands = [image.floats(pixels), y.floats(len)];
    cuda.run(c"pool", cuda.thread_each(len), &[&operands, &len, &is_max, &slides])
}

pub fn gradient(
    cuda: &mut Cuda,
    pool: &Pool,
    gradient: Buffer,
    image: Option<Buffer>,
    y: Buffer,
) -> Result {
    let ([len, pooled], is_max, slides) = describe(pool);
    let image = if is_max { image.unwrap_or(Buffer::NULL).floats(len) } else { Buffer::NULL };
    let operands = [gradient.floats(pooled), image, y.floats(len)];
    cuda.run(c"pool_gradient", cuda.thread_each(len), &[&operands, &len, &is_max, &slides])
}
