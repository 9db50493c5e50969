//! Paddle's `pipeline_mnist_one_device.py`: one head, in a pipeline of a single stage.
//!
//!     cargo run --release --example pipeline_mnist_one_device -- [--paddle-test] [--baseline]

mod mnist_run;

use mnist_run::{Setting, decaying};
use sternwheel::{Builder, Optimizer, Result, Schedule, Strategy, Trainer};

fn main() -> Result<()> {
    let (setting, [baseline]) = Setting::from_args(["--baseline"]);
    let net = Builder::new();
    let (image, label) = (net.input("x", &[1, 28, 28]), net.labels("label"));
    let loss = net.on_stage(0, || {
        let pool1 = setting.block(image, "conv1", 20);
        let prediction = setting.head(setting.block(pool1, "conv2", 50), "fc");
        net.metric("accuracy", prediction.accuracy(label).mean());
        prediction.cross_entropy(label).mean()
    });

    let optimizer = decaying(|rate| Optimizer::momentum(rate, 0.9), setting.pick(0.01, 0.001));
    let strategy = Strategy::new().microbatches(1).schedule(Schedule::GPipe);
    // The baseline has the microbatches of two workers.
    let strategy = if baseline { strategy.single_process().microbatches(2) } else { strategy };
    setting.run(Trainer::new(&net.finish(loss)?, &optimizer, &strategy)?, 2)
}
