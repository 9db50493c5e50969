//! A residual network with group norms.

use crate::support::*;
use sternwheel::*;

fn model() -> Program {
    let net = Builder::new();
    let conv = Conv2d::new(6, 3).padding(1);
    let x = net.input("x", &[2, 5, 4]).conv2d("stem", conv);
    let x = net.block(|| x + x.group_norm("block.norm", 3, 1e-5).tanh().conv2d("block.conv", conv));
    let logits = x.mean_over(3).mean_over(2).group_norm("norm", 1, 1e-5).linear("head", 4);
    net.finish(logits.softmax_cross_entropy(net.labels("label")).mean()).unwrap()
}

#[test]
fn it_has_the_gradients_that_pytorch_finds() {
    assert_reference_gradients(&model(), "residual.safetensors", |get| {
        Batch::new().with("x", get("x")).with("label", get("label"))
    });
}

#[test]
fn no_cut_through_a_norm_changes_a_bit() {
    let (program, optimizer) = (model(), Optimizer::adam(0.01));
    let batch = Batch::new().with("x", floats(&[5, 2, 5, 4], 0)).with("label", labels(&[5], 4, 0));
    let (layout, batches) = (strategy().microbatches(2), [batch.clone(), batch]);
    let one = run(&program, &optimizer, &layout, &batches);
    for layout in [
        layout.clone().stages(12).recompute(Recompute::Block),
        layout.clone().cut(["block", "norm"]).schedule(Schedule::ZbH1),
    ] {
        assert!(run(&program, &optimizer, &layout, &batches) == one, "{layout:?}");
    }
    let mut trainer = Trainer::new(&program, &optimizer, &layout).unwrap();
    for group in trainer.predict(&batches[0], "block.norm").unwrap().to_f32().chunks(2 * 5 * 4) {
        assert!((group.iter().map(|x| x * x).sum::<f32>() / 40.0 - 1.0).abs() < 1e-3);
    }
}

#[test]
fn a_cut_at_a_norms_name_is_before_all_of_it() {
    let cut = strategy().cut(["block", "norm"]);
    for layout in [cut.clone(), cut.precision(Precision::BF16)] {
        let listing = model().inspect(&Optimizer::sgd(0.1), &layout).unwrap();
        let norms = listing.ops().iter().filter(|op| op.kind == "layer_norm");
        assert_eq!(Vec::from_iter(norms.map(|op| op.stage)), [1, 2]);
    }
}
