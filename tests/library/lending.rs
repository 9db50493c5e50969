//! Sections that work in lent memory, on any device: bundles, late counts, groups and unused parameters.
//!
//! The model is `y = a · b · x`, with a squared error that each sample weighs by a fraction of its own.

#![allow(unsafe_code, reason = "a framework reaches lent memory through its address")]

use crate::support::*;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use sternwheel::*;

static DRIVER: LazyLock<libloading::Library> =
    // SAFETY: the trainer has loaded it already.
    LazyLock::new(|| unsafe { libloading::Library::new("libcuda.so.1") }.unwrap());

/// Calls a function of the driver whose arguments are all words.
fn call(name: &str, words: [usize; 4]) {
    // SAFETY: each caller gives what that function takes, and spare words are ignored.
    let status = unsafe {
        let function = DRIVER.get::<unsafe extern "C" fn(usize, usize, usize, usize) -> i32>(name);
        function.unwrap()(words[0], words[1], words[2], words[3])
    };
    assert_eq!(status, 0, "{name}");
}

/// Copies on the section's own stream, as a framework's kernels would run.
#[derive(Clone, Copy, Default)]
struct Framework(Option<Place>);

impl Framework {
    fn copy(self, name: &str, to: *mut u8, from: *const u8, bytes: usize) {
        let place = self.0.expect("it has started");
        let Some((gpu, stream)) = place.gpu.zip(place.stream) else {
            // SAFETY: both have that many bytes, and nothing else uses them during an action.
            return unsafe { to.copy_from(from, bytes) };
        };
        let mut context = std::ptr::null_mut::<c_void>();
        call("cuDevicePrimaryCtxRetain", [(&raw mut context).expose_provenance(), gpu, 0, 0]);
        call("cuCtxPushCurrent_v2", [context.addr(), 0, 0, 0]);
        call(name, [to.expose_provenance(), from.expose_provenance(), bytes, stream]);
        call("cuStreamSynchronize", [stream, 0, 0, 0]);
        call("cuCtxPopCurrent_v2", [(&raw mut context).expose_provenance(), 0, 0, 0]);
        call("cuDevicePrimaryCtxRelease_v2", [gpu, 0, 0, 0]);
    }

    fn read(self, lent: &Lent, dtype: DType) -> Vec<f32> {
        assert_eq!(lent.gpu(), self.0.unwrap().gpu);
        let mut copy = Tensor::zeros(dtype, &[lent.bytes() / dtype.size()]);
        self.copy(
            "cuMemcpyDtoHAsync_v2",
            copy.as_mut_bytes().as_mut_ptr(),
            lent.address(),
            lent.bytes(),
        );
        copy.to_f32()
    }

    fn write(self, lent: &Lent, values: &[f32]) {
        assert_eq!(lent.bytes(), size_of_val(values));
        self.copy("cuMemcpyHtoDAsync_v2", lent.address(), values.as_ptr().cast(), lent.bytes());
    }

    fn add(self, action: &mut Backward, name: &str, term: f32) -> Result<()> {
        let total = action.accumulator(name)?.unwrap();
        self.write(&total, &[self.read(&total, DType::F32)[0] + term]);
        action.mark_added(name)
    }
}

/// A batch's first number picks what else happens.
const USES_BIAS: f32 = 1.0;
const ABANDONS: f32 = 2.0;

#[derive(Clone)]
struct Factor {
    is_first: bool,
    dtype: DType,
    framework: Framework,
    running: Arc<AtomicUsize>,
}

impl Section for Factor {
    /// The inputs, each one's slope in the loss, and the batch's first number.
    type Stash = (Vec<f32>, Vec<f32>, f32);

    fn signature(&self) -> Signature {
        // Both use `a`, so the product is `a · (a · x + bias) · b`.
        let tied = Signature::new().parameter_of("a", self.dtype, &[1], Init::Constant(0.5));
        match self.is_first {
            true => tied
                .parameter("bias", &[1], Init::Constant(0.25))
                .receives("rows")
                .sends_bundle("h"),
            false => {
                tied.parameter("b", &[1], Init::Constant(1.5)).receives("h").loss(Count::Reported)
            }
        }
    }

    fn start(&mut self, place: Place) -> Result<(), BoxError> {
        self.framework = Framework(Some(place));
        self.running.fetch_add(1, Relaxed);
        Ok(())
    }

    fn stop(&mut self) {
        self.running.fetch_sub(1, Relaxed);
    }

    fn forward(&mut self, action: &mut Forward) -> Result<Self::Stash, BoxError> {
        let framework = self.framework;
        let weight = |name| action.weight(name).map(|it| framework.read(&it.lend(), it.dtype())[0]);
        let (a, other) = (weight("a")?, weight(if self.is_first { "bias" } else { "b" })?);
        if self.is_first {
            let rows = action.input("rows")?;
            let (width, rows) =
                (rows.len() / rows.shape()[0], framework.read(&rows.lend(), DType::F32));
            let column = |at| Vec::from_iter(rows.chunks(width).map(|row| row[at]));
            let (x, bias) = (column(1), if rows[0] == USES_BIAS { other } else { 0.0 });
            let parts = action.send_bundle("h", b"h, shares", &[4 * x.len(), 0, 4 * x.len()])?;
            framework.write(&parts[0], &Vec::from_iter(x.iter().map(|x| a * x + bias)));
            framework.write(&parts[2], &column(2));
            return Ok((x, Vec::new(), rows[0]));
        }
        let bundle = action.bundle("h")?;
        assert_eq!((&bundle.note[..], bundle.parts[1].bytes()), (&b"h, shares"[..], 0));
        let [h, shares] = [0, 2].map(|at| framework.read(&bundle.parts[at], DType::F32));
        let errors = Vec::from_iter(h.iter().map(|h| a * other * h - 1.0));
        action.report_loss(
            errors.iter().zip(&shares).map(|(error, share)| share * error * error).sum(),
        )?;
        action.report_count(shares.iter().copied().map(f64::from).sum())?;
        Ok((h, errors.iter().zip(&shares).map(|(error, share)| 2.0 * share * error).collect(), 0.0))
    }

    fn backward(
        &mut self,
        action: &mut Backward,
        (inputs, slopes, pick): Self::Stash,
    ) -> Result<(), BoxError> {
        let framework = self.framework;
        let dot =
            |slopes: &[f32]| slopes.iter().zip(&inputs).map(|(slope, x)| slope * x).sum::<f32>();
        if self.is_first {
            let slopes = framework.read(&action.gradient_bundle("h")?.parts[0], DType::F32);
            framework.add(action, "a", dot(&slopes))?;
            if pick == USES_BIAS {
                framework.add(action, "bias", slopes.iter().sum())?;
            }
            if pick == ABANDONS {
                action.abandon_step()?;
            }
            return Ok(());
        }
        let weight = |name| action.weight(name).map(|it| framework.read(&it.lend(), it.dtype())[0]);
        let (a, b, seed) = (weight("a")?, weight("b")?, action.loss_gradient()?);
        framework.add(action, "a", seed * b * dot(&slopes))?;
        framework.add(action, "b", seed * a * dot(&slopes))?;
        let parts = action.send_gradient_bundle("h", b"", &[4 * slopes.len()])?;
        framework
            .write(&parts[0], &Vec::from_iter(slopes.iter().map(|slope| seed * a * b * slope)));
        Ok(())
    }
}

fn program(dtype: DType, running: &Arc<AtomicUsize>) -> Program {
    let section = |is_first| {
        let factor =
            Factor { is_first, dtype, framework: Framework::default(), running: running.clone() };
        move || factor.clone()
    };
    let sections = Sections::new().free_input("rows", DType::F32).on_device().skip_unused();
    sections.section(section(true)).section(section(false)).finish().unwrap()
}

/// Each row has the pick, an input and a share, and then `spare` more numbers.
fn batch(pick: f32, weight: f32, spare: usize) -> Batch {
    let row = |at: usize| {
        [vec![pick, 1.0 - 0.4 * at as f32, weight * (0.1 + at as f32)], vec![0.0; spare]]
    };
    let rows = Vec::from_iter((0..7).flat_map(row).flatten());
    Batch::new().with("rows", Tensor::new(&[7, 1, 3 + spare], &rows).unwrap())
}

/// The pick, and the rate of `b`. The others' is 0.1.
const STEPS: [(f32, f64); 5] =
    [(0.0, 0.2), (USES_BIAS, 0.05), (0.0, 0.05), (0.0, 0.3), (USES_BIAS, 0.1)];
const CLIP: f64 = 0.3;

/// `a`, `b` and the bias after those steps of AdamW, with the losses, on whole batches and in `f64`.
fn expected() -> ([f64; 3], Vec<f64>) {
    let (mut weights, mut moments, mut losses) = ([0.5, 1.5, 0.25], [(0.0, 0.0, 0); 3], Vec::new());
    for (pick, rate) in STEPS {
        let ([a, b, bias], used) = (weights, 2 + usize::from(pick == USES_BIAS));
        let (mut gradient, mut loss, count) =
            ([0.0; 3], 0.0, (0..7).map(|at| 0.1 + f64::from(at)).sum::<f64>());
        for at in (0..7).map(f64::from) {
            let (x, share) = (1.0 - 0.4 * at, (0.1 + at) / count);
            let h = a * x + if used == 3 { bias } else { 0.0 };
            let (error, slopes) = (a * b * h - 1.0, [b * h + a * b * x, a * h, a * b]);
            loss += share * error * error;
            (0..used).for_each(|at| gradient[at] += 2.0 * share * error * slopes[at]);
        }
        let norm = gradient.iter().map(|slope| slope * slope).sum::<f64>().sqrt();
        for at in 0..used {
            let (slope, (mean, square, count)) =
                (gradient[at] * CLIP / norm.max(CLIP), &mut moments[at]);
            (*mean, *square, *count) =
                (0.9 * *mean + 0.1 * slope, 0.999 * *square + 0.001 * slope * slope, *count + 1);
            let step = *mean
                / (1.0 - 0.9f64.powi(*count))
                / ((*square / (1.0 - 0.999f64.powi(*count))).sqrt() + 1e-8);
            let (rate, decay) = if at == 1 { (rate, 0.3) } else { (0.1, 0.01) };
            weights[at] = weights[at] * (1.0 - rate * decay) - rate * step;
        }
        losses.push(loss);
    }
    (weights, losses)
}

#[test]
fn late_counts_groups_and_unused_parameters_follow_the_whole_batch_through_a_checkpoint() {
    let (weights, losses) = expected();
    let layouts = [
        (strategy().stages(1).microbatches(1), DType::F32, 1e-5),
        (strategy().microbatches(3), DType::F32, 1e-5),
        (strategy().replicas(2).microbatches(2).schedule(Schedule::ZbH1), DType::F32, 1e-5),
        (strategy().replicas(3).shard_optimizer(true), DType::F32, 1e-5),
        (strategy().replicas(2), DType::BF16, 2e-2),
    ];
    for (layout, dtype, tolerance) in layouts {
        let (folder, running) = (tempfile::tempdir().unwrap(), Arc::default());
        let optimizer = Optimizer::adamw(0.1).clip_norm(CLIP).loss_scaling(LossScaling::new(8.0));
        let start = || Trainer::new(&program(dtype, &running), &optimizer, &layout).unwrap();
        let (mut trainer, checkpoints) = (start(), Checkpoints::new(folder.path()));
        for (at, (pick, rate)) in STEPS.into_iter().enumerate() {
            if at == 3 {
                trainer.save(&checkpoints).unwrap();
                drop(trainer);
                assert_eq!(running.load(Relaxed), 0);
                trainer = start();
                trainer.resume(&checkpoints).unwrap();
            }
            let group = Optimizer::adamw(rate).weight_decay(0.3);
            trainer.set_groups([(&["b".to_owned()][..], &group)]).unwrap();
            let abandoned = trainer.step(&batch(ABANDONS, 1.0, 0)).unwrap();
            assert!(abandoned.abandoned && abandoned.skipped && trainer.steps() == at as u64);
            let step = trainer.step(&batch(pick, 1.0, at)).unwrap();
            assert!(
                (f64::from(step.loss) - losses[at]).abs() < tolerance,
                "{step:?} under {layout:?}"
            );
            assert_eq!(step.loss_scale, Some(8.0));
        }
        let empty = trainer.step(&batch(USES_BIAS, 0.0, 0)).unwrap();
        assert!(
            empty.skipped && !empty.abandoned && empty.loss.is_nan() && running.load(Relaxed) >= 2
        );
        let found = trainer.weights().unwrap();
        for (name, weight) in ["a", "b", "bias"].into_iter().zip(weights) {
            let found = f64::from(found.get(name).unwrap().to_f32()[0]);
            assert!((found - weight).abs() < tolerance, "`{name}` is {found}, not {weight}");
        }
    }
}

#[test]
fn groups_that_cannot_be_honoured_are_refused() {
    let program = program(DType::F32, &Arc::default());
    let mut trainer = Trainer::new(&program, &Optimizer::adam(0.1), &strategy()).unwrap();
    for (names, optimizer, cause) in [
        (vec!["c"], Optimizer::adam(0.1), "`c` is no trained parameter"),
        (vec!["a", "a"], Optimizer::adam(0.1), "`a` is named twice"),
        (vec!["a"], Optimizer::sgd(0.1), "`a` keeps the state that adam started it with"),
        (vec!["a"], Optimizer::adam(0.1).warm_up(3), "only a constant rate"),
    ] {
        let names = Vec::from_iter(names.into_iter().map(String::from));
        let refusal = trainer.set_groups([(&names[..], &optimizer)]).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

/// Counts its microbatches in a buffer.
struct Counter;

impl Section for Counter {
    type Stash = ();

    fn signature(&self) -> Signature {
        let zero = Init::Constant(0.0);
        Signature::new()
            .parameter("w", &[1], zero)
            .buffer("calls", &[1], zero)
            .receives("x")
            .loss(Count::Samples)
    }

    fn forward(&mut self, action: &mut Forward) -> Result<(), BoxError> {
        assert!(action.buffer("w").is_err() && action.abandon_step().is_err());
        action.buffer("calls")?[0] += 1.0;
        Ok(action.report_loss(1.0)?)
    }

    fn backward(&mut self, action: &mut Backward, (): ()) -> Result<(), BoxError> {
        Ok(action.finish_with("w")?)
    }
}

#[test]
fn a_buffer_is_saved_and_a_trainer_may_go_back_to_a_folder_of_its_own() {
    let program = Sections::new().input("x", &[]).section(|| Counter).finish().unwrap();
    let layout = strategy().device(Device::Cpu).microbatches(2);
    let mut trainer = Trainer::new(&program, &Optimizer::adamw(0.1), &layout).unwrap();
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    for at in [0, 1, 0] {
        trainer.step(&Batch::new().with("x", floats(&[4], 0))).unwrap();
        trainer.save(&Checkpoints::new(folders[at].path())).unwrap();
    }
    drop(trainer);
    assert_eq!(
        Checkpoint::open(folders[0].path()).unwrap().weight("calls").unwrap().to_f32(),
        [6.0]
    );
}
