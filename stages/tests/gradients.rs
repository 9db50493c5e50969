//! Every op's gradient against finite differences of the `f64` oracle.
//!
//! Each operand is a parameter, spread over the batch by a random input, and the loss weighs each
//! element of the result at random. The gradients come from a lowered section on a real device,
//! whole and split.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use std::collections::HashMap;
use std::sync::Arc;
use sternwheel_kernels::{Activation, Binary as F, DType, Device, PoolKind, Scores, Tensor, naive};
use sternwheel_stages::Dim::{Batch, Fixed, Sequence};
use sternwheel_stages::ops::*;
use sternwheel_stages::*;

const DIMS: Dims = Dims { batch: 3, sequence: 4 };

fn every_row(rows: usize) -> Tensor {
    Tensor::new(&[rows], &(0..rows as i64).collect::<Vec<_>>()).unwrap()
}

#[derive(Default)]
struct Case {
    program: Program,
    /// The values of the inputs and parameters.
    given: HashMap<String, Tensor>,
}

impl Case {
    fn draw(&mut self, ty: &Type, low: f32, high: f32) -> String {
        let name = format!("v{}", self.given.len());
        let mut rng = ChaCha8Rng::seed_from_u64(self.given.len() as u64);
        let mut tensor = Tensor::zeros(ty.dtype, &DIMS.shape(&ty.dims));
        match ty.dtype {
            DType::I64 => tensor.as_mut_slice().fill_with(|| rng.random_range(low..high) as i64),
            _ => tensor.as_mut_slice().fill_with(|| rng.random_range(low..high)),
        }
        self.given.insert(name.clone(), tensor);
        name
    }

    fn input(&mut self, ty: Type, low: f32, high: f32) -> ValueId {
        let name = self.draw(&ty, low, high);
        self.program.input(&name, ty).unwrap()
    }

    fn weight(&mut self, shape: &[usize]) -> ValueId {
        let name = self.draw(&Type::fixed(DType::F32, shape), -1.0, 1.0);
        self.program.parameter(&name, Type::fixed(DType::F32, shape), Init::Xavier).unwrap()
    }

    /// An activation of `[batch, dims…]` through which a gradient flows.
    fn activation(&mut self, dims: &[Dim]) -> ValueId {
        let lens: Vec<_> =
            dims.iter().map(|&dim| Dims { batch: 1, sequence: 1 }.len(dim)).collect();
        let weight = self.weight(&lens);
        let spread = self.input(Type::new(DType::F32, [&[Batch], dims].concat()), -2.0, 2.0);
        self.op(Binary(F::Multiply), &[spread, weight])
    }

    fn batched(&mut self, shape: &[usize]) -> ValueId {
        self.activation(&Type::fixed(DType::F32, shape).dims)
    }

    fn probabilities(&mut self, shape: &[usize]) -> ValueId {
        let x = self.batched(shape);
        self.op(Activate(Activation::Sigmoid), &[x])
    }

    fn op(&mut self, op: impl Op + 'static, inputs: &[ValueId]) -> ValueId {
        self.program.push(op, inputs, None).unwrap()
    }

    fn oracle_loss(&self, program: &Program, nudge: (&str, usize, f64)) -> f64 {
        let mut values: HashMap<ValueId, Vec<f64>> = HashMap::new();
        for (id, value) in
            program.values().filter(|(_, value)| self.given.contains_key(&value.name))
        {
            let mut exact: Vec<f64> =
                self.given[&value.name].to_f32().into_iter().map(f64::from).collect();
            if value.name == nudge.0 {
                exact[nudge.1] += nudge.2;
            }
            values.insert(id, exact);
        }
        for node in program.nodes() {
            let operands = Operands::of(program, node, DIMS);
            let inputs: Vec<_> = node.inputs.iter().map(|input| values[input].as_slice()).collect();
            let mut output = [vec![0.0; operands.output.iter().product()]];
            naive::run(&node.op.lower(&operands), &inputs, &mut output);
            values.insert(node.result(), output[0].clone());
        }
        values[&program.nodes().last().unwrap().result()][0]
    }

    fn gradients(&self, program: &Program, split: bool) -> Vec<(String, Vec<f32>)> {
        let mut section =
            sections(&Arc::new(differentiate(program.clone(), &Default::default()).unwrap()))
                .remove(0);
        let Signature { parameters, forward, .. } = section.signature().clone();
        let zeros =
            |spec: &ParameterSpec| vec![Tensor::zeros(DType::F32, &spec.shape); spec.uses.len()];
        let mut weights = Parameters {
            values: parameters.iter().map(|spec| self.given[&spec.name].clone()).collect(),
            gradients: parameters.iter().map(zeros).collect(),
            // With every row listed, a sparse gradient lies as a dense one.
            rows: parameters
                .iter()
                .map(|spec| every_row(spec.shape.first().map_or(0, |&rows| rows)))
                .collect(),
            ..Parameters::default()
        };
        let context = &mut Context {
            fetch: None,
            sends: &mut [],
            sums: &mut Tensor::zeros(DType::F32, &[1]),
            device: &mut Device::cpu(1).unwrap(),
            scratch: &mut Tensor::default(),
            weights: &mut weights,
            version: 0,
            training: true,
            seeds: &Tensor::new(&[1], &[0.5f32]).unwrap(),
            on_finished: &mut |_, _, _| Ok(()),
        };
        let inputs = forward.receives.iter().map(|name| self.given[name].clone()).collect();
        let microbatch = [Microbatch { dims: DIMS, inputs, ..Microbatch::default() }];
        // Twice at half the seed, so that an op that overwrites its accumulator is caught.
        for _ in 0..2 {
            section.forward(context, &microbatch[0]).unwrap();
            if split {
                section.backward_input(context, &microbatch[0]).unwrap();
                context.scratch.as_mut_bytes().fill(0xff);
                section.backward_weights(context, &microbatch).unwrap();
            } else {
                section.backward(context, &microbatch[0]).unwrap();
            }
        }
        let total = |uses: Vec<Tensor>| {
            let add = |a: Vec<f32>, b: Vec<f32>| a.iter().zip(b).map(|(a, b)| a + b).collect();
            uses.iter().map(Tensor::to_f32).reduce(add).unwrap()
        };
        parameters
            .into_iter()
            .map(|spec| spec.name)
            .zip(weights.gradients.into_iter().map(total))
            .collect()
    }
}

#[track_caller]
fn check_within(tolerance: f64, build: impl FnOnce(&mut Case) -> ValueId) {
    let mut case = Case::default();
    let result = build(&mut case);
    let mut ty = case.program[result].ty.clone();
    if !ty.is_batched() {
        ty.dims.insert(0, Batch);
    }
    let weighting = case.input(ty, -1.0, 1.0);
    let weighted = case.op(Binary(F::Multiply), &[result, weighting]);
    let loss = case.program.mean(weighted, None).unwrap();
    let program = case.program.clone().finish(loss).unwrap();

    let gradients = case.gradients(&program, false);
    assert_eq!(gradients, case.gradients(&program, true), "I and W differ from B in\n{program}");
    for (name, gradient) in gradients {
        assert!(gradient.iter().any(|&slope| slope != 0.0), "{name} has no gradient in\n{program}");
        for (at, found) in gradient.into_iter().enumerate() {
            let [above, below] =
                [1e-6, -1e-6].map(|step| case.oracle_loss(&program, (&name, at, step)));
            let expected = (above - below) / 2e-6;
            let close = (f64::from(found) - expected).abs() <= tolerance * (1.0 + expected.abs());
            assert!(close, "{name}[{at}]: {found}, not {expected}, in\n{program}");
        }
    }
}

#[track_caller]
fn check(build: impl FnOnce(&mut Case) -> ValueId) {
    check_within(1e-5, build);
}

/// Checks an op whose first input is an activation, and whose others are weights.
#[track_caller]
fn check_layer(op: impl Op + 'static, input: &[usize], weights: &[&[usize]]) {
    check(|case| {
        let mut inputs = vec![case.batched(input)];
        inputs.extend(weights.iter().map(|shape| case.weight(shape)));
        case.op(op, &inputs)
    });
}

/// Checks an op on activations of these shapes, and again on weights.
#[track_caller]
fn check_both<O: Op + 'static>(op: impl Fn() -> O, shapes: &[&[usize]]) {
    for is_batched in [true, false] {
        check(|case| {
            let operand = |shape: &&[usize]| match is_batched {
                true => case.batched(shape),
                false => case.weight(&[&[2], *shape].concat()),
            };
            let inputs: Vec<_> = shapes.iter().map(operand).collect();
            case.op(op(), &inputs)
        });
    }
}

#[test]
fn products() {
    check_layer(Linear, &[5], &[&[4, 5], &[4]]);
    check_layer(Linear, &[2, 5], &[&[3, 5]]);
    check_layer(Matmul::PLAIN, &[5], &[&[5, 4]]);
    check_layer(Matmul::PLAIN, &[2, 5], &[&[5, 4]]);
    check_both(|| Matmul::PLAIN, &[&[2, 3, 5], &[2, 5, 4]]);
    check(|case| {
        let inputs = [case.weight(&[5]), case.weight(&[4, 5]), case.weight(&[4])];
        case.op(Linear, &inputs)
    });
}

#[test]
fn convolutions_and_pools() {
    let (stride, padding) = ([1, 1], [0, 0]);
    check_layer(Conv2d { stride, padding }, &[2, 5, 6], &[&[3, 2, 3, 3], &[3]]);
    check_layer(Conv2d { stride: [2, 3], padding: [1, 2] }, &[2, 6, 5], &[&[3, 2, 3, 2]]);
    for kind in [PoolKind::Max, PoolKind::Average] {
        check_both(|| Pool2d { kind, window: [2, 2], stride: [2, 2] }, &[&[2, 4, 6]]);
        check_both(|| Pool2d { kind, window: [3, 2], stride: [1, 2] }, &[&[2, 5, 5]]);
    }
}

#[test]
fn elementwise_ops() {
    for &activation in Activation::ALL {
        check_both(|| Activate(activation), &[&[7]]);
    }
    check_both(|| Scale(-1.5), &[&[3]]);
    for function in [F::Add, F::Subtract, F::Multiply] {
        check_both(|| Binary(function), &[&[2, 3], &[2, 3]]);
        check_both(|| Binary(function), &[&[2, 1, 3], &[1, 4, 1]]);
        check_layer(Binary(function), &[2, 3], &[&[3]]);
        check_layer(Binary(function), &[2, 3], &[&[]]);
    }
    check_within(2e-3, |case| {
        let x = case.batched(&[5]);
        let narrow = case.op(Cast(DType::F16), &[x]);
        case.op(Cast(DType::F32), &[narrow])
    });
}

#[test]
fn layout_ops_and_means() {
    check_both(|| Transpose(1, 3), &[&[2, 3, 4]]);
    check_both(|| Slice { axis: 2, range: 1..3 }, &[&[2, 4, 3]]);
    check_both(|| Concat(2), &[&[2, 1, 3], &[2, 4, 3], &[2, 2, 3]]);
    check_both(|| MeanOver(2), &[&[2, 4, 3]]);
    check_layer(Reshape(vec![Batch, Fixed(6)]), &[2, 3], &[]);
    check_layer(Expand(vec![Batch, Fixed(2), Fixed(3)]), &[1, 3], &[]);
    check(|case| {
        let x = case.activation(&[Sequence, Fixed(2)]);
        case.op(MeanOver(1), &[x])
    });
}

#[test]
fn lookups_in_a_parameter_and_in_a_computed_table() {
    for is_computed in [false, true] {
        check(|case| {
            let ids = case.input(Type::new(DType::I64, [Batch, Sequence]), 0.0, 5.0);
            let table = case.weight(&[5, 3]);
            let table = if is_computed { case.op(Scale(2.0), &[table]) } else { table };
            case.op(Embedding::default(), &[table, ids])
        });
    }
}

#[test]
fn losses() {
    check_both(|| Softmax, &[&[2, 5]]);
    check_both(|| Binary(F::SquaredError), &[&[3], &[3]]);
    check(|case| {
        let inputs = [case.probabilities(&[3]), case.probabilities(&[3])];
        case.op(Binary(F::BinaryCrossEntropy), &inputs)
    });
    for scores in [Scores::Logits, Scores::Probabilities] {
        check(|case| {
            let labels = case.input(Type::new(DType::I64, [Batch, Fixed(2)]), 0.0, 5.0);
            let x = case.probabilities(&[2, 5]);
            case.op(CrossEntropy(scores), &[x, labels])
        });
    }
}

#[test]
fn values_and_weights_with_several_readers() {
    check(|case| {
        let (x, weight) = (case.batched(&[4]), case.weight(&[4, 4]));
        let first = case.op(Linear, &[x, weight]);
        let first = case.op(Activate(Activation::Tanh), &[first]);
        let turned = case.op(Transpose(0, 1), &[weight]);
        let second = case.op(Linear, &[first, turned]);
        let square = case.op(Binary(F::Multiply), &[x, x]);
        case.op(Binary(F::Add), &[second, square])
    });
}

#[test]
fn transformer_layers() {
    use sternwheel_kernels::{Dropout as Thinning, Gate as Function};
    check_layer(Normalize { centers: true, epsilon: 0.01, offset: 0.0 }, &[2, 5], &[&[5], &[5]]);
    check_layer(Normalize { centers: false, epsilon: 0.01, offset: 1.0 }, &[5], &[&[5]]);
    check_layer(Normalize { centers: true, epsilon: 0.01, offset: 0.0 }, &[2, 5], &[]);
    for function in [Function::Gelu, Function::GeluTanh, Function::Silu] {
        check_both(|| Gate { function, is_gated: false }, &[&[5]]);
        check_both(|| Gate { function, is_gated: true }, &[&[5], &[5]]);
    }
    check_layer(Rotate::new(&[1.0, 0.3]), &[3, 8], &[]);
    check_layer(Rotate { frequencies: [0.7].into(), width: 4, factor: 1.3 }, &[3, 8], &[]);
    let thinning = Thinning { share: 0.4, key: 5 };
    let counters =
        |case: &mut Case| case.input(Type::new(DType::I64, [Batch, Fixed(2)]), 1.0, 99.0);
    check(|case| {
        let inputs = [case.batched(&[9]), counters(case)];
        case.op(Dropout(thinning), &inputs)
    });
    let scoring = sternwheel_kernels::Scoring { scale: 0.8, cap: Some(0.9), window: Some(2) };
    for (heads, groups, scoring, dropout) in
        [(2, 2, None, None), (4, 1, Some(scoring), Some(thinning))]
    {
        check(|case| {
            let mut inputs = vec![case.activation(&[Sequence, Fixed(18)])];
            inputs.extend(dropout.map(|_| counters(case)));
            case.op(Attention { heads, groups, scoring, dropout }, &inputs)
        });
    }
}
