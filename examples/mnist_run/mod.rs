//! What the three MNIST examples share: their flags, their trunk and their training loop.

use std::ops::ControlFlow;
use sternwheel::{Conv2d, Dataset, Init, Linear, Optimizer, Result, Trainer, Value};

#[derive(Clone, Copy, PartialEq)]
pub enum Setting {
    /// Random weights, and four epochs of the built-in sample.
    Proper,
    /// Paddle's test: every weight 0.01, and five tiny steps on the first test digits.
    PaddleTest,
}

impl Setting {
    /// Also says which of the example's other flags were given.
    pub fn from_args<const N: usize>(others: [&str; N]) -> (Self, [bool; N]) {
        let args: Vec<_> = std::env::args().skip(1).collect();
        let known = [&["--paddle-test"], &others[..]].concat();
        if let Some(unknown) = args.iter().find(|arg| !known.contains(&arg.as_str())) {
            eprintln!("There is no option {unknown}. This example has {}.", known.join(" and "));
            std::process::exit(2);
        }
        let has = |flag: &str| args.iter().any(|arg| arg == flag);
        (if has("--paddle-test") { Self::PaddleTest } else { Self::Proper }, others.map(has))
    }

    pub fn pick<T>(self, proper: T, paddle_test: T) -> T {
        if self == Self::Proper { proper } else { paddle_test }
    }

    /// Convolution, ReLU and pooling.
    pub fn block<'a>(self, x: Value<'a>, name: &str, filters: usize) -> Value<'a> {
        let conv = Conv2d::new(filters, 5).init(self.pick(Init::Kaiming, Init::Constant(0.01)));
        x.conv2d(name, conv).relu().max_pool2d(2, 2)
    }

    /// Ten probabilities.
    pub fn head<'a>(self, x: Value<'a>, name: &str) -> Value<'a> {
        let layer = Linear::new(10).init(self.pick(Init::Xavier, Init::Constant(0.01)));
        x.flatten().linear(name, layer).softmax()
    }

    /// Prints Paddle's five losses one to a line, or trains properly and prints the accuracy.
    pub fn run(self, mut trainer: Trainer, paddle_batch: usize) -> Result<()> {
        eprintln!("Training on {trainer}");
        let (training, test) = Dataset::mnist_sample();
        let batches = self.pick(
            training.batches(64).shuffled(0).epochs(4),
            test.batches(paddle_batch).steps(0..5),
        );
        trainer.train(batches, |step| {
            match self {
                Self::PaddleTest => println!("{}", step.loss),
                Self::Proper if step.number % 50 == 0 => {
                    println!("step {}: loss {:.4}", step.number, step.loss)
                }
                Self::Proper => {}
            }
            ControlFlow::Continue(())
        })?;
        if self == Self::Proper {
            let metrics = trainer.evaluate(test.batches(250))?.metrics;
            metrics.iter().for_each(|(name, value)| println!("test {name}: {value}"));
        }
        Ok(())
    }
}

/// Paddle's schedule: a tenth of the rate at each of four steps.
pub fn decaying(optimizer: impl Fn(f64) -> Optimizer, rate: f64) -> Optimizer {
    let rates = (1..).map(|tenths| rate / 10f64.powi(tenths));
    optimizer(rate).piecewise([300, 600, 800, 900].into_iter().zip(rates))
}
