//! A user's own op, against the built-in ops that compute the same.

use crate::support::*;
use sternwheel::*;

/// `x · gain`, along the last axis.
struct Gain {
    /// What its shape rule says in place of the truth.
    claims: Option<Vec<Dim>>,
}

const GAIN: Gain = Gain { claims: None };

impl CustomOp for Gain {
    fn name(&self) -> &str {
        "gain"
    }

    fn shape(&self, inputs: &[&[Dim]]) -> Result<Vec<Dim>, BoxError> {
        match inputs[0].ends_with(inputs[1]) {
            true => Ok(self.claims.clone().unwrap_or(inputs[0].into())),
            false => Err("the widths differ".into()),
        }
    }

    fn forward(&self, inputs: &[Tensor], result: &mut [f32]) -> Result<(), BoxError> {
        let (x, gain) = (inputs[0].as_slice::<f32>(), inputs[1].as_slice::<f32>());
        result.iter_mut().enumerate().for_each(|(at, y)| *y += x[at] * gain[at % gain.len()]);
        if result.iter().all(|y| y.is_finite()) { Ok(()) } else { Err("it overflowed".into()) }
    }

    fn gradient(
        &self,
        input: usize,
        inputs: &[Tensor],
        result: &Tensor,
        upstream: &Tensor,
        gradient: &mut [f32],
    ) -> Result<(), BoxError> {
        assert_eq!([result.shape(), upstream.shape()], [inputs[0].shape(); 2]);
        let other = inputs[1 - input].as_slice::<f32>();
        for (at, upstream) in upstream.as_slice::<f32>().iter().enumerate() {
            gradient[at % gradient.len()] += upstream * other[at % other.len()];
        }
        Ok(())
    }
}

fn model(is_custom: bool) -> Program {
    let net = Builder::new();
    let gain = net.parameter("gain", &[6], Init::Uniform(2.0));
    let top = ["a", "b"].iter().fold(net.input("x", &[6]), |x, name| {
        net.block(|| {
            let x = x.linear(name, 6);
            if is_custom { x.custom(GAIN, &[gain]) } else { x * gain }.tanh()
        })
    });
    net.finish(top.linear("c", 3).softmax_cross_entropy(net.labels("label")).mean()).unwrap()
}

#[test]
fn it_trains_as_the_built_in_op_does_with_the_same_bits_under_any_layout() {
    let (optimizer, batches) = (Optimizer::momentum(0.3, 0.9), [mlp_batch(11, 1), mlp_batch(5, 2)]);
    let base = strategy().microbatches(3);
    let alone = run(&model(true), &optimizer, &base, &batches);
    assert_close(&alone, &run(&model(false), &optimizer, &base, &batches), 1e-6);
    for layout in [
        base.clone().stages(3),
        base.clone().stages(2).schedule(Schedule::ZbV).recompute(Recompute::Block),
        on_paper(base.clone()).stages(2).schedule(Schedule::Auto).plan_for(11, 1),
    ] {
        assert_eq!(run(&model(true), &optimizer, &layout, &batches), alone);
    }
    let narrow =
        run(&model(true), &optimizer, &base.stages(2).precision(Precision::BF16), &batches);
    assert_ne!(narrow, alone);
    assert_close(&narrow, &alone, 0.05);
}

#[test]
fn a_refused_shape_and_a_failure_name_the_op() {
    let build = |op: Gain, width: usize, dtype: DType| {
        let net = Builder::new();
        let gain = net.parameter("gain", &[width], Init::Constant(f32::MAX));
        net.finish(net.input_of("x", dtype, &[2]).custom(op, &[gain]).mean())
    };
    let claiming = |dims: &[Dim]| Gain { claims: Some(dims.into()) };
    for (refused, cause) in [
        (build(GAIN, 3, DType::F32), "gain(x: f32[batch, 2], gain: f32[3]): the widths differ"),
        (build(GAIN, 2, DType::F16), "cast other types first"),
        (build(claiming(&[Dim::Fixed(2)]), 2, DType::F32), "the batch must stay the first axis"),
        (build(claiming(&[Dim::Batch, Dim::Sequence]), 2, DType::F32), "which no input has"),
        (build(claiming(&[Dim::Batch, Dim::Fixed(0)]), 2, DType::F32), "a tensor holds between 1"),
    ] {
        let message = refused.unwrap_err().to_string();
        assert!(message.contains("custom_op.rs") && message.contains(cause), "{message}");
    }
    let program = build(GAIN, 2, DType::F32).unwrap();
    let mut trainer = Trainer::new(&program, &Optimizer::sgd(0.1), &strategy()).unwrap();
    let error = trainer.step(&Batch::new().with("x", Tensor::new(&[1, 2], &[2.0f32; 2]).unwrap()));
    assert_eq!(
        error.unwrap_err().to_string(),
        "step 1, stage 0: gain: it overflowed (in action 0F0)"
    );
}

#[test]
fn in_a_predictor_its_failure_is_no_fault_of_the_batch() {
    let net = Builder::new();
    let y = net.input("x", &[1]).custom(GAIN, &[net.input("gain", &[1])]);
    let huge = Tensor::new(&[1, 1], &[f32::MAX]).unwrap();
    let batch = Batch::new().with("x", huge.clone()).with("gain", huge);
    let error = Predictor::new(y, target::device(), |_| Ok(None)).unwrap().predict(&batch);
    assert!(
        matches!(error, Err(Error::Failed { message, .. }) if message == "gain: it overflowed")
    );
}
