//! Paddle's `pipeline_mnist.py`: two heads on two stages, with AdamW, clipping and 1F1B.
//!
//!     cargo run --release --example pipeline_mnist -- [--paddle-test] [--amp] [--baseline]

mod mnist_run;

use mnist_run::{Setting, decaying};
use sternwheel::fleet::AmpConfigs;
use sternwheel::{Builder, Optimizer, Result, Schedule, Strategy, Trainer};

fn main() -> Result<()> {
    let (setting, [amp, baseline]) = Setting::from_args(["--amp", "--baseline"]);
    let net = Builder::new();
    let (image, label) = (net.input("x", &[1, 28, 28]), net.labels("label"));
    let (pool1, pool2) = net.on_stage(0, || {
        let pool1 = setting.block(image, "conv1", 20);
        (pool1, setting.block(pool1, "conv2", 50))
    });
    // Both values cross to stage 1, so the gradient of `pool1` has a local and a remote part.
    let loss = net.on_stage(1, || {
        // The two heads sum to 2, so this loss can fall as far as -ln 2.
        let prediction = setting.head(pool2, "fc") + setting.head(pool1, "shortcut");
        net.metric("accuracy", prediction.accuracy(label).mean());
        prediction.cross_entropy(label).mean()
    });

    let optimizer = decaying(Optimizer::adamw, 0.001).clip_norm(1.0);
    let strategy = Strategy::new().microbatches(setting.pick(4, 2)).schedule(Schedule::OneFOneB);
    let strategy = if baseline { strategy.single_process().stages(1) } else { strategy };
    let (optimizer, strategy) = match amp {
        true => {
            let amp = AmpConfigs::default();
            (optimizer.loss_scaling(amp.loss_scaling), strategy.precision(amp.precision))
        }
        false => (optimizer, strategy),
    };
    setting.run(Trainer::new(&net.finish(loss)?, &optimizer, &strategy)?, 4)
}
