//! Hand-written sections train as the arithmetic says they should.

use crate::scripted::*;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;
use sternwheel_kernels::Tensor;
use sternwheel_runtime::schedule::Schedule::{self, *};
use sternwheel_runtime::schedule::{Pass, Table};
use sternwheel_runtime::{Batch, Layout, Purpose::Train, Source};
use sternwheel_stages::*;

const X: [f32; 6] = [0.5, -1.0, 2.0, 1.5, -0.25, 1.0];

pub fn tripling() -> Batch {
    batch(&X, &X.map(|x| 3.0 * x))
}

pub fn train(sections: usize, layout: Layout, hook: &Hook, steps: usize) -> (Vec<f64>, Vec<f32>) {
    train_as(sections, (layout, &OneFOneB), hook, steps)
}

pub fn train_as(
    sections: usize,
    layout: (Layout, &Schedule),
    hook: &Hook,
    steps: usize,
) -> (Vec<f64>, Vec<f32>) {
    let mut pipeline = start_among(&|| chain(sections, hook), &sgd(0.02), layout, None).unwrap();
    let losses =
        (0..steps).map(|_| pipeline.run(Train, &tripling()).unwrap().sums[0] / 6.0).collect();
    (losses, weights(&mut pipeline))
}

#[test]
fn two_hand_written_sections_follow_plain_gradient_descent() {
    let power = X.iter().map(|&x| f64::from(x * x)).sum::<f64>() / 6.0;
    for replicas in [1, 2] {
        let (losses, weights) = train(2, layout(2, replicas, 3), &well_behaved(), 40);
        let mut w = 1.0f64;
        for loss in losses {
            assert!((loss - power * (w * w - 3.0).powi(2)).abs() < 1e-5);
            w -= 0.02 * power * 2.0 * (w * w - 3.0) * w;
        }
        assert!(weights.iter().all(|&found| (f64::from(found) - w).abs() < 1e-5));
        assert!((w * w - 3.0).abs() < 1e-3);
    }
}

/// Two sections a stage, in a V, with every weight pass postponed to the end.
pub fn postponing_v(stages: usize) -> Schedule {
    let row = |down: usize| {
        let up = 2 * stages - 1 - down;
        let (forward, input, weight) = (Pass::Forward, Pass::InputGradient, Pass::WeightGradient);
        let passes = [
            (forward, down),
            (forward, up),
            (input, up),
            (input, down),
            (weight, up),
            (weight, down),
        ];
        passes
            .into_iter()
            .flat_map(|(pass, section)| (0..6).map(move |m| pass.of(section, m)))
            .collect()
    };
    Custom(Table((0..stages).map(row).collect()).into())
}

#[test]
fn any_table_gives_the_same_bits_also_with_fewer_microbatches_than_stages() {
    for (microbatches, replicas) in [(1, 1), (2, 1), (3, 1), (6, 1), (2, 2)] {
        let schedules = [(4, OneFOneB), (4, GPipe), (2, postponing_v(2))];
        let runs = schedules.map(|(stages, schedule)| {
            train_as(4, (layout(stages, replicas, microbatches), &schedule), &well_behaved(), 3)
        });
        assert!(runs[0].0[2] < runs[0].0[0]);
        assert!(runs[0] == runs[1] && runs[0] == runs[2], "{runs:?}");
    }
}

#[test]
fn only_the_last_microbatch_has_a_gradient_and_the_reduction_waits_for_it() {
    for (stages, schedule) in [(2, OneFOneB), (1, postponing_v(1))] {
        let (layout, sections) = ((layout(stages, 2, 2), &schedule), &|| chain(2, &well_behaved()));
        let mut pipeline = start_among(sections, &sgd(1.0), layout, None).unwrap();
        pipeline.run(Train, &batch(&[0.0, 0.0, 0.0, 1.0], &[0.0, 0.0, 0.0, 3.0])).unwrap();
        assert_eq!(weights(&mut pipeline), [2.0, 2.0]);
        // Each replica scores one sample, so a loss of zero shows that both have these weights.
        assert_eq!(pipeline.run(Train, &batch(&[1.0, 1.0], &[4.0, 4.0])).unwrap().sums, [0.0]);
    }
}

pub struct Repeat(pub Batch, pub usize);

impl Source for Repeat {
    fn next_batch(&mut self) -> Option<&Batch> {
        self.1 = self.1.checked_sub(1)?;
        Some(&self.0)
    }
}

#[test]
fn a_slow_stage_keeps_the_next_steps_messages_for_the_next_step() {
    let expected = train(3, layout(3, 2, 3), &well_behaved(), 5);
    for slow in 0..3 {
        let hook: Hook = Arc::new(move |section, pass, _| {
            std::thread::sleep(Duration::from_millis(
                2 * u64::from(section == slow && pass == 'B'),
            ));
            Ok(())
        });
        let mut pipeline = start(&|| chain(3, &hook), &sgd(0.02), layout(3, 2, 3)).unwrap();
        let mut losses = Vec::new();
        let record = &mut |outcome: sternwheel_runtime::Outcome| {
            losses.push(outcome.sums[0] / 6.0);
            ControlFlow::Continue(())
        };
        pipeline.stream(Train, &mut Repeat(tripling(), 5), record).unwrap();
        assert_eq!((losses, weights(&mut pipeline)), expected);
    }
}

#[test]
fn breaking_off_a_stream_still_reports_every_step_that_ran() {
    let mut pipeline = start(&|| chain(2, &well_behaved()), &sgd(0.02), layout(2, 1, 2)).unwrap();
    let mut reported = 0;
    let stop = &mut |_| {
        reported += 1;
        ControlFlow::Break(())
    };
    pipeline.stream(Train, &mut Repeat(tripling(), usize::MAX), stop).unwrap();
    assert_eq!(pipeline.steps(), reported as u64);
    assert_eq!(weights(&mut pipeline), train(2, layout(2, 1, 2), &well_behaved(), reported).1);
}

/// Sends `a · x` and `b · x`; or receives both, and uses the second only where the target is 1.
struct Fork(Signature);

impl Section for Fork {
    fn signature(&self) -> &Signature {
        &self.0
    }

    fn forward(
        &mut self,
        context: &mut Context,
        microbatch: &Microbatch,
    ) -> Result<(), SectionError> {
        let x: Vec<f32> = microbatch.inputs.iter().flat_map(Tensor::to_f32).collect();
        for (send, weight) in context.sends.iter_mut().zip(&context.weights.values) {
            *send = vector(&[weight.to_f32()[0] * x[0]]);
        }
        if let [first, second, is_used] = x[..] {
            *context.sums = vector(&[first + is_used * second]);
        }
        Ok(())
    }

    fn backward(
        &mut self,
        context: &mut Context,
        microbatch: &Microbatch,
    ) -> Result<(), SectionError> {
        let x: Vec<f32> = microbatch.inputs.iter().flat_map(Tensor::to_f32).collect();
        if let [_, _, is_used] = x[..] {
            context.sends[..1 + is_used as usize].fill(context.seeds.clone());
        }
        for (totals, received) in context.weights.gradients.iter_mut().zip(&microbatch.gradients) {
            totals[0].as_mut_slice::<f32>()[0] += x[0] * received.to_f32().iter().sum::<f32>();
        }
        Ok(())
    }
}

#[test]
fn a_gradient_that_is_not_sent_counts_as_zero() {
    let ports = |receives: &[&str], sends: &[&str]| Ports {
        receives: names(receives),
        sends: names(sends),
    };
    let sections = || -> Vec<Box<dyn Section>> {
        let first = Signature {
            parameters: vec![scalar_parameter("a"), scalar_parameter("b")],
            forward: ports(&["h0"], &["ax", "bx"]),
            backward: ports(&["dax", "dbx"], &[]),
            terms: vec![],
        };
        let (forward, backward) =
            (ports(&["ax", "bx", "target"], &[]), ports(&[], &["dax", "dbx"]));
        vec![
            Box::new(Fork(first)),
            Box::new(Fork(Signature { forward, backward, terms: vec![0], parameters: vec![] })),
        ]
    };
    let mut pipeline = start(&sections, &sgd(1.0), layout(2, 1, 8)).unwrap();
    pipeline.run(Train, &batch(&[1.0; 8], &[0.0, 1.0, 0.0, 1.0, 0.0, 1.0, 0.0, 1.0])).unwrap();
    assert_eq!(weights(&mut pipeline), [0.0, 0.5]);
}
