//! Hand-written sections, with no program behind them: a chain of `y = w · x` on single numbers,
//! ending in a squared error. Each can be told to misbehave.

use std::sync::Arc;
use std::time::Duration;
use sternwheel_kernels::{DType, Rule, Shape, Tensor};
use sternwheel_runtime::schedule::Schedule;
use sternwheel_runtime::*;
use sternwheel_stages::*;

/// Called before each action with the section, the action's letter and the weights' version.
pub type Hook = Arc<dyn Fn(usize, char, u64) -> Result<(), SectionError> + Send + Sync>;

pub struct Multiply {
    index: usize,
    signature: Signature,
    hook: Hook,
}

pub fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(ToString::to_string).collect()
}

pub fn fill(tensor: &mut Tensor, values: impl Iterator<Item = f32>) {
    *tensor = vector(&values.collect::<Vec<_>>());
}

pub fn vector(values: &[f32]) -> Tensor {
    Tensor::new(&[values.len()], values).unwrap()
}

pub fn scalar_parameter(name: &str) -> ParameterSpec {
    ParameterSpec {
        name: name.into(),
        dtype: DType::F32,
        shape: Shape::from_slice(&[1]),
        uses: vec![Usage::Dense],
    }
}

impl Multiply {
    fn is_last(&self) -> bool {
        !self.signature.terms.is_empty()
    }

    /// The loss's gradient in each `y`.
    fn upstream(&self, context: &Context, microbatch: &Microbatch) -> Vec<f32> {
        if !self.is_last() {
            return microbatch.gradients[0].to_f32();
        }
        let (w, seed) = (context.weights.values[0].to_f32()[0], context.seeds.to_f32()[0]);
        let pairs = microbatch.inputs[0].to_f32().into_iter().zip(microbatch.inputs[1].to_f32());
        pairs.map(|(x, target)| seed * 2.0 * (w * x - target)).collect()
    }
}

impl Section for Multiply {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn forward(
        &mut self,
        context: &mut Context,
        microbatch: &Microbatch,
    ) -> Result<(), SectionError> {
        (self.hook)(self.index, 'F', context.version)?;
        let w = context.weights.values[0].to_f32()[0];
        let y = microbatch.inputs[0].to_f32().into_iter().map(|x| w * x);
        if self.is_last() {
            let errors =
                y.zip(microbatch.inputs[1].to_f32()).map(|(y, target)| (y - target).powi(2));
            context.sums.as_mut_slice::<f32>()[0] = errors.sum();
        } else {
            fill(&mut context.sends[0], y);
        }
        Ok(())
    }

    fn backward(
        &mut self,
        context: &mut Context,
        microbatch: &Microbatch,
    ) -> Result<(), SectionError> {
        (self.hook)(self.index, 'B', context.version)?;
        let (w, upstream) =
            (context.weights.values[0].to_f32()[0], self.upstream(context, microbatch));
        for (x, gradient) in microbatch.inputs[0].to_f32().into_iter().zip(&upstream) {
            context.weights.gradients[0][0].as_mut_slice::<f32>()[0] += x * gradient;
        }
        if let Some(send) = context.sends.first_mut() {
            fill(send, upstream.iter().map(|gradient| w * gradient));
        }
        Ok(())
    }
}

pub fn chain(count: usize, hook: &Hook) -> Vec<Box<dyn Section>> {
    let section = |index: usize| {
        let is_last = index + 1 == count;
        let when =
            |holds: bool, name: String| holds.then_some(name).into_iter().collect::<Vec<_>>();
        let (own, next) = (format!("h{index}"), format!("h{}", index + 1));
        let signature = Signature {
            parameters: vec![scalar_parameter(&format!("w{index}"))],
            backward: Ports {
                receives: when(!is_last, format!("d{next}")),
                sends: when(index > 0, format!("d{own}")),
            },
            forward: Ports {
                receives: [vec![own], when(is_last, "target".into())].concat(),
                sends: when(!is_last, next),
            },
            terms: if is_last { vec![0] } else { vec![] },
        };
        Box::new(Multiply { index, signature, hook: hook.clone() }) as Box<dyn Section>
    };
    (0..count).map(section).collect()
}

pub fn layout(stages: usize, replicas: usize, microbatches: usize) -> Layout {
    Layout {
        stages,
        replicas,
        threads: 1,
        microbatches: Microbatches::Count(microbatches),
        is_traced: false,
        // Every test's deadline: a hang becomes an error.
        stall_timeout: Duration::from_secs(30),
    }
}

pub fn sgd(rate: f64) -> Optimizer {
    Optimizer::new(Rule::Sgd, rate)
}

/// Starts sections that read `h0` and `target`, with every weight at 1.
pub fn start(
    sections: &dyn Fn() -> Vec<Box<dyn Section>>,
    optimizer: &Optimizer,
    layout: Layout,
) -> Result<Pipeline, Error> {
    start_among(sections, optimizer, (layout, &Schedule::OneFOneB), None)
}

pub fn start_among(
    sections: &dyn Fn() -> Vec<Box<dyn Section>>,
    optimizer: &Optimizer,
    (layout, schedule): (Layout, &Schedule),
    world: Option<&World>,
) -> Result<Pipeline, Error> {
    let feed = |name: &str| Feed {
        is_free: false,
        name: name.into(),
        ty: Type::new(DType::F32, [Dim::Batch]),
        limit: None,
    };
    let objective = Objective {
        can_pack: false,
        feeds: vec![feed("h0"), feed("target")],
        terms: vec![Count::Elements(vec![Dim::Batch])],
        loss: Score::term(0),
        ..Objective::default()
    };
    let built = sections();
    let parameters = built.iter().flat_map(|section| &section.signature().parameters);
    let reduction = if layout.replicas > 1 { Reduction::AllReduce } else { Reduction::None };
    let plan = &UpdatePlan::for_parameters(parameters, optimizer, reduction, None);
    let initial = &|spec: &ParameterSpec| {
        Ok(Tensor::new(&spec.shape, &vec![1.0f32; spec.shape.iter().product()])?)
    };
    let assembly = Assembly::new(layout, world.map(|world| (world, Terms::new())))?;
    Pipeline::start(
        &Model { objective, plan, schedule, sections, initial },
        &Hardware::Cpu,
        assembly,
    )
}

pub fn well_behaved() -> Hook {
    Arc::new(|_, _, _| Ok(()))
}

pub fn batch(x: &[f32], target: &[f32]) -> Batch {
    Batch::new().with("h0", vector(x)).with("target", vector(target))
}

pub fn weights(pipeline: &mut Pipeline) -> Vec<f32> {
    pipeline.weights([].into()).unwrap().values().flat_map(Tensor::to_f32).collect()
}
