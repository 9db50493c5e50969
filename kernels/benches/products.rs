//! GFLOP/s of bare multiply-adds, matrix products and convolutions on one thread, for each vector instruction set.
//!
//!     cargo bench -p sternwheel-kernels --bench products

use pulp::{Arch, Simd, WithSimd};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use std::hint::black_box;
use std::time::{Duration, Instant};
use sternwheel_kernels::*;

/// The best rate of many runs, which is the one least disturbed by other work.
fn rate(device: &mut Device, kernel: &Kernel, lens: [usize; 3], multiply_adds: usize) -> f64 {
    let tensor = |len| Tensor::new(&[len], &vec![0.01f32; len]).expect("it fits in memory");
    let [mut left, right, mut output] = lens.map(tensor);
    if let Kernel::ConvInputGradient(_) | Kernel::ConvWeightGradient(..) = kernel {
        // As after a pool of four.
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        left.as_mut_slice::<f32>()
            .iter_mut()
            .for_each(|slope| *slope *= f32::from(rng.random_bool(0.25)));
    }
    let (started, mut best) = (Instant::now(), Duration::MAX);
    while started.elapsed() < Duration::from_millis(400) {
        let (inputs, launched) = ([Span::read(&left), Span::read(&right)], Instant::now());
        device.launch(kernel, &inputs, &[Span::write(&mut output)]).expect("it has no labels");
        best = best.min(launched.elapsed());
    }
    2.0 * multiply_adds as f64 / best.as_secs_f64() / 1e9
}

fn dense(device: &mut Device, [samples, inputs, outputs]: [usize; 3]) -> [f64; 3] {
    let passes = [
        ([samples, inputs, outputs], false, RightLayout::Packed, Store::Set),
        ([samples, outputs, inputs], false, RightLayout::Plain, Store::Set),
        ([outputs, samples, inputs], true, RightLayout::Plain, Store::Add),
    ];
    passes.map(|([rows, depth, columns], left_transposed, right, store)| {
        let product = Product {
            count: 1,
            rows,
            depth,
            columns,
            left_transposed,
            right,
            activation: None,
            store,
        };
        rate(
            device,
            &Kernel::Product(product),
            [rows * depth, depth * columns, rows * columns],
            rows * depth * columns,
        )
    })
}

fn convolution(
    device: &mut Device,
    [samples, channels, size, filters, window]: [usize; 5],
    has_sparse_gradient: bool,
) -> [f64; 3] {
    let conv = Conv {
        samples,
        channels,
        filters,
        image: [size; 2],
        window: [window; 2],
        stride: [1; 2],
        padding: [0; 2],
        has_sparse_gradient,
    };
    let (image, weight) = (samples * channels * size * size, filters * channels * window * window);
    let features = samples * filters * conv.output()[0].pow(2);
    let passes = [
        (Kernel::Conv(conv, None), [image, weight, features]),
        (Kernel::ConvInputGradient(conv), [features, weight, image]),
        (Kernel::ConvWeightGradient(conv, Store::Add), [features, image, weight]),
    ];
    passes.map(|(kernel, lens)| rate(device, &kernel, lens, features * weight / filters))
}

/// With all operands in registers, on the widest vectors.
struct Peak;

impl WithSimd for Peak {
    type Output = f64;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f64 {
        const ROUNDS: usize = 1 << 26;
        let (factor, mut sums) = black_box((simd.splat_f32s(0.5), [simd.splat_f32s(1.0); 12]));
        let started = Instant::now();
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                *sum = simd.mul_add_e_f32s(factor, factor, *sum);
            }
        }
        let count = black_box(sums).len() * S::F32_LANES * ROUNDS;
        2.0 * count as f64 / started.elapsed().as_secs_f64() / 1e9
    }
}

fn main() {
    println!("FMA peak: {:.0?}", [(); 5].map(|()| Arch::new().dispatch(Peak)));
    for set in InstructionSet::available().into_iter().skip(1) {
        let device = &mut Device::eager_cpu(1, set).expect("it starts no thread");
        println!("{set}: forward, input gradient, weight gradient");
        for sizes in [[1024, 1024, 1024], [256, 384, 1536], [16, 768, 3072], [8, 64, 64]] {
            println!("  {:3.0?}  samples, inputs, outputs {sizes:?}", dense(device, sizes));
        }
        for sizes in [
            [32, 20, 12, 50, 5],
            [32, 1, 28, 20, 5],
            [8, 64, 34, 64, 3],
            [8, 16, 34, 32, 3],
            [8, 256, 10, 256, 3],
            [1, 32, 64, 64, 3],
        ] {
            let [dense, sparse] = [false, true].map(|skips| convolution(device, sizes, skips));
            println!(
                "  {dense:3.0?}, or {:3.0?} past zeros  samples, channels, size, filters, window {sizes:?}",
                &sparse[1..]
            );
        }
    }
}
