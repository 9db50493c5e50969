//! A config's model from the library's layers, under the names that `transformers` gives them.
//!
//! It may import `config` and `lora`.

mod decoder;
mod gpt2;
mod inputs;

pub use inputs::Inputs;

use super::config::{Body, Config, Kind};
use super::lora::Lora;
use crate::{Attention, Builder, DType, Init, Program, Result, Value};
use sternwheel_kernels::{Scoring, nf4};
use sternwheel_stages::ops;

pub const HEAD: &str = "lm_head.weight";
/// How the names end of the parameters that hold earlier positions' keys and values.
pub const CACHE: &str = ".cache";

pub struct Network<'a> {
    pub config: &'a Config,
    pub lora: Option<&'a Lora>,
    /// Of its values and its parameters.
    pub dtype: DType,
    /// Whether its embedding's table is trained.
    pub trains_table: bool,
    /// The most tokens in a sample.
    pub longest: usize,
    /// Whether it goes on from the positions that it has seen, and so is not trained.
    pub is_cached: bool,
    /// How its matrices are held, if they are constants. A table that is trained is none.
    pub held: Option<Held>,
}

#[derive(Clone, Copy, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantize {
    Nf4,
}

#[derive(Clone, Copy)]
pub struct Held {
    pub dtype: DType,
    /// For the dense layers, in place of that: the type of their products, or else four bits.
    pub dense: Option<DType>,
    pub quantize: Option<Quantize>,
}

/// A network as it is being built, with the inputs that its layers share.
struct Parts<'a> {
    network: &'a Network<'a>,
    config: &'a Config,
    net: &'a Builder,
    positions: Option<Value<'a>>,
}

impl<'a> Network<'a> {
    /// The program that lowers the loss of `labels`.
    pub fn program(&self, seed: u64) -> Result<Program> {
        let net = Builder::seeded(seed);
        let (hidden, head) = self.parts(&net).hidden();
        net.finish(hidden.capped_cross_entropy(
            head,
            net.sequence("labels", DType::I64, &[]),
            self.logit_cap(),
        ))
    }

    /// The logits at the one position where `chosen` is 1 and not 0.
    pub fn logits(&'a self, net: &'a Builder) -> Value<'a> {
        let (hidden, head) = self.parts(net).hidden();
        let chosen = net.sequence("chosen", self.dtype, &[1]).transpose(1, 2).matmul(hidden);
        let logits = chosen
            .apply(ops::HeldLinear::new([self.config.vocabulary, self.config.width]), &[head]);
        self.logit_cap().map_or(logits, |cap| (logits * cap.recip()).tanh() * cap)
    }

    pub fn inputs(&self) -> Inputs {
        let short_tokens = match &self.config.body {
            Body::Gpt2 { .. } => None,
            Body::Decoder(decoder) => {
                decoder.short_tokens().filter(|&tokens| tokens < self.longest)
            }
        };
        Inputs {
            has_positions: self.config.kind() == Kind::Gpt2 || self.is_cached,
            padding: self.config.padding.filter(|_| self.trains_table),
            short_tokens,
        }
    }

    fn logit_cap(&self) -> Option<f32> {
        if let Body::Decoder(decoder) = &self.config.body { decoder.logit_cap } else { None }
    }

    fn parts(&'a self, net: &'a Builder) -> Parts<'a> {
        Parts { network: self, config: self.config, net, positions: None }
    }
}

impl<'a> Parts<'a> {
    /// What the head is given, and its weight.
    fn hidden(mut self) -> (Value<'a>, Value<'a>) {
        let net = self.net;
        let (table, inputs) = (self.table(self.config.table()), self.network.inputs());
        let mut x = self.look_up(net.sequence("ids", DType::I64, &[]), table);
        if inputs.padding.is_some() {
            // The same values, with a gradient only where `learns` is 1.
            let fixed = x.detach();
            x = fixed + (x - fixed) * self.flags("learns");
        }
        self.positions = inputs.has_positions.then(|| net.sequence("positions", DType::I64, &[]));
        let x = match self.config.body {
            Body::Gpt2 { activation, embedding_dropout, residual_dropout } => {
                gpt2::body(&self, x, activation, [embedding_dropout, residual_dropout])
            }
            Body::Decoder(ref decoder) => decoder::body(&self, x, decoder),
        };
        (x, if self.config.is_tied { table } else { self.table(HEAD) })
    }

    fn matrix(&self, name: &str, shape: [usize; 2], deviation: f32) -> Value<'a> {
        match self.network.held {
            Some(held) => self.net.constant(name, held.dtype, &shape, Init::Normal(deviation)),
            None => {
                self.net.parameter_of(name, self.network.dtype, &shape, Init::Normal(deviation))
            }
        }
    }

    /// The tokens' own, or the head.
    fn table(&self, name: &str) -> Value<'a> {
        let &Config { width, vocabulary, deviation, .. } = self.config;
        match self.network.trains_table {
            true => self.net.parameter_of(
                name,
                self.network.dtype,
                &[vocabulary, width],
                Init::Normal(deviation),
            ),
            false => self.matrix(name, [vocabulary, width], deviation),
        }
    }

    /// An input of 0 or 1 at each position.
    fn flags(&self, name: &str) -> Value<'a> {
        let flags = self.net.sequence(name, DType::F32, &[1]);
        if self.network.dtype == DType::F32 { flags } else { flags.cast(self.network.dtype) }
    }

    fn look_up(&self, ids: Value<'a>, table: Value<'a>) -> Value<'a> {
        table.apply(ops::Embedding { dtype: Some(self.network.dtype) }, &[ids])
    }

    fn dense(
        &self,
        x: Value<'a>,
        name: &str,
        [inputs, outputs]: [usize; 2],
        deviation: f32,
        has_bias: bool,
    ) -> Value<'a> {
        let bias = || {
            self.net.parameter_of(
                &format!("{name}.bias"),
                self.network.dtype,
                &[outputs],
                Init::Constant(0.0),
            )
        };
        let (weight, shape, held) =
            (format!("{name}.weight"), [outputs, inputs], self.network.held);
        let mut parameters = vec![match held.and_then(|held| held.quantize) {
            Some(Quantize::Nf4) => self.net.constant(
                &weight,
                DType::I64,
                &[nf4::words(outputs * inputs)],
                Init::Constant(0.0),
            ),
            None => match held.and_then(|held| held.dense) {
                Some(dtype) => self.net.constant(&weight, dtype, &shape, Init::Normal(deviation)),
                None => self.matrix(&weight, shape, deviation),
            },
        }];
        parameters.extend(has_bias.then(bias));
        let y = match held {
            Some(_) => x.apply(ops::HeldLinear::new(shape), &parameters).named(name),
            None => x.apply(ops::Linear, &parameters).named(name),
        };
        match self.network.lora {
            Some(lora) if lora.adapts(name) => y + lora.change(x, name, [inputs, outputs]),
            _ => y,
        }
    }

    /// `joined` has each position's queries, keys and values.
    fn attend(&self, joined: Value<'a>, layer: usize, scoring: Option<Scoring>) -> Value<'a> {
        let &Config { heads, key_value_heads: groups, head_width, attention_dropout, .. } =
            self.config;
        let Some(positions) = self.positions.filter(|_| self.network.is_cached) else {
            return joined.attend(
                Attention::new(heads).key_value_heads(groups).dropout(attention_dropout),
                scoring,
            );
        };
        let shape = [self.network.longest, 2 * groups * head_width];
        let cache = self.net.parameter(&format!("{layer}{CACHE}"), &shape, Init::Constant(0.0));
        joined.apply(
            ops::CachedAttention(ops::Attention { heads, groups, scoring, dropout: None }),
            &[positions, cache],
        )
    }
}
