//! The models of job files that give each sample one class.

use super::kind::Kind;
use crate::files::facts::Fact;
use crate::job::settings::Settings;
use crate::{Builder, Conv2d, DType, Dataset, Init, Program, Result, Value};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::num::NonZeroUsize;

pub const KEYS: &str = "
    model.hidden model.activation model.classes model.rows";

pub const ACTIVATION: &str = "model.activation";
const MAX_LAYERS: usize = 10_000;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activation {
    Relu,
    Tanh,
}

pub enum Classifier {
    MnistCnn,
    Mlp(Mlp),
    EmbeddingMlp { rows: NonZeroUsize, width: NonZeroUsize, mlp: Mlp },
}

pub struct Mlp {
    hidden: Vec<NonZeroUsize>,
    activation: Activation,
    classes: NonZeroUsize,
}

impl Classifier {
    /// `usual_classes` is what `model.classes` is if the job does not say.
    pub fn read(
        settings: &mut Settings,
        kind: Kind,
        usual_classes: Option<NonZeroUsize>,
    ) -> Result<Self> {
        let model = match kind {
            Kind::MnistCnn => Self::MnistCnn,
            Kind::EmbeddingMlp => Self::EmbeddingMlp {
                rows: settings.require("model.rows")?,
                width: settings.require("model.width")?,
                mlp: Mlp::read(settings, usual_classes)?,
            },
            _ => Self::Mlp(Mlp::read(settings, usual_classes)?),
        };
        settings.check_used("model", "this `kind`").map(|()| model)
    }

    /// What tells it from another model whose parameters have the same shapes.
    pub fn facts(&self) -> Vec<Fact> {
        let (Self::Mlp(mlp) | Self::EmbeddingMlp { mlp, .. }) = self else { return Vec::new() };
        Vec::from_iter(json!(mlp.activation).as_str().map(|name| (ACTIVATION, name.into())))
    }

    /// The name and type of the input beside `label`.
    fn input(&self) -> (&'static str, DType) {
        if matches!(self, Self::EmbeddingMlp { .. }) {
            ("ids", DType::I64)
        } else {
            ("x", DType::F32)
        }
    }

    pub fn check_fits(&self, data: &Dataset) -> Result<(), String> {
        let (input, _) = self.input();
        match (self, data.shape(input)) {
            (_, None) => Err(format!("this model reads `{input}`, which the data does not have")),
            (Self::MnistCnn, Some([1, 28, 28] | [28, 28, 1] | [28, 28] | [784])) => Ok(()),
            (Self::MnistCnn, Some(shape)) => {
                Err(format!("mnist-cnn takes 28 x 28 images, but the samples are {shape:?}"))
            }
            _ => Ok(()),
        }
    }

    pub fn build(&self, data: &Dataset, seed: u64) -> Result<Program> {
        let (net, (input, dtype)) = (Builder::seeded(seed), self.input());
        let (shape, label) = (data.shape(input).expect("the data fits"), net.labels("label"));
        let x = net.input_of(input, dtype, shape);
        let logits = match self {
            Self::MnistCnn => {
                mnist_cnn(if shape == [1, 28, 28] { x } else { x.reshape(&[1, 28, 28]) })
            }
            Self::Mlp(mlp) => mlp.layers(if shape.len() == 1 { x } else { x.flatten() }),
            Self::EmbeddingMlp { rows, width, mlp } => {
                mlp.layers(x.embedding("embedding", rows.get(), width.get()).flatten())
            }
        };
        let loss = logits.softmax_cross_entropy(label).mean();
        net.metric("accuracy", logits.accuracy(label).mean());
        net.finish(loss)
    }
}

fn mnist_cnn(image: Value) -> Value {
    // The default initialiser starts this network at twice the loss, and it ends a little worse.
    let conv = |filters| Conv2d::new(filters, 5).init(Init::Xavier);
    let pool1 = image.conv2d("conv1", conv(20)).relu().max_pool2d(2, 2).named("pool1");
    let pool2 = pool1.conv2d("conv2", conv(50)).relu().max_pool2d(2, 2).named("pool2");
    pool2.flatten().linear("fc", 10)
}

impl Mlp {
    fn read(settings: &mut Settings, usual_classes: Option<NonZeroUsize>) -> Result<Self> {
        let hidden: Vec<_> =
            settings.get("model.hidden")?.unwrap_or(vec![NonZeroUsize::new(128).expect("not 0")]);
        if hidden.len() > MAX_LAYERS {
            return Err(settings.blame("model.hidden", format!("the limit is {MAX_LAYERS} layers")));
        }
        let classes = match usual_classes {
            Some(usual) => settings.get("model.classes")?.unwrap_or(usual),
            None => settings.require("model.classes")?,
        };
        Ok(Self {
            hidden,
            activation: settings.get("model.activation")?.unwrap_or(Activation::Relu),
            classes,
        })
    }

    fn layers<'a>(&self, mut x: Value<'a>) -> Value<'a> {
        for (index, width) in self.hidden.iter().enumerate() {
            x = x.linear(&format!("layers.{index}"), width.get());
            x = match self.activation {
                Activation::Relu => x.relu(),
                Activation::Tanh => x.tanh(),
            };
        }
        x.linear(&format!("layers.{}", self.hidden.len()), self.classes.get())
    }
}
