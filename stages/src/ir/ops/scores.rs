//! Ops over class scores along the last axis.

use super::{Autocast, Op, Operands, Site, require, require_same_floats};
use crate::{Dim, Type, ValueId};
use sternwheel_kernels::{DType, Kernel, Scores};

fn classes(operands: &Operands) -> usize {
    *operands.inputs[0].last().expect("scores have an axis of classes")
}

fn check_scores(scores: &Type) -> Result<(), String> {
    require_same_floats(&[scores])?;
    require(scores.dims.last().is_some_and(|&dim| dim != Dim::Batch), "it has no axis of classes")
}

/// The type of one `f32` for each label.
fn per_label(scores: &Type, labels: &Type) -> Result<Type, String> {
    check_scores(scores)?;
    let expected = Type::new(DType::I64, scores.dims[..scores.dims.len() - 1].to_vec());
    require(*labels == expected, &format!("the labels must be {expected}"))?;
    Ok(Type::new(DType::F32, expected.dims))
}

fn label_limit(scores: &Type) -> Option<(usize, usize)> {
    match scores.dims.last() {
        Some(&Dim::Fixed(classes)) => Some((1, classes)),
        _ => None,
    }
}

/// Turns logits into probabilities.
#[derive(Debug)]
pub struct Softmax;

impl Op for Softmax {
    fn name(&self) -> &'static str {
        "softmax"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        check_scores(inputs[0]).map(|()| inputs[0].clone())
    }

    fn autocast(&self) -> Autocast {
        Autocast::Wide
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        Kernel::Softmax { classes: classes(operands) }
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        let lower = |operands: &Operands| Kernel::SoftmaxGradient { classes: classes(operands) };
        site.emit(site.backward("softmax_grad", lower), &[site.output(), site.upstream])
    }
}

/// Each label's negative log-likelihood, in `f32`.
#[derive(Debug)]
pub struct CrossEntropy(pub Scores);

impl Op for CrossEntropy {
    fn name(&self) -> &'static str {
        match self.0 {
            Scores::Logits => "softmax_cross_entropy",
            Scores::Probabilities => "cross_entropy",
        }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        per_label(inputs[0], inputs[1])
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        Kernel::CrossEntropy { classes: classes(operands), scores: self.0 }
    }

    fn advice_for_logits(&self) -> Option<&'static str> {
        (self.0 == Scores::Probabilities).then_some("use `softmax_cross_entropy`")
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        let scores = self.0;
        let name = match scores {
            Scores::Logits => "softmax_cross_entropy_grad",
            Scores::Probabilities => "cross_entropy_grad",
        };
        let op = site.backward(name, move |operands| Kernel::CrossEntropyGradient {
            classes: classes(operands),
            scores,
        });
        site.emit(op, &[site.input(0), site.input(1), site.upstream])
    }

    fn index_limit(&self, inputs: &[&Type]) -> Option<(usize, usize)> {
        label_limit(inputs[0])
    }
}

/// 1 where the highest score is the label's, and 0 elsewhere.
#[derive(Debug)]
pub struct Accuracy;

impl Op for Accuracy {
    fn name(&self) -> &'static str {
        "accuracy"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        per_label(inputs[0], inputs[1])
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        Kernel::Accuracy { classes: classes(operands) }
    }

    fn is_differentiable(&self) -> bool {
        false
    }

    fn index_limit(&self, inputs: &[&Type]) -> Option<(usize, usize)> {
        label_limit(inputs[0])
    }
}
