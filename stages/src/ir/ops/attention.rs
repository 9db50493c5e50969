//! Causal attention and rotary position embeddings, over `[batch, positions, heads · width]`.

use super::dropout::check_share;
use super::{
    Autocast, Backward, Op, Operands, Site, count, fixed_axis, require, require_same_floats,
};
use crate::{Dim, Type, ValueId};
use std::sync::Arc;
use sternwheel_kernels::{self as kernels, Dropout, Kernel, Rotary};

/// The length of the last axis.
fn features(ty: &Type) -> Result<usize, String> {
    require_same_floats(&[ty])?;
    require(ty.dims.len() == 3 && ty.is_batched(), "it takes [batch, positions, features]")?;
    fixed_axis(ty, 2)
}

/// Turns each head by its position, at these radians a position for each of its pairs.
#[derive(Debug)]
pub struct Rotate(pub Arc<[f64]>);

impl Op for Rotate {
    fn name(&self) -> &'static str {
        "rotary"
    }

    fn attributes(&self) -> String {
        format!("heads of {}", 2 * self.0.len())
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let (features, pairs) = (features(inputs[0])?, self.0.len());
        let most = Rotary::MAX_PAIRS;
        require((1..=most).contains(&pairs), &format!("it takes from 1 to {most} frequencies"))?;
        require(self.0.iter().all(|x| x.is_finite()), "a frequency is not finite")?;
        require(
            features % (2 * pairs) == 0,
            &format!("the features are not heads of {}", 2 * pairs),
        )?;
        Ok(inputs[0].clone())
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        let (sequence, heads) = (operands.output[1], operands.output[2] / (2 * self.0.len()));
        Kernel::Rotate(Rotary { sequence, heads, frequencies: self.0.clone() })
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        site.emit(Self(self.0.iter().map(|frequency| -frequency).collect()), &[site.upstream])
    }
}

/// Takes each position's queries, keys and values side by side and, with dropout, the program's
/// counters.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// The heads of queries.
    pub heads: usize,
    /// The heads of keys, and of values.
    pub groups: usize,
    /// Of the attention weights.
    pub dropout: Option<Dropout>,
}

impl Attention {
    fn sizes(self, operands: &Operands) -> kernels::Attention {
        let (Self { heads, groups, dropout }, shape) = (self, &operands.inputs[0]);
        let width = shape[2] / (heads + 2 * groups);
        kernels::Attention { samples: shape[0], sequence: shape[1], heads, groups, width, dropout }
    }
}

impl Op for Attention {
    fn name(&self) -> &'static str {
        "causal_attention"
    }

    fn attributes(&self) -> String {
        let dropout =
            self.dropout.map_or(String::new(), |rule| format!(", dropout {}", rule.share));
        format!("{} heads in {} groups{dropout}", self.heads, self.groups)
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let (&Self { heads, groups, dropout }, features) = (self, features(inputs[0])?);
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
        let attention = *self;
        let op = site.backward("causal_attention_grad", move |operands| {
            Kernel::AttentionGradient(attention.sizes(operands))
        });
        // Five products, where the forward pass has two.
        let cost = |operands: &Operands| {
            count(&operands.inputs[1]).saturating_mul(operands.output[1]).saturating_mul(5) / 2
        };
        site.emit(Backward { cost, ..op }, &inputs)
    }

    /// Two products, each over the half that is not masked.
    fn cost(&self, operands: &Operands) -> usize {
        count(&operands.output).saturating_mul(operands.output[1])
    }
}
