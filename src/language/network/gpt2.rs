//! GPT-2's layers.

use super::Parts;
use crate::Value;
use crate::language::config::{Activation, Config};

/// From the tokens' rows to the last norm's result. The shares are of those rows' dropout, and each branch's.
pub fn body<'a>(
    parts: &Parts<'a>,
    x: Value<'a>,
    activation: Activation,
    shares: [f32; 2],
) -> Value<'a> {
    let &Config { layers, width, inner_width, context, epsilon, deviation, .. } = parts.config;
    let table = parts.matrix("transformer.wpe.weight", [context, width], deviation);
    let mut x =
        (x + parts.look_up(parts.positions.expect("it has them"), table)).dropout(shares[0]);
    // Every half-block adds to the stream, so each starts smaller.
    let small = deviation / (2.0 * layers as f32).sqrt();
    for layer in 0..layers {
        let name = |part| parts.config.part(layer, part);
        let widen =
            |x, part, outputs| parts.dense(x, &name(part), [width, outputs], deviation, true);
        let project = |x, part, inputs| {
            parts.dense(x, &name(part), [inputs, width], small, true).dropout(shares[1])
        };
        x = parts.net.block(|| {
            let joined = widen(x.layer_norm(&name("ln_1"), epsilon), "attn.c_attn", 3 * width);
            x + project(parts.attend(joined, layer, None), "attn.c_proj", width)
        });
        x = parts.net.block(|| {
            let inner = widen(x.layer_norm(&name("ln_2"), epsilon), "mlp.c_fc", inner_width);
            let inner = match activation {
                Activation::GeluTanh => inner.gelu_tanh(),
                Activation::Gelu => inner.gelu(),
                Activation::Relu => inner.relu(),
            };
            x + project(inner, "mlp.c_proj", inner_width)
        });
    }
    x.layer_norm("transformer.ln_f", epsilon)
}
