//! Optimizer updates: one launch for a bucket of dense weights, and one for each sparse table.

use super::stream::formula;
use super::stream::launch::{Grid, THREADS, Words, packed};
use super::{Buffer, Cuda, Result, rows};
use crate::DType::F32;
use crate::{Kernel, Launch, Rule, Span, SparseRows, Update, UpdateScalars};

/// The members of a `Bucket`, and the words of each.
const MEMBERS: usize = 49;
const MEMBER_WORDS: usize = 10;

/// The elements that one block updates.
const STRETCH: usize = 16 * THREADS;

fn dense_update(kernel: &Kernel) -> Option<&Update> {
    match kernel {
        Kernel::Update(update) if update.sparse.is_none() => Some(update),
        _ => None,
    }
}

pub fn share_a_launch<'a>(first: &Launch<'a>, second: &Launch<'a>) -> bool {
    let [one, other] =
        [first, second].map(|launch| dense_update(&launch.kernel).map(|update| update.rule));
    one.is_some() && one == other && first.inputs[0].is(second.inputs[0])
}

fn rule(rule: Rule) -> Words {
    let (kind, constants) = formula::parameters(rule);
    packed(&[&kind, &constants])
}

/// A `Member`, from an update's outputs.
fn member(update: &Update, outputs: &[Buffer], gradient_len: usize, first_block: usize) -> Words {
    let (len, count) = (outputs[0].len, update.rule.state().len());
    let state = [0, 1].map(|at| if at < count { outputs[2 + at].pointer(F32, len) } else { 0 });
    let copy = outputs.get(2 + count).map_or(Buffer::NULL, |copy| copy.floats(len));
    let (weight, gradient) = (outputs[0].pointer(F32, len), outputs[1].pointer(F32, gradient_len));
    packed(&[&weight, &gradient, &state, &copy, &len, &first_block, &update.l2, &update.decay])
}

/// Takes updates of one rule, each with its outputs.
pub fn update_dense<'a, 'span: 'a>(
    cuda: &mut Cuda,
    scalars: Span,
    updates: impl Iterator<Item = (&'a Kernel, &'a [Span<'span>])>,
) -> Result {
    let scalars = cuda.buffer(scalars).pointer(F32, UpdateScalars::LEN);
    let mut updates = updates
        .map(|(kernel, outputs)| (dense_update(kernel).expect("it is one"), outputs))
        .peekable();
    while let Some(rule) = updates.peek().map(|(update, _)| rule(update.rule)) {
        let (mut bucket, mut blocks) = (Words::from_elem(0, 1), 0);
        for (update, outputs) in updates.by_ref().take(MEMBERS) {
            let outputs = cuda.buffers(outputs);
            bucket.extend(member(update, &outputs, outputs[0].len, blocks));
            // All but a 16-bit copy are both read and written.
            let passes = |own: &Buffer| own.bytes() * (1 + usize::from(own.dtype == F32));
            cuda.log.count(outputs.iter().map(passes).sum(), 0);
            bucket[0] += 1;
            blocks += outputs[0].len.div_ceil(STRETCH);
        }
        bucket.resize(1 + MEMBERS * MEMBER_WORDS, 0);
        cuda.run(c"update_bucket", Grid::blocks(blocks), &[&scalars, &rule, &STRETCH, &bucket])?;
    }
    Ok(())
}

pub fn update_sparse(
    cuda: &mut Cuda,
    update: &Update,
    SparseRows { width, first }: SparseRows,
    [scalars, ids]: [Buffer; 2],
    outputs: &[Span],
) -> Result {
    let (outputs, visits_all) = (cuda.buffers(outputs), !update.keeps_idle_rows());
    let member = member(update, &outputs, ids.len * width, 0);
    let visited = if visits_all { outputs[0].len / width } else { ids.len };
    let (scalars, rule) = (scalars.pointer(F32, UpdateScalars::LEN), rule(update.rule));
    let grid = cuda.thread_each(visited * width.div_ceil(4));
    cuda.run(
        c"update_rows",
        grid,
        &[&scalars, &rule, &member, &rows::ids(ids), &width, &first, &visits_all],
    )
}

pub fn gradient_factor(
    cuda: &mut Cuda,
    clip_norm: Option<f64>,
    norms: Buffer,
    loss_scale: Buffer,
    y: Buffer,
) -> Result {
    let (count, limit) = (norms.len, clip_norm.unwrap_or(0.0));
    let [norms, scale, y] =
        [(norms, count), (loss_scale, 1), (y, 1)].map(|(buffer, len)| buffer.pointer(F32, len));
    cuda.run(c"gradient_factor", Grid::blocks(1), &[&norms, &count, &scale, &limit, &y])
}
