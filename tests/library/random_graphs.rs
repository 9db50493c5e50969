//! The first promise: with the same microbatches and replicas, the layout changes no bit.

use crate::support::*;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sternwheel::*;

const CLASSES: usize = 4;
const PRECISIONS: [Precision; 5] =
    [Precision::F32, Precision::F16Mixed, Precision::BF16Mixed, Precision::F16, Precision::BF16];

fn pick<T: Copy>(rng: &mut ChaCha8Rng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}

/// A graph of values `[batch, width]`. Each op reads the latest value and often an older one, so
/// values skip stages and have several readers. Two weights are tied across all their uses.
struct Graph<'a> {
    net: &'a Builder,
    rng: ChaCha8Rng,
    width: usize,
    values: Vec<Value<'a>>,
    tied: [Option<Value<'a>>; 2],
    pair: Value<'a>,
}

impl<'a> Graph<'a> {
    fn tied(&mut self, index: usize, shape: &[usize]) -> Value<'a> {
        *self.tied[index]
            .get_or_insert_with(|| self.net.parameter(&format!("tied{index}"), shape, Init::Xavier))
    }

    fn grow(&mut self) {
        let (x, older) = (*self.values.last().unwrap(), pick(&mut self.rng, &self.values));
        let (name, width) = (format!("v{}", self.values.len()), self.width);
        let (layer, side) = (format!("{name}.layer"), width.isqrt());
        let square = |value: Value<'a>| value.reshape(&[side, side]);
        let value = match self.rng.random_range(0..16) {
            0 => x.linear(&layer, width).tanh(),
            1 => x.linear(&layer, width).relu() + older,
            2 => x.linear_with(self.tied(0, &[width, width]), None).tanh(),
            3 => x.matmul(self.tied(0, &[width, width]).transpose(0, 1)),
            4 => x - self.tied(1, &[width]),
            5 => x.sigmoid() * older,
            6 => x + x * 0.5 + older,
            7 => x.concat(1, &[older]).slice(1, 3..3 + width),
            8 => square(x).transpose(1, 2).flatten(),
            9 => square(x).softmax().matmul(square(older)).flatten(),
            10 => x.cast(DType::F16).tanh().cast(DType::F32),
            11 => x - older.mean_over(1).reshape(&[1]),
            14 => x + self.pair.embedding(&layer, CLASSES + 3, width).mean_over(1),
            15 => {
                x * self.pair.slice(1, 0..1).embedding_with(self.tied(0, &[width, width])).flatten()
            }
            12 => x
                .reshape(&[1, side, side])
                .conv2d(&layer, Conv2d::new(4, 3).padding(1))
                .relu()
                .max_pool2d(2, 2)
                .flatten(),
            _ => x
                .reshape(&[1, side, side])
                .conv2d(&layer, Conv2d::new(16, 2).stride(2))
                .avg_pool2d(2, 2)
                .flatten(),
        };
        self.values.push(value.named(&name));
    }
}

fn random_program(rng: &mut ChaCha8Rng, width: usize) -> Program {
    let net = &Builder::seeded(rng.random());
    let (x, pair) = (net.input("x", &[width]), net.input_of("pair", DType::I64, &[2]));
    let guards = pick(rng, &[0, 0, 2, 3]);
    let guarded = |stage: usize, build: &mut dyn FnMut()| {
        if guards > 0 { net.on_stage(stage, build) } else { build() }
    };
    let (count, mut labels, mut loss) = (rng.random_range(3..10), None, None);
    let mut graph = Graph {
        net,
        rng: ChaCha8Rng::from_rng(rng),
        width,
        values: Vec::new(),
        tied: [None; 2],
        pair,
    };
    guarded(0, &mut || {
        // An integer value that is made on the first stage and read on the last.
        labels = Some(pair.slice(1, 1..2).reshape(&[]));
        graph.values.push(x.linear("first", width));
    });
    for index in 0..count {
        guarded(index * guards / count, &mut || net.block(|| graph.grow()));
    }
    // A second loss, on an early stage.
    let mut penalty = None;
    guarded(0, &mut || penalty = Some(graph.values[1].squared_error(x).mean() * 0.1));
    guarded(guards.saturating_sub(1), &mut || {
        let logits = graph.values[count].linear("last", CLASSES);
        net.metric("accuracy", logits.accuracy(labels.unwrap()).mean());
        loss = Some(logits.softmax_cross_entropy(labels.unwrap()).mean());
    });
    net.finish(loss.unwrap() + penalty.unwrap()).unwrap()
}

/// Leaves the rest to the planner, with a little less memory than it would like if it can do with that.
fn planned(program: &Program, optimizer: &Optimizer, layout: Strategy, samples: usize) -> Strategy {
    let free = on_paper(layout).schedule(Schedule::Auto).plan_for(samples, 1);
    let peak = *program.plan(optimizer, &free).unwrap().peak_bytes().iter().max().unwrap();
    let tight = free.clone().recompute(Recompute::Auto).memory_limit_gib(0.97 * peak as f64 / GIB);
    if program.inspect(optimizer, &tight).is_ok() { tight } else { free }
}

#[test]
fn any_cut_schedule_sharding_and_thread_count_gives_the_bits_of_one_stage() {
    // Each trainer is slower to start on a GPU, and two at once would crowd it.
    if target::device() != Device::Cpu {
        return check_layouts(0..40);
    }
    std::thread::scope(|scope| {
        scope.spawn(|| check_layouts(0..90));
        check_layouts(90..180);
    });
}

fn check_layouts(seeds: std::ops::Range<u64>) {
    for seed in seeds {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        // Every tenth graph is large enough for its kernels to be shared among threads.
        let (width, most) = if seed % 10 == 0 { (400, 150) } else { (16, 14) };
        let program = random_program(rng, width);
        let mut batch = |step: u64| {
            let samples = rng.random_range(most / 3..most);
            Batch::new()
                .with("x", floats(&[samples, width], step))
                .with("pair", labels(&[samples, 2], CLASSES as i64, step))
        };
        let batches = [batch(0), batch(1), batch(2)];
        let optimizers = [
            Optimizer::sgd(0.05),
            Optimizer::momentum(0.05, 0.9).clip_norm(0.3),
            Optimizer::adamw(0.01).clip_norm(5.0),
            Optimizer::adagrad(0.05),
        ];
        let (precision, wire) = match seed % 3 {
            0 => (Precision::F32, DType::F32),
            _ => (pick(rng, &PRECISIONS), pick(rng, &[DType::F32, DType::F16, DType::BF16])),
        };
        let scaling = matches!(precision, Precision::F16 | Precision::F16Mixed)
            .then_some(LossScaling::new(64.0));
        let optimizer = &optimizers[seed as usize % 4]
            .clone()
            .loss_scaling(scaling)
            .multi_precision(seed % 7 > 0);
        let base = strategy()
            .precision(precision)
            .allreduce(wire)
            .replicas(pick(rng, &[1, 1, 2, 3]))
            .microbatches(pick(rng, &[1, 2, 3, 5, 8]));
        let finish = |strategy: &Strategy| {
            let run = run(&program, optimizer, strategy, &batches);
            let mut trainer = Trainer::new(&program, optimizer, strategy).unwrap();
            trainer.set_weights(run.weights.clone()).unwrap();
            (
                run,
                trainer
                    .evaluate(Dataset::new(batches[0].clone()).unwrap().batches(most / 2))
                    .unwrap(),
            )
        };
        let expected = finish(&base.clone().stages(1));
        assert_ne!(expected.0.weights, run(&program, optimizer, &base, &[]).weights);
        let listing = program.inspect(optimizer, &strategy()).unwrap();
        let forward = listing.ops().iter().filter(|op| op.role == Role::Forward);
        let layers: Vec<_> = forward.map(|op| op.outputs[0].clone()).collect();
        for _ in 0..3 {
            let layout = base
                .clone()
                .threads(pick(rng, &[1, 2, 3]))
                .shard_optimizer(rng.random())
                .recompute(pick(rng, &[Recompute::None, Recompute::Block]));
            let (schedule, depth) = pick(rng, &SCHEDULES);
            let mut cut = Vec::from_iter(layers[1..].iter().filter(|_| rng.random_ratio(1, 4)));
            let layout = match rng.random_range(0..5) {
                0 => planned(&program, optimizer, layout.stages(rng.random_range(1..=3)), most),
                1 | 2 if cut.len() + 1 >= depth => {
                    cut.truncate((cut.len() + 1) / depth * depth - 1);
                    layout.schedule(schedule).cut(cut)
                }
                _ => layout.schedule(schedule).stages(rng.random_range(1..=6 / depth)),
            };
            assert!(
                finish(&layout) == expected,
                "seed {seed}, {layout:?}:\n{}",
                program.inspect(optimizer, &layout).unwrap()
            );
        }
    }
}
