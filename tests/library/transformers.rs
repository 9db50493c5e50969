//! GPT-2 and Llama, composed from the public layers, against gradients from `transformers`.

use crate::support::*;
use sternwheel::*;

const TOKENS: usize = 19;

fn gpt2(dropout: f32) -> Program {
    gpt2_of([2, 3, 12], dropout)
}

fn gpt2_of([layers, heads, width]: [usize; 3], dropout: f32) -> Program {
    let net = Builder::new();
    let [ids, positions, next] =
        ["ids", "positions", "next"].map(|name| net.sequence(name, DType::I64, &[]));
    let table = net.parameter("transformer.wte.weight", &[TOKENS, width], Init::Normal(0.3));
    let mut x = (ids.embedding_with(table) + positions.embedding("transformer.wpe", 7, width))
        .dropout(dropout);
    for layer in 0..layers {
        let name = |part: &str| format!("transformer.h.{layer}.{part}");
        x = net.block(|| {
            let joined = x.layer_norm(&name("ln_1"), 1e-5).linear(&name("attn.c_attn"), 3 * width);
            let attended = joined.causal_attention(Attention::new(heads).dropout(dropout));
            x + attended.linear(&name("attn.c_proj"), width).dropout(dropout)
        });
        x = net.block(|| {
            let hidden =
                x.layer_norm(&name("ln_2"), 1e-5).linear(&name("mlp.c_fc"), 4 * width).gelu_tanh();
            x + hidden.linear(&name("mlp.c_proj"), width).dropout(dropout)
        });
    }
    let logits = x.layer_norm("transformer.ln_f", 1e-5).linear_with(table, None);
    net.finish(logits.softmax_cross_entropy(next).mean()).unwrap()
}

fn llama() -> Program {
    let net = Builder::new();
    let [ids, _, next] =
        ["ids", "positions", "next"].map(|name| net.sequence(name, DType::I64, &[]));
    let table = net.parameter("model.embed_tokens.weight", &[TOKENS, 16], Init::Normal(0.3));
    let (mut x, frequencies) = (ids.embedding_with(table), [1.0, 0.01]);
    for layer in 0..2 {
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        let dense = |x, part: &str, outputs| {
            Value::linear(x, &name(&format!("{part}_proj")), Linear::new(outputs).bias(None))
        };
        let unit = x.rms_norm(&name("input_layernorm"), 1e-6);
        let turned = dense(unit, "self_attn.q", 16)
            .concat(2, &[dense(unit, "self_attn.k", 8)])
            .rotary(&frequencies);
        let joined = turned.concat(2, &[dense(unit, "self_attn.v", 8)]);
        x = x + dense(
            joined.causal_attention(Attention::new(4).key_value_heads(2)),
            "self_attn.o",
            16,
        );
        let unit = x.rms_norm(&name("post_attention_layernorm"), 1e-6);
        x = x + dense(
            dense(unit, "mlp.gate", 20).swiglu(dense(unit, "mlp.up", 20)),
            "mlp.down",
            16,
        );
    }
    let logits = x.rms_norm("model.norm", 1e-6).linear_with(table, None);
    net.finish(logits.softmax_cross_entropy(next).mean()).unwrap()
}

fn batch(ids: Tensor, next: Tensor) -> Batch {
    let positions: Vec<_> = (0..ids.len()).map(|at| (at % ids.shape()[1]) as i64).collect();
    let positions = Tensor::new(ids.shape(), &positions).unwrap();
    Batch::new().with("ids", ids).with("positions", positions).with("next", next)
}

fn random_batch(samples: usize, length: usize) -> Batch {
    let [ids, next] =
        [0, 1].map(|seed| labels(&[samples, length], TOKENS as i64, seed + length as u64));
    batch(ids, next)
}

#[test]
fn both_kinds_have_the_gradients_that_transformers_finds() {
    for (file, program) in [("gpt2.safetensors", gpt2(0.0)), ("llama.safetensors", llama())] {
        assert_reference_gradients(&program, file, |get| batch(get("ids"), get("next")));
    }
}

#[test]
fn with_dropout_on_neither_the_layout_nor_recomputing_changes_a_bit() {
    let (program, optimizer) = (gpt2(0.2), Optimizer::adamw(0.01));
    let batches = [random_batch(6, 7), random_batch(5, 3), random_batch(6, 1)];
    let with = |layout: Strategy| run(&program, &optimizer, &layout, &batches);
    let one = with(strategy().microbatches(3));
    assert!(
        one.losses != run(&gpt2(0.0), &optimizer, &strategy().microbatches(3), &batches).losses
    );
    for stages in [2, 5] {
        assert!(one == with(strategy().microbatches(3).stages(stages).schedule(Schedule::GPipe)));
    }
    for (stages, precision) in [(1, Precision::F32), (7, Precision::F32), (3, Precision::BF16Mixed)]
    {
        let layout = strategy().microbatches(3).precision(precision);
        assert!(with(layout.clone()) == with(layout.stages(stages).recompute(Recompute::Block)));
    }
    let listing = program.inspect(&optimizer, &strategy().recompute(Recompute::Block)).unwrap();
    let again = |kind| {
        listing.ops().iter().filter(|op| op.role == Role::Recompute && op.kind == kind).count()
    };
    // A block's last dense layer is not needed again.
    assert_eq!([again("causal_attention"), again("linear")], [2, 4]);
    let refusal = llama().inspect(&optimizer, &strategy().recompute(Recompute::Block)).unwrap_err();
    assert_eq!(refusal.to_string(), "recompute: the model has no blocks");
    // A sample keeps its mask whichever microbatch and replica it falls in.
    let other = with(strategy().microbatches(2).replicas(2));
    assert!(one.losses.iter().zip(other.losses).all(|(one, other)| (one - other).abs() < 1e-4));
}

/// With heads of this width, a GPU sums each bias's gradient beside another kernel, unless the layout parts the two.
#[test]
fn in_bf16_no_cut_or_postponed_sum_changes_a_bit() {
    let (program, optimizer) = (gpt2_of([1, 1, 64], 0.0), Optimizer::adamw(0.01));
    let batches = [random_batch(4, 4), random_batch(3, 3)];
    let layout = || strategy().microbatches(2).precision(Precision::BF16);
    let with = |layout: Strategy| run(&program, &optimizer, &layout, &batches);
    let one = with(layout());
    assert!(one == with(layout().stages(2).schedule(Schedule::ZbH1)));
    let listing = program.inspect(&optimizer, &layout()).unwrap();
    let kinds = ["add", "causal_attention", "layer_norm", "gelu_tanh"];
    let cuts =
        listing.ops().iter().filter(|op| op.role == Role::Forward && kinds.contains(&&*op.kind));
    let cuts = Vec::from_iter(cuts.map(|op| op.outputs[0].clone()));
    assert_eq!(cuts.len(), 8, "{cuts:?}");
    assert!(one == with(layout().cut(cuts).schedule(Schedule::GPipe)));
}

#[test]
fn dropout_draws_afresh_for_each_seed_op_step_and_sample_and_not_in_evaluation() {
    // The loss is the share of the elements that two dropouts both keep, times 1 / 0.75².
    let trainer = |seed| {
        let net = Builder::seeded(seed);
        let x = net.input("x", &[20_000]) * net.parameter("one", &[], Init::Constant(1.0));
        let program = net.finish(x.dropout(0.25).dropout(0.25).mean()).unwrap();
        Trainer::new(&program, &Optimizer::sgd(0.0), &strategy()).unwrap()
    };
    let ones = |samples| {
        Batch::new()
            .with("x", Tensor::new(&[samples, 20_000], &vec![1.0f32; samples * 20_000]).unwrap())
    };
    let mut first = trainer(0);
    let steps = [
        first.step(&ones(1)),
        first.step(&ones(1)),
        trainer(1).step(&ones(1)),
        trainer(0).step(&ones(2)),
    ];
    let mut losses = steps.map(|step| step.unwrap().loss);
    assert_eq!(trainer(0).step(&ones(1)).unwrap().loss, losses[0]);
    losses.sort_by(f32::total_cmp);
    assert!(
        losses.is_sorted_by(|a, b| a < b) && losses[0] > 0.97 && losses[3] < 1.03,
        "{losses:?}"
    );
    assert_eq!(first.evaluate(Dataset::new(ones(3)).unwrap().batches(2)).unwrap().loss, 1.0);
}

#[test]
fn a_layer_that_does_not_fit_says_why() {
    type Layer = fn(Value) -> Value;
    let cases: [(Layer, &str); 7] = [
        (|x| x.causal_attention(5), "the features are not 15 heads"),
        (|x| x.causal_attention(Attention::new(3).key_value_heads(0)), "divide evenly"),
        (|x| x.mean_over(1).causal_attention(1), "it takes [batch, positions, features]"),
        (|x| x.rotary(&[1.0; 4]), "the features are not heads of 8"),
        (|x| x.dropout(1.0), "at least 0 and below 1"),
        (|x| x.layer_norm("norm", 0.0), "epsilon must be finite and above 0"),
        (|x| x.swiglu(x.slice(2, 0..1)), "the shapes differ"),
    ];
    for (layer, words) in cases {
        let net = Builder::new();
        let error =
            net.finish(layer(net.sequence("x", DType::F32, &[12])).mean()).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
