//! Times `mnist-cnn` or `gpt-small` in candle, in one process on the whole batch, and prints the median
//! step in milliseconds. Its kernels take the same time on any data, so the data is random.

use candle_core::{D, DType, Device, Module, Result, Tensor, bail};
use candle_nn::{self as nn, Optimizer, VarBuilder, VarMap};
use std::time::Instant;

type Loss = Box<dyn Fn() -> Result<Tensor>>;

fn ids(count: usize, below: f32) -> Result<Tensor> {
    Tensor::rand(0.0, below - 0.5, count, &Device::Cpu)?.to_dtype(DType::U32)
}

fn mnist_cnn(weights: VarBuilder) -> Result<Loss> {
    let conv1 = nn::conv2d(1, 20, 5, Default::default(), weights.pp("conv1"))?;
    let conv2 = nn::conv2d(20, 50, 5, Default::default(), weights.pp("conv2"))?;
    let fc = nn::linear(800, 10, weights.pp("fc"))?;
    let (images, labels) =
        (Tensor::rand(0f32, 1.0, (256, 1, 28, 28), &Device::Cpu)?, ids(256, 10.0)?);
    Ok(Box::new(move || {
        let x = images.apply(&conv1)?.relu()?.max_pool2d(2)?;
        let x = x.apply(&conv2)?.relu()?.max_pool2d(2)?;
        nn::loss::cross_entropy(&x.flatten_from(1)?.apply(&fc)?, &labels)
    }))
}

const WIDTH: usize = 384;
const LENGTH: usize = 128;
const SAMPLES: usize = 16;

/// A norm and dense layers, around attention or a GELU.
struct Half {
    norm: [Tensor; 2],
    /// Queries, keys and values are apart, since the gradient of a slice is costly here.
    first: Vec<nn::Linear>,
    second: nn::Linear,
}

fn norm(weights: VarBuilder) -> Result<[Tensor; 2]> {
    let scale = weights.get_with_hints(WIDTH, "weight", nn::Init::Const(1.0))?;
    Ok([scale, weights.get(WIDTH, "bias")?])
}

/// The fused norm and softmax have no gradients.
fn normalize(x: &Tensor, [scale, bias]: &[Tensor; 2]) -> Result<Tensor> {
    nn::ops::layer_norm_slow(x, scale, bias, 1e-5)
}

impl Half {
    fn new(weights: VarBuilder, [count, wide]: [usize; 2]) -> Result<Self> {
        Ok(Self {
            norm: norm(weights.pp("norm"))?,
            first: (0..count)
                .map(|at| nn::linear(WIDTH, wide * WIDTH, weights.pp(at)))
                .collect::<Result<_>>()?,
            second: nn::linear(wide * WIDTH, WIDTH, weights.pp("second"))?,
        })
    }

    fn around(&self, x: &Tensor, middle: impl Fn(&[Tensor]) -> Result<Tensor>) -> Result<Tensor> {
        let normal = normalize(x, &self.norm)?;
        let parts = self.first.iter().map(|part| normal.apply(part)).collect::<Result<Vec<_>>>()?;
        x + middle(&parts)?.apply(&self.second)?
    }
}

fn attend(x: &[Tensor], mask: &Tensor) -> Result<Tensor> {
    let heads = |part: usize| {
        let own = x[part].reshape((SAMPLES, LENGTH, WIDTH / 64, 64))?;
        own.transpose(1, 2)?.contiguous()
    };
    let scores = (heads(0)? / 8.0)?.matmul(&heads(1)?.t()?)?.broadcast_add(mask)?;
    let attended = nn::ops::softmax(&scores, D::Minus1)?.matmul(&heads(2)?)?;
    attended.transpose(1, 2)?.reshape((SAMPLES * LENGTH, WIDTH))
}

fn gpt_small(weights: VarBuilder) -> Result<Loss> {
    let small = nn::Init::Randn { mean: 0.0, stdev: 0.02 };
    let tokens = nn::Embedding::new(weights.get_with_hints((256, WIDTH), "wte", small)?, WIDTH);
    let positions = weights.get_with_hints((LENGTH, WIDTH), "wpe", small)?;
    let layer = |at: usize| {
        Ok([Half::new(weights.pp(2 * at), [3, 1])?, Half::new(weights.pp(2 * at + 1), [1, 4])?])
    };
    let (layers, last) =
        ((0..6).map(layer).collect::<Result<Vec<_>>>()?, norm(weights.pp("last"))?);
    let mask = Tensor::tril2(LENGTH, DType::F32, &Device::Cpu)?.log()?;
    let (inputs, labels) = (ids(SAMPLES * LENGTH, 256.0)?, ids(SAMPLES * LENGTH, 256.0)?);
    Ok(Box::new(move || {
        let mut x = (tokens.forward(&inputs)? + positions.repeat((SAMPLES, 1))?)?;
        for [attention, feed_forward] in &layers {
            x = feed_forward
                .around(&attention.around(&x, |x| attend(x, &mask))?, |x| x[0].gelu())?;
        }
        let logits = normalize(&x, &last)?.matmul(&tokens.embeddings().t()?)?;
        nn::loss::cross_entropy(&logits, &labels)
    }))
}

fn median_ms(loss: Loss, mut optimizer: impl Optimizer, steps: usize) -> Result<f64> {
    let step = |_| {
        let started = Instant::now();
        optimizer.backward_step(&loss()?)?;
        Ok(started.elapsed().as_secs_f64() * 1e3)
    };
    let mut times = (0..=steps).map(step).collect::<Result<Vec<_>>>()?.split_off(1);
    times.sort_by(f64::total_cmp);
    Ok(times[steps / 2])
}

fn main() -> Result<()> {
    let variables = VarMap::new();
    let weights = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    let median = match std::env::args().nth(1).as_deref() {
        // Its SGD has no momentum, which only saves it work.
        Some("mnist-cnn") => {
            median_ms(mnist_cnn(weights)?, nn::SGD::new(variables.all_vars(), 0.01)?, 9)?
        }
        Some("gpt-small") => {
            median_ms(gpt_small(weights)?, nn::AdamW::new_lr(variables.all_vars(), 5e-5)?, 3)?
        }
        _ => bail!("name a workload: mnist-cnn or gpt-small"),
    };
    println!("{median}");
    Ok(())
}
