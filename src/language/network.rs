//! GPT-2 and Llama from the library's layers, under the names that `transformers` gives them.

use super::config::{Activation, Config, Family, Kind};
use super::lora::Lora;
use crate::{Attention, Batch, Builder, DType, Init, Linear, Program, Tensor, TensorError, Value};

pub const HEAD: &str = "lm_head.weight";

pub struct Network<'a> {
    pub config: &'a Config,
    pub lora: Option<&'a Lora>,
    /// Of every parameter.
    pub dtype: DType,
    /// Whether its embedding's table is trained.
    pub trains_table: bool,
}

impl Network<'_> {
    /// The program that lowers the loss of `labels`.
    pub fn program(&self, seed: u64) -> crate::Result<Program> {
        let net = Builder::seeded(seed);
        let (hidden, head) = self.hidden(&net);
        net.finish(hidden.linear_cross_entropy(head, net.sequence("labels", DType::I64, &[])))
    }

    /// The logits at the one position where `chosen` is 1 and not 0.
    pub fn logits<'a>(&self, net: &'a Builder) -> Value<'a> {
        let (hidden, head) = self.hidden(net);
        net.sequence("chosen", self.dtype, &[1])
            .transpose(1, 2)
            .matmul(hidden)
            .linear_with(head, None)
    }

    pub fn inputs(&self) -> Inputs {
        let padding = self.config.padding.filter(|_| self.trains_table);
        Inputs { has_positions: self.config.kind() == Kind::Gpt2, padding }
    }

    /// What the head is given, and its weight.
    fn hidden<'a>(&self, net: &'a Builder) -> (Value<'a>, Value<'a>) {
        let &Config { width, vocabulary, context, epsilon, deviation, .. } = self.config;
        let matrix = |name, rows| {
            net.parameter_of(name, self.dtype, &[rows, width], Init::Normal(deviation))
        };
        let table = matrix(self.config.table(), vocabulary);
        let mut x = net.sequence("ids", DType::I64, &[]).embedding_with(table);
        if self.inputs().padding.is_some() {
            // The same values, with a gradient only where `learns` is 1.
            let fixed = x.detach();
            x = fixed + (x - fixed) * net.sequence("learns", self.dtype, &[1]);
        }
        if let Family::Gpt2 { embedding_dropout, .. } = self.config.family {
            let positions = net.sequence("positions", DType::I64, &[]);
            x = (x + positions.embedding_with(matrix("transformer.wpe.weight", context)))
                .dropout(embedding_dropout);
        }
        for layer in 0..self.config.layers {
            x = match self.config.family {
                Family::Gpt2 { activation, residual_dropout, .. } => {
                    self.gpt2_layer(net, x, layer, activation, residual_dropout)
                }
                Family::Llama { ref frequencies, attention_bias, mlp_bias } => {
                    self.llama_layer(net, x, layer, frequencies, [attention_bias, mlp_bias])
                }
            };
        }
        let x = match self.config.kind() {
            Kind::Gpt2 => x.layer_norm("transformer.ln_f", epsilon),
            Kind::Llama => x.rms_norm("model.norm", epsilon),
        };
        (x, if self.config.is_tied { table } else { matrix(HEAD, vocabulary) })
    }

    fn gpt2_layer<'a>(
        &self,
        net: &'a Builder,
        x: Value<'a>,
        layer: usize,
        activation: Activation,
        dropout: f32,
    ) -> Value<'a> {
        let &Config { layers, width, inner_width, epsilon, deviation, .. } = self.config;
        let name = |part: &str| format!("transformer.h.{layer}.{part}");
        let widen =
            |x, part, outputs| self.dense(x, &name(part), [width, outputs], deviation, true);
        // Every half-block adds to the stream, so each starts smaller.
        let small = deviation / (2.0 * layers as f32).sqrt();
        let project = |x, part, inputs| {
            self.dense(x, &name(part), [inputs, width], small, true).dropout(dropout)
        };
        let x = net.block(|| {
            let joined = widen(x.layer_norm(&name("ln_1"), epsilon), "attn.c_attn", 3 * width);
            x + project(joined.causal_attention(self.attention()), "attn.c_proj", width)
        });
        net.block(|| {
            let inner = widen(x.layer_norm(&name("ln_2"), epsilon), "mlp.c_fc", inner_width);
            let inner = match activation {
                Activation::GeluTanh => inner.gelu_tanh(),
                Activation::Gelu => inner.gelu(),
                Activation::Relu => inner.relu(),
            };
            x + project(inner, "mlp.c_proj", inner_width)
        })
    }

    fn llama_layer<'a>(
        &self,
        net: &'a Builder,
        x: Value<'a>,
        layer: usize,
        frequencies: &[f64],
        biases: [bool; 2],
    ) -> Value<'a> {
        let &Config {
            heads,
            key_value_heads,
            head_width,
            width,
            inner_width,
            epsilon,
            deviation,
            ..
        } = self.config;
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        let x = net.block(|| {
            let dense = |x, part, sizes| {
                self.dense(x, &name(&format!("self_attn.{part}_proj")), sizes, deviation, biases[0])
            };
            let unit = x.rms_norm(&name("input_layernorm"), epsilon);
            let turned =
                |part, heads| dense(unit, part, [width, heads * head_width]).rotary(frequencies);
            let (queries, keys) = (turned("q", heads), turned("k", key_value_heads));
            let joined =
                queries.concat(2, &[keys, dense(unit, "v", [width, key_value_heads * head_width])]);
            x + dense(joined.causal_attention(self.attention()), "o", [heads * head_width, width])
        });
        net.block(|| {
            let dense = |x, part, sizes| {
                self.dense(x, &name(&format!("mlp.{part}_proj")), sizes, deviation, biases[1])
            };
            let unit = x.rms_norm(&name("post_attention_layernorm"), epsilon);
            let [gate, up] = ["gate", "up"].map(|part| dense(unit, part, [width, inner_width]));
            x + dense(gate.swiglu(up), "down", [inner_width, width])
        })
    }

    fn attention(&self) -> Attention {
        let &Config { heads, key_value_heads, attention_dropout, .. } = self.config;
        Attention::new(heads).key_value_heads(key_value_heads).dropout(attention_dropout)
    }

    fn dense<'a>(
        &self,
        x: Value<'a>,
        name: &str,
        [inputs, outputs]: [usize; 2],
        deviation: f32,
        has_bias: bool,
    ) -> Value<'a> {
        let layer = Linear::new(outputs).init(Init::Normal(deviation));
        let y = x.linear(name, layer.bias(has_bias.then_some(Init::Constant(0.0))));
        match self.lora {
            Some(lora) if lora.adapts(name) => y + lora.change(x, name, [inputs, outputs]),
            _ => y,
        }
    }
}

/// What a network reads beside its ids.
#[derive(Clone, Copy)]
pub struct Inputs {
    has_positions: bool,
    /// The id whose lookups give its row no gradient.
    padding: Option<usize>,
}

impl Inputs {
    /// For `[samples, length]` ids.
    pub fn batch(self, shape: [usize; 2], ids: &[i64]) -> Result<Batch, TensorError> {
        let mut batch = Batch::new().with("ids", Tensor::new(&shape, ids)?);
        if self.has_positions {
            let positions: Vec<_> = (0..shape[1] as i64).cycle().take(ids.len()).collect();
            batch.insert("positions", Tensor::new(&shape, &positions)?);
        }
        if let Some(padding) = self.padding {
            let learns = Vec::from_iter(ids.iter().map(|&id| f32::from(id != padding as i64)));
            batch.insert("learns", Tensor::new(&[shape[0], shape[1], 1], &learns)?);
        }
        Ok(batch)
    }
}
