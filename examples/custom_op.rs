//! An op of one's own inside a program: the snake activation, `x + sin²(a·x) / a`, with a learned `a`
//! for each feature. It fits a wave, and then predicts it.
//!
//!     cargo run --release --example custom_op

use sternwheel::{
    Batch, BoxError, Builder, CustomOp, Dim, Init, Optimizer, Strategy, Tensor, Trainer,
};

struct Snake;

/// Each element of `x`, with its feature's `a`.
fn pairs(inputs: &[Tensor]) -> impl Iterator<Item = (f32, f32)> {
    let [x, a] = [0, 1].map(|input| inputs[input].as_slice::<f32>().iter().copied());
    x.zip(a.cycle())
}

impl CustomOp for Snake {
    fn name(&self) -> &str {
        "snake"
    }

    fn shape(&self, inputs: &[&[Dim]]) -> Result<Vec<Dim>, BoxError> {
        match inputs {
            [x @ [.., features], [each]] if features == each => Ok(x.to_vec()),
            _ => Err("it takes a value, and one `a` for each place along its last axis".into()),
        }
    }

    fn forward(&self, inputs: &[Tensor], result: &mut [f32]) -> Result<(), BoxError> {
        for (y, (x, a)) in result.iter_mut().zip(pairs(inputs)) {
            *y = x + (a * x).sin().powi(2) / a;
        }
        Ok(())
    }

    fn gradient(
        &self,
        input: usize,
        inputs: &[Tensor],
        _result: &Tensor,
        upstream: &Tensor,
        gradient: &mut [f32],
    ) -> Result<(), BoxError> {
        for (at, ((x, a), upstream)) in pairs(inputs).zip(upstream.as_slice::<f32>()).enumerate() {
            let slope = match input {
                0 => 1.0 + (2.0 * a * x).sin(),
                _ => x * (2.0 * a * x).sin() / a - ((a * x).sin() / a).powi(2),
            };
            // Every sample adds to the same `a`.
            gradient[at % gradient.len()] += upstream * slope;
        }
        Ok(())
    }
}

fn main() -> sternwheel::Result<()> {
    let net = Builder::new();
    let a = net.parameter("a", &[32], Init::Constant(2.0));
    let fit = net.input("x", &[1]).linear("hidden", 32).custom(Snake, &[a]).linear("fit", 1);
    let program = net.finish(fit.squared_error(net.input("y", &[1])).mean())?;
    let mut trainer = Trainer::new(&program, &Optimizer::adam(0.02), &Strategy::new().stages(2))?;

    let x = Vec::from_iter((0..64).map(|at| at as f32 / 10.0 - 3.2));
    let y = Vec::from_iter(x.iter().map(|x| (2.0 * x).sin()));
    let batch =
        Batch::new().with("x", Tensor::new(&[64, 1], &x)?).with("y", Tensor::new(&[64, 1], &y)?);
    for _ in 0..200 {
        trainer.step(&batch)?;
    }
    let found =
        trainer.predict(&Batch::new().with("x", Tensor::new(&[1, 1], &[0.5f32])?), "fit")?;
    println!("sin(1) is about {:.2}", found.to_f32()[0]);
    Ok(())
}
