//! The layers of Llama, and of every family that its config describes as a variant.

use super::Parts;
use crate::language::config::{Config, Decoder, HeadNorms, Layer, Norms, Rope};
use crate::{Init, Tensor, Value};
use sternwheel_stages::ops;

struct Layers<'a, 'b> {
    parts: &'b Parts<'a>,
    config: &'a Config,
    decoder: &'a Decoder,
    /// 1 at every position of a batch that takes the long ropes, and else 0.
    is_long: Option<Value<'a>>,
}

fn times(x: Value<'_>, factor: f32) -> Value<'_> {
    if factor == 1.0 { x } else { x * factor }
}

/// From the tokens' rows to what the head is given.
pub fn body<'a>(parts: &Parts<'a>, x: Value<'a>, decoder: &'a Decoder) -> Value<'a> {
    let (network, config) = (parts.network, parts.config);
    let is_long = network.inputs().short_tokens.map(|_| parts.flags("is_long"));
    let layers = Layers { parts, config, decoder, is_long };
    // As in `transformers`, the factor is rounded as the weights are.
    let factor =
        Tensor::new(&[1], &[decoder.lookup_factor]).expect("it is one").cast(network.dtype);
    let mut x = times(x, factor.to_f32()[0]);
    let [attention_norms, mlp_norms] = match decoder.family.norms {
        Norms::Before => [[Some("input"), None], [Some("post_attention"), None]],
        Norms::After => [[None, Some("post_attention")], [None, Some("post_feedforward")]],
        Norms::Both => [
            [Some("input"), Some("post_attention")],
            [Some("pre_feedforward"), Some("post_feedforward")],
        ],
    };
    for (index, layer) in decoder.layers.iter().enumerate() {
        x = layers.residual(x, index, attention_norms, |x| layers.attention(x, index, layer));
        x = layers.residual(x, index, mlp_norms, |x| layers.mlp(x, index));
    }
    times(layers.norm(x, "model.norm", config.width), decoder.logit_factor)
}

impl<'a> Layers<'a, '_> {
    fn norm(&self, x: Value<'a>, name: &str, width: usize) -> Value<'a> {
        let (offset, dtype) =
            (f32::from(self.decoder.family.is_rescaled), self.parts.network.dtype);
        let weight = self.parts.net.parameter_of(
            &format!("{name}.weight"),
            dtype,
            &[width],
            Init::Constant(1.0 - offset),
        );
        x.apply(ops::Normalize { centers: false, epsilon: self.config.epsilon, offset }, &[weight])
            .named(name)
    }

    /// Adds a branch to the stream, with any norm before it and after it.
    fn residual(
        &self,
        x: Value<'a>,
        index: usize,
        [before, after]: [Option<&str>; 2],
        branch: impl FnOnce(Value<'a>) -> Value<'a>,
    ) -> Value<'a> {
        let normed = |x, part: Option<&str>| {
            part.map_or(x, |part| {
                self.norm(
                    x,
                    &self.config.part(index, &format!("{part}_layernorm")),
                    self.config.width,
                )
            })
        };
        self.parts.net.block(|| {
            let change = normed(branch(normed(x, before)), after);
            x + times(change, self.decoder.branch_factor)
                .dropout(self.decoder.residual_dropout.unwrap_or(0.0))
        })
    }

    fn attention(&self, x: Value<'a>, index: usize, layer: &Layer) -> Value<'a> {
        let &Config { heads, key_value_heads: groups, head_width, width, deviation, .. } =
            self.config;
        let name = |part: &str| self.config.part(index, &format!("self_attn.{part}"));
        let dense = |part, heads| {
            self.parts.dense(
                x,
                &name(&format!("{part}_proj")),
                [width, heads * head_width],
                deviation,
                self.decoder.has_qkv_bias,
            )
        };
        let fused = self.decoder.family.is_fused.then(|| dense("qkv", heads + 2 * groups));
        let project = |part, first: usize, heads| match fused {
            Some(all) => all.slice(2, first * head_width..(first + heads) * head_width),
            None => dense(part, heads),
        };
        let turned = |part, first, heads| {
            let (x, norm) = (project(part, first, heads), name(&format!("{part}_norm")));
            let x = match self.decoder.family.head_norms {
                Some(HeadNorms::EachHead) => {
                    self.norm(x.reshape(&[heads, head_width]), &norm, head_width).flatten()
                }
                Some(HeadNorms::AllHeads) => self.norm(x, &norm, heads * head_width),
                None => x,
            };
            layer.rope.as_ref().map_or(x, |rope| self.rotate(x, rope))
        };
        let (queries, keys) = (turned("q", 0, heads), turned("k", heads, groups));
        let joined = queries.concat(2, &[keys, project("v", heads + groups, groups)]);
        let attended = self.parts.attend(joined, index, Some(layer.scoring));
        self.parts.dense(
            attended,
            &name("o_proj"),
            [heads * head_width, width],
            deviation,
            self.decoder.has_output_bias,
        )
    }

    fn rotate(&self, x: Value<'a>, rope: &Rope) -> Value<'a> {
        let by = |frequencies: &[f64]| {
            let op = ops::Rotate {
                frequencies: frequencies.into(),
                width: self.config.head_width,
                factor: rope.factor as f32,
            };
            x.apply(op, self.parts.positions.as_slice())
        };
        let short = by(&rope.frequencies);
        match self.is_long.zip(rope.long.as_ref()) {
            // Each product is with 0 or 1, so nothing is rounded.
            Some((is_long, (_, long))) => short - short * is_long + by(long) * is_long,
            None => short,
        }
    }

    fn mlp(&self, x: Value<'a>, index: usize) -> Value<'a> {
        let &Config { width, inner_width: inner, deviation, .. } = self.config;
        let dense = |x, part, sizes| {
            let name = self.config.part(index, &format!("mlp.{part}_proj"));
            self.parts.dense(x, &name, sizes, deviation, self.decoder.has_mlp_bias)
        };
        let [gate, up] = if self.decoder.family.is_fused {
            let both = dense(x, "gate_up", [width, 2 * inner]);
            [0, inner].map(|first| both.slice(2, first..first + inner))
        } else {
            ["gate", "up"].map(|part| dense(x, part, [width, inner]))
        };
        dense(
            gate.apply(ops::Gate { function: self.decoder.gate, is_gated: true }, &[up]),
            "down",
            [inner, width],
        )
    }
}
