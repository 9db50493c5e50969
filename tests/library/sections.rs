//! Sections of the caller's, against the program of ops that computes the same.

use crate::support::*;
use sternwheel::*;

const WIDTH: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Manner {
    Whole,
    Split,
    InParts,
    SendsTwice,
    FlattensItsWeight,
    ForgetsToSend,
    ForgetsToReport,
    ForgetsTheGradient,
    ForgetsItsWeight,
    MisshapesTheGradient,
    AsksForAStranger,
    ReadsWhatItFinishedWith,
}

/// `tanh((sum of the inputs) · weightᵀ)`. The last also has a squared error.
#[derive(Clone, Copy)]
struct Dense {
    inputs: &'static [&'static str],
    weight: &'static str,
    output: &'static str,
    manner: Manner,
}

impl Dense {
    fn is_last(&self) -> bool {
        self.output == "fit"
    }
}

/// Each row of `left` with each row of a square, or with each column.
fn multiply(left: &[f32], square: &[f32], strides: [usize; 2]) -> Vec<f32> {
    let dot = |row: &[f32], at| {
        (0..WIDTH).map(|k| row[k] * square[at * strides[0] + k * strides[1]]).sum()
    };
    left.chunks(WIDTH).flat_map(|row| (0..WIDTH).map(move |at| dot(row, at))).collect()
}

fn rows(values: &[f32]) -> Tensor {
    Tensor::new(&[values.len() / WIDTH, WIDTH], values).unwrap()
}

impl Section for Dense {
    /// The sum of the inputs, and the output or later the product's gradient.
    type Stash = [Vec<f32>; 2];

    fn signature(&self) -> Signature {
        let own =
            Signature::new().parameter(self.weight, &[WIDTH; 2], Init::Xavier).sends(self.output);
        let own = self.inputs.iter().fold(own, |signature, name| signature.receives(name));
        if self.is_last() {
            own.target("y").loss(Count::Samples).metric("size", Count::Samples)
        } else {
            own
        }
    }

    fn forward(&mut self, action: &mut Forward) -> Result<Self::Stash, BoxError> {
        let mut x = action.input(self.inputs[0])?.to_f32();
        for name in &self.inputs[1..] {
            x.iter_mut().zip(action.input(name)?.to_f32()).for_each(|(x, more)| *x += more);
        }
        let weight = action.weight(if self.manner == Manner::AsksForAStranger {
            "v"
        } else {
            self.weight
        })?;
        let y =
            Vec::from_iter(multiply(&x, weight.as_slice(), [WIDTH, 1]).into_iter().map(f32::tanh));
        if action.is_wanted(self.output) && self.manner != Manner::ForgetsToSend {
            action.send(self.output, rows(&y))?;
        }
        if self.manner == Manner::SendsTwice {
            action.send(self.output, rows(&y))?;
        }
        if self.is_last() && self.manner != Manner::ForgetsToReport {
            let errors =
                y.iter().zip(action.input("y")?.to_f32()).map(|(y, target)| (y - target).powi(2));
            action.report_loss(errors.sum::<f32>() / WIDTH as f32)?;
            action.report_metric("size", y.len() as f32)?;
        }
        Ok([x, y])
    }

    fn backward(&mut self, action: &mut Backward, stash: Self::Stash) -> Result<(), BoxError> {
        let stash = self.send_back(action, stash)?;
        self.backward_weights(action, stash)
    }

    fn backward_input(
        &mut self,
        action: &mut Backward,
        stash: Self::Stash,
    ) -> Result<Option<Self::Stash>, BoxError> {
        match self.manner {
            Manner::Split => self.send_back(action, stash).map(Some),
            _ => self.backward(action, stash).map(|()| None),
        }
    }

    fn backward_weights(
        &mut self,
        action: &mut Backward,
        [x, slopes]: Self::Stash,
    ) -> Result<(), BoxError> {
        if self.manner == Manner::ForgetsItsWeight || !action.is_trained(self.weight)? {
            return Ok(());
        }
        for (x, slopes) in x.chunks(WIDTH).zip(slopes.chunks(WIDTH)) {
            let outer = slopes.iter().flat_map(|slope| x.iter().map(move |x| slope * x));
            let outer = rows(&Vec::from_iter(outer));
            match self.manner {
                // Half of each row, twice.
                Manner::InParts => {
                    let halves = Vec::from_iter(outer.to_f32().iter().map(|x| x / 2.0)).repeat(2);
                    let numbers = [0, 1, 2, 3].repeat(2);
                    action.add_gradient(self.weight, Gradient::Rows(&numbers, &rows(&halves)))?
                }
                Manner::FlattensItsWeight => action.add_gradient(self.weight, &floats(&[16], 0))?,
                _ => action.add_gradient(self.weight, &outer)?,
            }
        }
        action.finish_with(self.weight)?;
        if self.manner == Manner::ReadsWhatItFinishedWith {
            action.weight(self.weight)?;
        }
        Ok(())
    }
}

impl Dense {
    fn send_back(
        &self,
        action: &mut Backward,
        [x, y]: [Vec<f32>; 2],
    ) -> Result<[Vec<f32>; 2], BoxError> {
        let upstream = if self.is_last() {
            let factor = action.loss_gradient()? * 2.0 / WIDTH as f32;
            y.iter()
                .zip(action.input("y")?.to_f32())
                .map(|(y, target)| factor * (y - target))
                .collect()
        } else {
            action.gradient(self.output)?.to_f32()
        };
        let slopes =
            Vec::from_iter(y.iter().zip(upstream).map(|(y, upstream)| upstream * (1.0 - y * y)));
        let of_x = multiply(&slopes, action.weight(self.weight)?.as_slice(), [1, WIDTH]);
        for name in self.inputs {
            match self.manner {
                _ if !action.is_wanted(name) => {}
                Manner::ForgetsTheGradient => {}
                Manner::MisshapesTheGradient => action.send_gradient(name, floats(&[3], 0))?,
                Manner::InParts => {
                    for share in [0.25, 0.75] {
                        let part = Vec::from_iter(of_x.iter().map(|x| share * x));
                        action.send_gradient(name, rows(&part))?;
                    }
                }
                _ => action.send_gradient(name, rows(&of_x))?,
            }
        }
        Ok([x, slopes])
    }
}

/// With a value that two sections receive, and a weight that two share.
fn own_sections(manner: Manner) -> Program {
    let layers: [(&[_], _, _); 4] = [
        (&["x"], "a", "h1"),
        (&["h1"], "b", "h2"),
        (&["h2"], "c", "h3"),
        (&["h3", "h1"], "b", "fit"),
    ];
    let inputs = Sections::seeded(3).input("x", &[WIDTH]).input("y", &[WIDTH]);
    let add = |sections: Sections, (inputs, weight, output)| {
        sections.section(move || Dense { inputs, weight, output, manner })
    };
    layers.into_iter().fold(inputs, add).finish().unwrap()
}

pub fn split_sections() -> Program {
    own_sections(Manner::Split)
}

fn same_in_ops() -> Program {
    let net = Builder::seeded(3);
    let [a, b, c] = ["a", "b", "c"].map(|name| net.parameter(name, &[WIDTH; 2], Init::Xavier));
    let h1 = net.input("x", &[WIDTH]).linear_with(a, None).tanh().named("h1");
    let h3 = h1.linear_with(b, None).tanh().linear_with(c, None).tanh();
    let fit = (h3 + h1).linear_with(b, None).tanh().named("fit");
    net.finish(fit.squared_error(net.input("y", &[WIDTH])).mean()).unwrap()
}

pub fn batches() -> [Batch; 3] {
    [13, 1, 8].map(|samples| {
        let [x, y] = [0, 100].map(|seed| floats(&[samples, WIDTH], seed + samples as u64));
        Batch::new().with("x", x).with("y", y)
    })
}

pub fn on_cpu() -> Strategy {
    strategy().device(Device::Cpu).microbatches(5)
}

#[test]
fn they_get_what_a_program_of_ops_gets() {
    let momentum = || Optimizer::momentum(0.5, 0.9);
    for (optimizer, layout, tolerance) in [
        (momentum(), on_cpu(), 1e-6),
        (Optimizer::adamw(0.01).clip_norm(0.1), on_cpu().replicas(2).shard_optimizer(true), 1e-6),
        (momentum().freeze(["a", "b"]), on_cpu().replicas(3), 1e-6),
        (
            momentum().loss_scaling(LossScaling::new(1024.0)),
            on_cpu().replicas(2).fp16_allreduce(),
            1e-3,
        ),
    ] {
        let expected = run(&same_in_ops(), &optimizer, &layout, &batches());
        for manner in [Manner::Whole, Manner::InParts] {
            let found = run(&own_sections(manner), &optimizer, &layout, &batches());
            assert_close(&found, &expected, tolerance);
        }
    }
}

#[test]
fn any_stages_and_schedule_give_the_same_bits_whether_or_not_they_split() {
    let optimizer = Optimizer::adam(0.05).clip_norm(0.2);
    for base in [on_cpu(), on_cpu().replicas(2)] {
        let expected = run(&own_sections(Manner::Whole), &optimizer, &base, &batches());
        for (schedule, depth) in SCHEDULES {
            for (stages, manner) in (1..=4 / depth)
                .flat_map(|stages| [(stages, Manner::Whole), (stages, Manner::Split)])
            {
                let layout = base.clone().stages(stages).schedule(schedule);
                assert_eq!(
                    run(&own_sections(manner), &optimizer, &layout, &batches()),
                    expected,
                    "{layout:?}"
                );
            }
        }
    }
}

#[test]
fn they_resume_under_another_layout_and_predict_without_their_target() {
    let (program, optimizer, batches) = (split_sections(), Optimizer::adam(0.05), batches());
    let folder = tempfile::tempdir().unwrap();
    let mut first = Trainer::new(&program, &optimizer, &on_cpu()).unwrap();
    let in_a_v = Trainer::new(&program, &optimizer, &on_cpu().schedule(Schedule::ZbV)).unwrap();
    assert!(
        first.to_string().starts_with("4 stages") && in_a_v.to_string().starts_with("2 stages")
    );
    assert_eq!(first.step(&batches[0]).unwrap().metrics.get("size"), Some(WIDTH as f64));
    first.save(&Checkpoints::new(folder.path())).unwrap();
    first.finish_saving().unwrap();

    let [mut second, mut in_ops] = [program, same_in_ops()].map(|program| {
        let mut trainer = Trainer::new(&program, &optimizer, &on_cpu().stages(3)).unwrap();
        trainer.load(folder.path()).map(|_| trainer).unwrap()
    });
    let unlabelled = Batch::new().with("x", batches[0].get("x").unwrap().clone());
    for name in ["h1", "fit"] {
        let [found, expected] =
            [&mut second, &mut in_ops].map(|trainer| trainer.predict(&unlabelled, name).unwrap());
        assert_eq!(found.shape(), [13, WIDTH]);
        assert!(
            found
                .to_f32()
                .iter()
                .zip(expected.to_f32())
                .all(|(found, expected)| (found - expected).abs() < 1e-6)
        );
    }
    assert_eq!(
        second.predict(&Batch::new(), "fit").unwrap_err().to_string(),
        "the batch has no `x`"
    );
    let [went_on, resumed] = [first, second]
        .map(|mut trainer| (trainer.step(&batches[2]).unwrap().loss, trainer.weights()));
    assert_eq!(went_on, resumed);
}

#[test]
fn a_mistake_in_an_action_ends_the_job_with_its_place() {
    for (manner, message) in [
        (Manner::ForgetsToSend, "`h1` was not sent (in action 0F0)"),
        (Manner::SendsTwice, "`h1` is sent twice (in action 0F0)"),
        (
            Manner::FlattensItsWeight,
            "the gradient of `b` is f32[16], not floats of [4, 4] (in action 3B0)",
        ),
        (Manner::ForgetsToReport, "`loss` was not reported (in action 3F0)"),
        (Manner::ForgetsTheGradient, "the gradient of `h3` was not sent (in action 3B0)"),
        (
            Manner::MisshapesTheGradient,
            "`h3` is f32[3, 4], but its gradient is f32[3] (in action 3B0)",
        ),
        (
            Manner::ForgetsItsWeight,
            "`b` got no gradient; if it has none, say so with `finish_with` (in action 3B0)",
        ),
        (Manner::AsksForAStranger, "the signature has no parameter `v` (in action 0F0)"),
        (Manner::ReadsWhatItFinishedWith, "`b` has been finished with (in action 3B0)"),
    ] {
        let mut trainer =
            Trainer::new(&own_sections(manner), &Optimizer::sgd(0.1), &on_cpu().stages(1)).unwrap();
        assert_eq!(
            trainer.step(&batches()[0]).unwrap_err().to_string(),
            format!("step 1, stage 0: {message}")
        );
    }
}

/// Scales `x`, and sends a mask of the labels beside it.
struct Scale;

impl Section for Scale {
    type Stash = ();

    fn signature(&self) -> Signature {
        let own = Signature::new().parameter("w", &[1], Init::Constant(1.0));
        own.receives("x").receives("label").sends("y").sends("scalar").sends_detached("is_scored")
    }

    fn forward(&mut self, action: &mut Forward) -> Result<(), BoxError> {
        let (mut y, w) = (action.input("x")?.clone(), action.weight("w")?.to_f32()[0]);
        y.as_mut_slice::<f32>().iter_mut().for_each(|y| *y *= w);
        let mut mask = action.input("label")?.clone();
        mask.as_mut_slice::<i64>()
            .iter_mut()
            .for_each(|label| *label = (*label != Batch::MASKED).into());
        action.send("y", y)?;
        action.send("scalar", Tensor::new(&[], &[w])?)?;
        Ok(action.send("is_scored", mask)?)
    }

    fn backward(&mut self, action: &mut Backward, (): ()) -> Result<(), BoxError> {
        assert!(action.gradient("is_scored").is_err());
        let pairs = action.input("x")?.to_f32().into_iter().zip(action.gradient("y")?.to_f32());
        let slope: f32 = pairs.map(|(x, upstream)| x * upstream).sum();
        Ok(action.add_gradient("w", &Tensor::new(&[1], &[slope])?)?)
    }
}

/// The mean of `y` over the scored positions.
struct MaskedMean;

impl Section for MaskedMean {
    type Stash = ();

    fn signature(&self) -> Signature {
        Signature::new().receives("y").receives("is_scored").loss(Count::Labels("label".into()))
    }

    fn forward(&mut self, action: &mut Forward) -> Result<(), BoxError> {
        let pairs =
            action.input("y")?.to_f32().into_iter().zip(action.input("is_scored")?.to_f32());
        Ok(action.report_loss(pairs.map(|(y, mask)| y * mask).sum())?)
    }

    fn backward(&mut self, action: &mut Backward, (): ()) -> Result<(), BoxError> {
        assert!(!action.is_wanted("is_scored"));
        let (mut slopes, each) =
            (action.input("is_scored")?.cast(DType::F32), action.loss_gradient()?);
        slopes.as_mut_slice::<f32>().iter_mut().for_each(|slope| *slope *= each);
        Ok(action.send_gradient("y", slopes)?)
    }
}

#[test]
fn every_scored_label_weighs_the_same_and_a_detached_value_has_no_gradient() {
    let inputs = Sections::new().sequence("x", DType::F32, &[]).sequence("label", DType::I64, &[]);
    let program = inputs.section(|| Scale).section(|| MaskedMean).finish().unwrap();
    // The samples have three, none and one scored positions, whose `x` have a mean of 4.
    let x = Tensor::new(&[3, 3], &[1.0f32, 2.0, 3.0, 9.0, 9.0, 9.0, 10.0, 9.0, 9.0]).unwrap();
    let label = [0, 0, 0, 1, 1, 1, 0, 1, 1].map(|is_masked| is_masked * Batch::MASKED);
    let batch = Batch::new().with("x", x).with("label", Tensor::new(&[3, 3], &label).unwrap());
    let with_lengths = batch.clone().with_lengths([3, 1, 2]);
    for layout in [on_cpu().stages(1).microbatches(1), on_cpu(), on_cpu().replicas(2)] {
        for batch in [&batch, &with_lengths] {
            let mut trainer = Trainer::new(&program, &Optimizer::sgd(0.125), &layout).unwrap();
            let refusal = trainer.predict(batch, "scalar").unwrap_err().to_string();
            assert!(refusal.ends_with("first axis must be the samples"), "{refusal}");
            let step = trainer.step(batch).unwrap();
            assert_eq!((step.loss, step.tokens), (4.0, Some(4)));
            assert_eq!(trainer.weights().unwrap().get("w").unwrap().to_f32(), [0.5]);
        }
    }
}

struct Declares(Signature);

impl Section for Declares {
    type Stash = ();

    fn signature(&self) -> Signature {
        self.0.clone()
    }

    fn forward(&mut self, _: &mut Forward) -> Result<(), BoxError> {
        unreachable!("it is refused first")
    }

    fn backward(&mut self, _: &mut Backward, (): ()) -> Result<(), BoxError> {
        unreachable!("it is refused first")
    }
}

#[test]
fn signatures_that_do_not_fit_and_settings_that_need_ops_are_refused() {
    let (first, last) = (
        || Signature::new().receives("x").parameter("w", &[2], Init::Xavier).sends("h"),
        || Signature::new().loss(Count::Samples),
    );
    for (second, cause) in [
        (Signature::new(), "no section reports a loss"),
        (last().receives("g"), "section 1: it receives `g`, which is no input"),
        (last().receives("h").receives("h"), "`h` is listed twice"),
        (last().target("h"), "its target `h` is not an input"),
        (last().sends("x"), "the name `x` is already taken"),
        (last().sends("a@b"), "cannot be a name"),
        (last().parameter("w", &[3], Init::Xavier), "`w` is [3] from Xavier, but [2] from Xavier"),
        (last().parameter("v", &[0], Init::Xavier), "a tensor holds between 1"),
        (
            last().metric("m", Count::Labels("x".into())),
            "it counts `x`, which is not an `i64` input",
        ),
    ] {
        let sections = Sections::new().input("x", &[2]).section(move || Declares(first()));
        let message =
            sections.section(move || Declares(second.clone())).finish().unwrap_err().to_string();
        assert!(message.contains("sections.rs") && message.contains(cause), "{message}");
    }
    for (layout, setting) in [
        (on_cpu().stages(5), "stages: `1f1b` on 5 stages needs 5 sections, but there are 4"),
        (on_cpu().cut(["h2"]), "cut"),
        (on_cpu().recompute(Recompute::Block), "recompute"),
        (on_cpu().precision(Precision::BF16), "precision"),
        (on_cpu().schedule(Schedule::Auto), "schedule"),
        (on_cpu().device(Device::Cuda), "device"),
    ] {
        let message =
            Trainer::new(&split_sections(), &Optimizer::sgd(0.1), &layout).unwrap_err().to_string();
        assert!(message.starts_with(setting), "{message}");
    }
    assert!(split_sections().inspect(&Optimizer::sgd(0.1), &on_cpu()).is_err());
}
