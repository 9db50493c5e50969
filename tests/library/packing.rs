//! Samples of uneven lengths with no padding, and a head that several stages share.

use crate::support::*;
use sternwheel::*;

const LENGTHS: [&[usize]; 3] = [&[9, 1, 4, 2, 9, 3, 7], &[2, 12, 5], &[3, 1, 2, 3, 1, 2]];

fn model(classes: usize, is_tied: bool) -> Program {
    let net = Builder::new();
    let [ids, next] = ["ids", "next"].map(|name| net.sequence(name, DType::I64, &[]));
    let table = net.parameter("table", &[classes, 6], Init::Normal(0.5));
    let x = ids.embedding_with(table).dropout(0.1);
    let x = net.block(|| {
        let joined = x.layer_norm("norm", 1e-5).linear("joined", 18).rotary(&[1.0, 0.3, 0.1]);
        x + joined.causal_attention(Attention::new(1).dropout(0.2)).linear("out", 6)
    });
    let head =
        if is_tied { table } else { net.parameter("head", &[classes, 6], Init::Normal(0.5)) };
    net.finish(x.layer_norm("last", 1e-5).linear_cross_entropy(head, next)).unwrap()
}

fn padded(lengths: &[usize], classes: usize) -> Batch {
    let shape = [lengths.len(), *lengths.iter().max().unwrap()];
    let [ids, mut next] = [0, 1].map(|seed| labels(&shape, classes as i64, seed));
    for (row, &len) in next.as_mut_slice().chunks_mut(shape[1]).zip(lengths) {
        row[len..].fill(Batch::MASKED);
    }
    Batch::new().with("ids", ids).with("next", next)
}

fn uneven(classes: usize) -> [Batch; 3] {
    LENGTHS.map(|lengths| padded(lengths, classes).with_lengths(lengths))
}

#[test]
fn samples_end_to_end_give_the_result_of_padding_with_its_dropout() {
    let (program, optimizer) = (model(19, true), Optimizer::sgd(0.1));
    let expected =
        run(&program, &optimizer, &strategy(), &LENGTHS.map(|lengths| padded(lengths, 19)));
    for layout in [
        strategy().microbatches(1),
        strategy().microbatches(3).replicas(2),
        strategy().microbatch_size(2),
        strategy().replicas(4),
    ] {
        assert_close(&run(&program, &optimizer, &layout, &uneven(19)), &expected, 1e-5);
    }
    let layout = strategy().microbatches(3);
    let one = run(&program, &optimizer, &layout, &uneven(19));
    for (schedule, _) in SCHEDULES {
        let staged = layout.clone().stages(2).schedule(schedule).recompute(Recompute::Block);
        assert!(one == run(&program, &optimizer, &staged, &uneven(19)));
    }
}

#[test]
fn a_head_that_stages_share_keeps_its_bits() {
    let (classes, adamw) = (17_000, Optimizer::adamw(0.01).clip_norm(0.5));
    let body = ["table", "norm", "joined", "out", "last"];
    for (is_tied, optimizer, precision) in [
        (true, adamw.clone(), Precision::F32),
        (false, adamw.clone(), Precision::BF16Mixed),
        (true, adamw.clone(), Precision::BF16),
        (true, adamw.clone().freeze(["table"]), Precision::F32),
        (false, adamw.clone().freeze(body), Precision::F32),
    ] {
        let (program, layout) =
            (model(classes, is_tied), strategy().microbatches(3).precision(precision));
        let (batches, on_gpu) =
            (uneven(classes), std::env::var_os("STERNWHEEL_TEST_DEVICE").is_some());
        let limited = program
            .inspect(
                &optimizer,
                &on_paper(layout.clone()).stages(3).memory_limit_gib(1.0).plan_for(8, 8),
            )
            .unwrap();
        assert_eq!(limited.ops().iter().filter(|op| op.kind == "linear_cross_entropy").count(), 1);
        let whole = run(&program, &optimizer, &layout, &batches);
        for layout in [
            layout.clone().stages(3),
            layout.stages(2).schedule(Schedule::ZbV).recompute(Recompute::Block),
        ] {
            let listing = program.inspect(&optimizer, &layout).unwrap();
            let goes_back =
                |op: &Op| op.kind == "linear_cross_entropy" && op.role == Role::InputGradient;
            assert!(listing.ops().iter().any(goes_back));
            let divided = run(&program, &optimizer, &layout, &batches);
            if on_gpu {
                assert!(
                    divided
                        .losses
                        .iter()
                        .zip(&whole.losses)
                        .all(|(one, other)| (one - other).abs() < 1e-2)
                );
            } else {
                assert!(divided == whole, "{precision:?}");
            }
        }
    }
}
