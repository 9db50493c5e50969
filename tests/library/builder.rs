//! The builder's checks, the cut, and the listing.

use crate::support::*;
use sternwheel::*;

#[track_caller]
fn assert_refused(expected: &str, build: impl for<'a> FnOnce(&'a Builder, Value<'a>) -> Value<'a>) {
    let net = Builder::new();
    let message =
        net.finish(build(&net, net.input("x", &[2, 4, 4])).mean()).unwrap_err().to_string();
    assert!(message.starts_with(file!()) && message.contains(expected), "{message}");
}

#[test]
fn the_first_mistake_is_reported_at_its_line() {
    let net = Builder::new();
    let (wrong, line) = (net.input("x", &[3]).max_pool2d(2, 2), line!());
    let error = net.finish(wrong.flatten().linear("fc", 0).mean()).unwrap_err().to_string();
    assert!(error.starts_with(&format!("{}:{line}:", file!())), "{error}");
    assert!(error.ends_with(
        "max_pool2d(x: f32[batch, 3]): it takes images of [batch, channels, height, width]"
    ));
}

#[test]
fn wrong_shapes_types_and_names_are_refused() {
    assert_refused("a window of [5, 5] does not fit in an image of [4, 4]", |_, x| {
        x.conv2d("c", Conv2d::new(1, 5))
    });
    assert_refused("window and stride must be at least 1", |_, x| x.avg_pool2d(2, 0));
    assert_refused("a tensor holds between 1 and", |_, x| {
        x.conv2d("c", Conv2d::new(1, 1).padding(usize::MAX))
    });
    assert_refused("a tensor holds between 1 and", |_, x| x.linear("fc", usize::MAX));
    assert_refused("f32[batch, 31] holds another number of elements", |_, x| x.reshape(&[31]));
    assert_refused("the inner axes differ: 4 and 3", |net, x| {
        x.matmul(net.parameter("w", &[3, 4], Init::Xavier))
    });
    assert_refused("2..5 is not a part of 0..4", |_, x| x.slice(2, 2..5));
    assert_refused("there is no axis 7", |_, x| x.concat(7, &[x]));
    assert_refused("the other axes differ", |_, x| x.concat(1, &[x.slice(2, 0..1)]));
    assert_refused("the element types differ", |_, x| x + x.cast(DType::F16));
    assert_refused("it takes floats", |net, _| net.labels("label").relu());
    assert_refused("the labels must be i64[batch, 2, 4]", |net, x| {
        x.softmax_cross_entropy(net.labels("label"))
    });
    assert_refused("prediction and target differ in shape", |_, x| {
        x.squared_error(x.slice(1, 0..1))
    });
    assert_refused("the name `fc.weight` is already taken", |_, x| {
        x.linear("fc", 4).linear("fc", 4)
    });
    for groups in [0, 3] {
        let cause = format!("2 channels do not divide into {groups} groups");
        assert_refused(&cause, |_, x| x.group_norm("norm", groups, 1e-5));
    }
    assert_refused("group_norm(x: f32[batch, 2, 4, 4]): epsilon must be", |_, x| {
        x.group_norm("norm", 1, 0.0)
    });
    assert_refused("it takes [batch, channels, …] with no sequence", |net, _| {
        net.sequence("words", DType::F32, &[4]).group_norm("norm", 1, 1e-5)
    });
    assert_refused("these are logits; use `softmax_cross_entropy`", |net, x| {
        x.linear("fc", 3).flatten().cross_entropy(net.labels("label"))
    });
    assert_refused("these are logits; apply `sigmoid` first", |_, x| {
        x.conv2d("c", Conv2d::new(2, 1)).binary_cross_entropy(x)
    });
    assert_refused("cannot be a name", |_, x| x.linear("a@b", 4));
    assert_refused("a value belongs to another builder", |_, x| {
        x + Box::leak(Box::new(Builder::new())).input("y", &[])
    });
}

#[test]
fn no_op_may_mix_samples() {
    assert_refused("the batch must stay the first axis", |_, x| x.transpose(0, 1));
    assert_refused("the batch must stay the first axis", |_, x| x.mean_over(0));
    assert_refused("the batch must stay the first axis", |net, _| {
        net.input("a", &[]) + net.input("b", &[1])
    });
    assert_refused("axis 0 is the batch", |_, x| x.slice(0, 0..1));
    assert_refused("it has no axis of classes", |net, _| net.input("a", &[]).softmax());
    assert_refused("it has no batch axis", |net, _| net.parameter("w", &[3], Init::Xavier));
}

#[test]
fn no_layer_is_silently_dropped() {
    assert_refused("the loss depends on no trainable parameter", |_, x| x.relu());
    assert_refused("parameter `unused.weight`: the loss does not depend on it", |_, x| {
        let _ = x.linear("unused", 2);
        x.linear("used", 2)
    });
}

#[test]
fn guards_must_cover_every_op_and_lead_one_way() {
    assert_refused("`b` is outside every stage guard", |net, x| {
        net.on_stage(0, || x.linear("a", 2)).linear("b", 2)
    });
    assert_refused("stage 0 has no op", |net, x| net.on_stage(usize::MAX, || x.linear("a", 2)));
    assert_refused("`b` on stage 0 reads `a` from the later stage 1", |net, x| {
        net.on_stage(0, || net.on_stage(1, || x.linear("a", 2)).linear("b", 2))
    });
}

fn stages_of_layers(program: &Program, strategy: Strategy) -> Vec<usize> {
    let listing = program.inspect(&Optimizer::sgd(0.1), &strategy).unwrap();
    listing.ops().iter().filter(|op| op.kind == "linear").map(|op| op.stage).collect()
}

#[test]
fn a_strategy_keeps_merges_or_subdivides_the_guards() {
    let net = Builder::new();
    let mut x = net.input("x", &[256]);
    for (layer, stage) in [0, 1, 1, 1, 2, 2].into_iter().enumerate() {
        x = net.on_stage(stage, || x.linear(&format!("l{layer}"), 256));
    }
    let program = net.finish(x.mean()).unwrap();
    assert_eq!(stages_of_layers(&program, strategy()), [0, 1, 1, 1, 2, 2]);
    assert_eq!(stages_of_layers(&program, strategy().stages(1)), [0; 6]);
    assert_eq!(stages_of_layers(&program, strategy().stages(2)), [0, 0, 0, 0, 1, 1]);
    assert_eq!(stages_of_layers(&program, strategy().stages(6)), [0, 1, 2, 3, 4, 5]);
    assert_eq!(stages_of_layers(&program, strategy().cut(["l2"])), [0, 0, 1, 1, 1, 1]);
}

#[test]
fn a_cut_at_a_prefix_is_at_its_first_layer_unless_a_layer_has_that_very_name() {
    let net = Builder::new();
    let names = ["stem", "b10.up", "b1.up", "b1.down", "b2.up", "b2"];
    let x = names.iter().fold(net.input("x", &[2]), |x, name| x.linear(name, 2));
    let program = net.finish(x.mean()).unwrap();
    assert_eq!(stages_of_layers(&program, strategy().cut(["b1", "b2"])), [0, 0, 1, 1, 1, 2]);
}

#[test]
fn a_generated_name_has_no_prefix() {
    let net = Builder::new();
    let program = net.finish(net.input("x", &[2]).linear("a", 2).relu().mean()).unwrap();
    let cut = |at| program.inspect(&Optimizer::sgd(0.1), &strategy().cut([at]));
    assert!(cut("relu").unwrap_err().to_string().contains("no layer `relu`; it has a, relu.1"));
    assert_eq!(cut("relu.1").unwrap().ops().iter().map(|op| op.stage).max(), Some(1));
}

#[test]
fn what_may_be_probabilities_is_not_refused_as_logits() {
    let net = Builder::new();
    let (x, labels) = (net.input("x", &[3]), net.labels("label"));
    let experts = net.parameter("experts", &[3, 5], Init::Xavier).softmax().transpose(0, 1);
    let mixture = x.softmax().linear_with(experts, None).cross_entropy(labels);
    let vouched = (x.linear("fc", 5) * 1.0).cross_entropy(labels);
    net.finish((mixture + vouched).mean()).unwrap();
}

#[test]
fn the_automatic_cut_balances_cost_and_not_the_count_of_layers() {
    let net = Builder::new();
    let mut x = net.input("x", &[64]);
    for (layer, width) in [64, 64, 64, 1024, 64].into_iter().enumerate() {
        x = x.linear(&format!("l{layer}"), width);
    }
    assert_eq!(
        stages_of_layers(&net.finish(x.mean()).unwrap(), strategy().stages(2)),
        [0, 0, 0, 0, 1]
    );
}

#[test]
fn the_listing_shows_all_that_runs() {
    let net = Builder::new();
    let hidden = net.on_stage(0, || net.input("x", &[3]).linear("a", Linear::new(2).bias(None)));
    let loss = net.on_stage(1, || hidden.tanh().mean());
    let listing = net
        .finish(loss)
        .unwrap()
        .inspect(&Optimizer::adamw(0.1).clip_norm(1.0), &strategy().replicas(2));
    let expected = "\
input      x: f32[batch, 3]
parameter  a.weight: f32[2, 3]

section 0
  forward          a: f32[batch, 2] = linear(x, a.weight)
  weight_gradient  a.weight@GRAD: f32[2, 3] += matmul(a@GRAD, x; left transposed)
  update           a.weight@GRAD.mean: f32[2, 3] = allreduce(a.weight@GRAD)
  update           a.weight@GRAD.norm: f32[] = norm(a.weight@GRAD.mean)
  update           @CLIP: f32[] = clip_by_global_norm(a.weight@GRAD.norm; limit 1)
  update           a.weight@NEXT: f32[2, 3] = adamw(a.weight, a.weight@GRAD.mean, @CLIP; weight decay 0.01)

section 1
  forward          tanh.1: f32[batch, 2] = tanh(a)
  forward          sum.2: f32[] = sum(tanh.1)
  input_gradient   tanh.1@GRAD: f32[batch, 2] = expand(sum.2@GRAD)
  input_gradient   a@GRAD: f32[batch, 2] = tanh_grad(tanh.1, tanh.1@GRAD)
";
    assert_eq!(listing.unwrap().to_string(), expected);
}
