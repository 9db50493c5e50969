//! Writes the optimizers' formulas as CUDA, by running them on numbers that only take notes.

use crate::Rule;
use crate::kernel::rule::{Descent, Formula, Number};
use std::cell::RefCell;
use std::ops::{Add, Div, Mul};
use std::sync::LazyLock;

/// The most constants in a formula.
const CONSTANTS: usize = 8;

thread_local! {
    /// A formula's statements so far, and its constants.
    static NOTES: RefCell<(Vec<String>, Vec<f32>)> = RefCell::default();
}

static BODIES: LazyLock<Vec<String>> =
    LazyLock::new(|| Rule::EXAMPLES.iter().map(|&rule| trace(rule).0).collect());

/// The number of the statement that declares it.
#[derive(Clone, Copy)]
struct Variable(usize);

fn declare(value: String) -> Variable {
    NOTES.with_borrow_mut(|(statements, _)| {
        statements.push(format!("float v{} = {value};", statements.len()));
        Variable(statements.len() - 1)
    })
}

macro_rules! operators {
    ($($operator:ident $method:ident $sign:tt),*) => {$(
        impl $operator for Variable {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                declare(format!("v{} {} v{}", self.0, stringify!($sign), other.0))
            }
        }
    )*};
}

operators!(Add add +, Mul mul *, Div div /);

impl Number for Variable {
    fn of(constant: f64) -> Self {
        let count = NOTES.with_borrow_mut(|(_, constants)| {
            constants.push(constant as f32);
            constants.len()
        });
        declare(format!("constants[{}]", count - 1))
    }

    fn sqrt(self) -> Self {
        declare(format!("sqrtf(v{})", self.0))
    }
}

/// The statements that end a formula.
impl Descent<Variable> for &mut String {
    fn along<const S: usize>(self, formula: impl Formula<Variable, S>) {
        let state = std::array::from_fn(|n| declare(format!("state[{n}]")));
        let (direction, state) = formula(declare("g".into()), state);
        self.extend((0..S).map(|n| format!("state[{n}] = v{};", state[n].0)));
        *self += &format!("return v{};", direction.0);
    }
}

fn trace(rule: Rule) -> (String, Vec<f32>) {
    let mut ending = String::new();
    rule.descend([0, 1].map(|n| declare(format!("corrections[{n}]"))), &mut ending);
    let (statements, constants) = NOTES.take();
    (statements.concat() + &ending, constants)
}

/// Defines `FORMULAS`, the cases of a `switch`.
pub fn source() -> String {
    let cases = BODIES.iter().enumerate().map(|(kind, body)| format!("case {kind}: {{ {body} }}"));
    let cases = String::from_iter(cases).replace("float v", "[[maybe_unused]] float v");
    format!("#define CONSTANTS {CONSTANTS}\n#define FORMULAS {cases}\n")
}

/// A rule's case, and its constants.
pub fn parameters(rule: Rule) -> (usize, [f32; CONSTANTS]) {
    let (body, mut constants) = trace(rule);
    constants.resize(constants.len().max(CONSTANTS), 0.0);
    let kind = BODIES.iter().position(|known| *known == body).expect("each formula has an example");
    (kind, constants.try_into().expect("a formula has few constants"))
}
