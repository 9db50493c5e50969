//! Trains a candle model on two stages, and again with candle alone, and compares the two.
//!
//!     cargo run --release --manifest-path examples/candle/Cargo.toml
//!
//! Under `sternwheel launch --procs 2 --`, each stage is a process.

mod section;

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::{Optimizer as _, VarBuilder, linear};
use section::{Candle, to_candle, variables};
use std::collections::HashMap;
use sternwheel::{BoxError, Dataset, Optimizer, Sections, Strategy, Trainer};

const WIDTH: usize = 64;
const RATE: f64 = 0.05;
const TOLERANCE: f32 = 1e-5;

fn residual(x: &Tensor, weights: VarBuilder) -> Result<Tensor> {
    let inner = x.apply(&linear(WIDTH, 2 * WIDTH, weights.pp("up"))?)?.silu()?;
    x + inner.apply(&linear(2 * WIDTH, WIDTH, weights.pp("down"))?)?
}

fn front(image: &Tensor, weights: VarBuilder) -> Result<Tensor> {
    let x = image.flatten_from(1)?.apply(&linear(784, WIDTH, weights.pp("input"))?)?.tanh()?;
    residual(&x, weights.pp("first"))
}

fn back(hidden: &Tensor, weights: VarBuilder) -> Result<Tensor> {
    residual(hidden, weights.pp("second"))?.apply(&linear(WIDTH, 10, weights.pp("output"))?)
}

fn widest_gap(ours: &Tensor, theirs: &Var) -> Result<f32> {
    (ours - theirs.as_tensor())?.abs()?.max_all()?.to_scalar()
}

fn main() -> std::result::Result<(), BoxError> {
    let first = Candle::new(front, ("x", &[1, 28, 28]), "hidden")?;
    let second = Candle::new(back, ("hidden", &[WIDTH]), "logits")?.classifying("label");
    let inputs = Sections::new().input("x", &[1, 28, 28]).labels("label");
    let program = inputs.section(move || first.clone()).section(move || second.clone()).finish()?;
    let mut trainer =
        Trainer::new(&program, &Optimizer::sgd(RATE), &Strategy::new().microbatches(4))?;

    // Plain candle starts from the same weights, and takes each batch whole.
    let plain: HashMap<_, _> = variables(trainer.weights()?.iter())?;
    let tensors = plain.iter().map(|(name, var)| (name.clone(), var.as_tensor().clone()));
    let weights = VarBuilder::from_tensors(tensors.collect(), DType::F32, &Device::Cpu);
    let mut optimizer = candle_nn::SGD::new(plain.values().cloned().collect(), RATE)?;

    let ((training, test), mut gap) = (Dataset::mnist_sample(), 0.0f32);
    for batch in training.batches(50).shuffled(0).steps(0..60) {
        let batch = batch?;
        let [x, label] =
            ["x", "label"].map(|name| to_candle(batch.get(name).expect("digits have it")));
        let logits = back(&front(&x?, weights.clone())?, weights.clone())?;
        let loss = candle_nn::loss::cross_entropy(&logits, &label?)?;
        optimizer.backward_step(&loss)?;
        gap = gap.max((trainer.step(&batch)?.loss - loss.to_scalar::<f32>()?).abs());
    }
    for (name, tensor) in trainer.weights()?.iter() {
        gap = gap.max(widest_gap(&to_candle(tensor)?, &plain[name])?);
    }

    let loss = trainer.evaluate(test.batches(250))?.loss;
    if trainer.rank() == 0 {
        println!(
            "{trainer}\nheld-out loss {loss:.4}; losses and weights within {gap:.1e} of candle's"
        );
    }
    if gap < TOLERANCE { Ok(()) } else { Err(format!("the gap is over {TOLERANCE}").into()) }
}
