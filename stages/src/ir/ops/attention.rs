//! Causal attention and rotary position embeddings, over `[batch, positions, heads · width]`.

use super::dropout::check_share;
use super::{Autocast, Op, Operands, Site, count, fixed_axis, require, require_same_floats};
use crate::{Dim, Type, ValueId};
use std::sync::Arc;
use sternwheel_kernels::{self as kernels, DType, Dropout, Kernel, Rotary, Scoring};

/// The length of the last axis.
fn features(ty: &Type) -> Result<usize, String> {
    require_same_floats(&[ty])?;
    require(ty.dims.len() == 3 && ty.is_batched(), "it takes [batch, positions, features]")?;
    fixed_axis(ty, 2)
}

/// Turns each head by its position. Those are a second input, or else count from 0.
#[derive(Clone, Debug)]
pub struct Rotate {
    /// In radians a position, for each pair at the start of a head.
    pub frequencies: Arc<[f64]>,
    /// Of a head.
    pub width: usize,
    /// What the turned elements are also multiplied by.
    pub factor: f32,
}

impl Rotate {
    /// For whole heads, which keep their lengths.
    pub fn new(frequencies: &[f64]) -> Self {
        Self { frequencies: frequencies.into(), width: 2 * frequencies.len(), factor: 1.0 }
    }
}

impl Op for Rotate {
    fn name(&self) -> &'static str {
        "rotary"
    }

    fn attributes(&self) -> String {
        format!("heads of {}", self.width)
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let (features, pairs) = (features(inputs[0])?, self.frequencies.len());
        let most = Rotary::MAX_PAIRS;
        require((1..=most).contains(&pairs), &format!("it takes from 1 to {most} frequencies"))?;
        require(self.frequencies.iter().all(|x| x.is_finite()), "a frequency is not finite")?;
        require(
            self.width >= 2 * pairs && features % self.width == 0,
            &format!("the features are not heads of {}", self.width),
        )?;
        inputs.get(1).map_or(Ok(()), |positions| check_positions(inputs[0], positions))?;
        Ok(inputs[0].clone())
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        let Self { frequencies, width, factor } = self.clone();
        let (samples, heads) =
            (operands.samples(operands.output[0], operands.output[1]), operands.output[2] / width);
        Kernel::Rotate(Rotary { samples, heads, width, frequencies, factor })
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        let frequencies = self.frequencies.iter().map(|frequency| -frequency).collect();
        let inputs = [&[site.upstream], &site.inputs()[1..]].concat();
        site.emit(Self { frequencies, ..*self }, &inputs)
    }
}

fn check_positions(x: &Type, positions: &Type) -> Result<(), String> {
    let expected = Type::new(DType::I64, x.dims[..2].to_vec());
    require(*positions == expected, &format!("the positions must be {expected}"))
}

/// Takes each position's queries, keys and values side by side and, with dropout, the program's
/// counters.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// The heads of queries.
    pub heads: usize,
    /// The heads of keys, and of values.
    pub groups: usize,
    /// None for the usual.
    pub scoring: Option<Scoring>,
    /// Of the attention weights.
    pub dropout: Option<Dropout>,
}

impl Attention {
    fn window(self) -> Option<usize> {
        self.scoring?.window
    }

    /// Twice the keys that a query sees on average.
    fn reach(self, sequence: usize) -> usize {
        let seen = self.window().unwrap_or(sequence).min(sequence);
        2 * seen - seen * seen / sequence.max(1)
    }

    fn sizes(self, operands: &Operands) -> kernels::Attention {
        let (Self { heads, groups, scoring, dropout }, shape) = (self, &operands.inputs[0]);
        let width = shape[2] / (heads + 2 * groups);
        let (samples, scoring) =
            (operands.samples(shape[0], shape[1]), scoring.unwrap_or(Scoring::plain(width)));
        kernels::Attention { samples, heads, groups, width, scoring, dropout }
    }
}

impl Op for Attention {
    fn name(&self) -> &'static str {
        "causal_attention"
    }

    fn attributes(&self) -> String {
        let dropout =
            self.dropout.map_or(String::new(), |rule| format!(", dropout {}", rule.share));
        let window = self.window().map_or(String::new(), |window| format!(", window {window}"));
        let cap = self
            .scoring
            .and_then(|scoring| scoring.cap)
            .map_or(String::new(), |cap| format!(", cap {cap}"));
        format!("{} heads in {} groups{window}{cap}{dropout}", self.heads, self.groups)
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let (&Self { heads, groups, dropout, .. }, features) = (self, features(inputs[0])?);
        require(
            heads > 0 && heads.is_multiple_of(groups),
            "the heads must divide evenly into the groups",
        )?;
        let all = heads.saturating_add(groups.saturating_mul(2));
        require(
            features % all == 0,
            &format!("the features are not {all} heads of queries, keys and values"),
        )?;
        dropout.map(check_share).transpose()?;
        let mut ty = inputs[0].clone();
        ty.dims[2] = Dim::Fixed(features / all * heads);
        Ok(ty)
    }

    fn autocast(&self) -> Autocast {
        Autocast::Narrow
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        Kernel::Attention(self.sizes(operands))
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        let mut inputs = vec![site.input(0), site.upstream, site.output()];
        inputs.extend(self.dropout.map(|_| site.input(1)));
        site.emit(AttentionGradient(*self), &inputs)
    }

    /// Two products, each over what is not masked.
    fn cost(&self, operands: &Operands) -> usize {
        count(&operands.output).saturating_mul(self.reach(operands.output[1]))
    }
}

#[derive(Debug)]
struct AttentionGradient(Attention);

impl Op for AttentionGradient {
    fn name(&self) -> &'static str {
        "causal_attention_grad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].clone())
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        Kernel::AttentionGradient(self.0.sizes(operands))
    }

    /// Five products, where the forward pass has two.
    fn cost(&self, operands: &Operands) -> usize {
        count(&operands.inputs[1])
            .saturating_mul(self.0.reach(operands.output[1]))
            .saturating_mul(5)
            / 2
    }
}

/// `queries, keys and values, their positions, cache`, for one sample. The cache is a parameter of
/// `[positions, keys and values]` in `f32`, which gains these and is what the queries see.
#[derive(Debug)]
pub struct CachedAttention(pub Attention);

impl Op for CachedAttention {
    fn name(&self) -> &'static str {
        "cached_attention"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let result = self.0.infer(inputs)?;
        check_positions(inputs[0], inputs[1])?;
        let is_wide = [inputs[0].dtype, inputs[2].dtype] == [DType::F32; 2];
        let fits = fixed_axis(inputs[2], 1)? == features(inputs[0])? - features(&result)?;
        require(is_wide && fits, "it takes f32, and a cache as wide as the keys and values")
            .map(|()| result)
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        Kernel::CachedAttention(self.0.sizes(operands))
    }

    fn is_differentiable(&self) -> bool {
        false
    }

    fn changes_last_input(&self) -> bool {
        true
    }
}
