//! The gradient actors against Paddle's own optimizer steps, with the parameters on two stages.

use crate::scripted::*;
use serde_json::Value as Json;
use sternwheel_kernels::{Rule, Shape};
use sternwheel_runtime::{Pipeline, Purpose::Train};
use sternwheel_stages::*;

/// One parameter, whose gradient in each step is given.
struct Given(Signature, Vec<Vec<f32>>);

impl Section for Given {
    fn signature(&self) -> &Signature {
        &self.0
    }

    fn forward(&mut self, _: &mut Context, _: &Microbatch) -> Result<(), SectionError> {
        Ok(())
    }

    fn backward(&mut self, context: &mut Context, _: &Microbatch) -> Result<(), SectionError> {
        context.weights.gradients[0][0] = vector(&self.1.remove(0));
        Ok(())
    }
}

fn two_stages(gradients: [(&str, Vec<Vec<f32>>); 2], optimizer: &Optimizer) -> Pipeline {
    let section = |(stage, (name, steps)): (usize, &(&str, Vec<Vec<f32>>))| {
        let spec =
            ParameterSpec { shape: Shape::from_slice(&[steps[0].len()]), ..scalar_parameter(name) };
        let signature = Signature {
            parameters: vec![spec],
            terms: (0..stage).collect(),
            ..Signature::default()
        };
        Box::new(Given(signature, steps.clone())) as Box<dyn Section>
    };
    start(&|| gradients.iter().enumerate().map(section).collect(), optimizer, layout(2, 1, 1))
        .unwrap()
}

fn floats(json: &Json) -> Vec<f32> {
    json.as_array().unwrap().iter().map(|x| x.as_f64().unwrap() as f32).collect()
}

fn optimizer(settings: &Json) -> Optimizer {
    let number = |key: &str, default: f64| settings[key].as_f64().unwrap_or(default);
    let adam = Rule::Adam {
        betas: [number("beta1", 0.9), number("beta2", 0.999)],
        epsilon: number("epsilon", 1e-8) as f32,
    };
    let (momentum, nesterov) = (number("momentum", 0.9) as f32, settings["use_nesterov"] == true);
    let l2 = Decay::L2(number("l2_decay", 0.0) as f32);
    let (rule, decay) = match settings["type"].as_str().unwrap() {
        "SGD" => (Rule::Sgd, l2),
        "Momentum" => (Rule::Momentum { momentum, nesterov }, l2),
        "Adam" => (adam, l2),
        "AdamW" => (adam, Decay::Decoupled(number("weight_decay", 0.01) as f32)),
        "Adagrad" => {
            let (epsilon, initial) =
                (number("epsilon", 1e-6), number("initial_accumulator_value", 0.0));
            (Rule::Adagrad { epsilon: epsilon as f32, initial: initial as f32 }, l2)
        }
        other => panic!("no optimizer {other}"),
    };
    let mut rate = Rate::constant(number("learning_rate", 0.001));
    if let Some(boundaries) = settings["piecewise"]["boundaries"].as_array() {
        let value = |index: usize| settings["piecewise"]["values"][index].as_f64().unwrap();
        let change = |(index, step): (usize, &Json)| (step.as_u64().unwrap(), value(index + 1));
        rate = Rate {
            curve: Curve::Piecewise(boundaries.iter().enumerate().map(change).collect()),
            ..Rate::constant(value(0))
        };
    }
    Optimizer {
        rate,
        decay,
        clip_norm: settings["clip_global_norm"].as_f64(),
        ..Optimizer::new(rule, 0.0)
    }
}

#[test]
fn dense_updates_match_paddle() {
    let reference: Json =
        serde_json::from_str(include_str!("../../../tests/data/optimizers.json")).unwrap();
    let dense = &reference["dense"];
    let steps_of = |name| {
        (name, dense["grads"].as_array().unwrap().iter().map(|step| floats(&step[name])).collect())
    };
    let mut checked = 0;
    for (case, expected) in dense["cases"].as_object().unwrap() {
        let optimizer = optimizer(&expected["optimizer"]);
        let mut pipeline = two_stages(["w", "b"].map(steps_of), &optimizer);
        let initial =
            ["w", "b"].map(|name| (name.into(), vector(&floats(&dense["initial"][name]))));
        pipeline.set_weights(initial.into()).unwrap();
        for (step, expected) in expected["steps"].as_array().unwrap().iter().enumerate() {
            let outcome = pipeline.run(Train, &batch(&[0.0], &[0.0])).unwrap();
            assert_eq!(Some(outcome.rate), expected["learning_rate"].as_f64(), "{case}");
            if let Some(norm) = outcome.decision.gradient_norm {
                assert!((norm - dense["grad_global_norms"][step].as_f64().unwrap()).abs() < 1e-5);
            }
            for (name, found) in pipeline.weights([].into()).unwrap() {
                for (found, expected) in
                    found.to_f32().into_iter().zip(floats(&expected[&name]["param"]))
                {
                    assert!(
                        (found - expected).abs() < 1e-5,
                        "{case}, step {step}: {found}, not {expected}"
                    );
                }
            }
        }
        checked += 1;
    }
    assert_eq!(checked, 20);
}

#[test]
fn stages_clip_by_the_global_norm_and_not_their_own() {
    let optimizer = Optimizer { clip_norm: Some(1.0), ..sgd(1.0) };
    let mut pipeline = two_stages([("a", vec![vec![3.0]]), ("b", vec![vec![4.0]])], &optimizer);
    assert_eq!(
        pipeline.run(Train, &batch(&[0.0], &[0.0])).unwrap().decision.gradient_norm,
        Some(5.0)
    );
    assert_eq!(weights(&mut pipeline), [1.0 - 3.0 * 0.2, 1.0 - 4.0 * 0.2]);
}

#[test]
fn a_gradient_that_is_not_finite_is_not_clipped_into_the_weights() {
    let optimizer = Optimizer { clip_norm: Some(1.0), ..sgd(1.0) };
    let mut pipeline =
        two_stages([("a", vec![vec![3.0]]), ("b", vec![vec![f32::INFINITY]])], &optimizer);
    let error = pipeline.run(Train, &batch(&[0.0], &[0.0])).unwrap_err();
    assert_eq!(error.to_string(), "step 1, stage 1: the gradient of `b` is not finite");
}
