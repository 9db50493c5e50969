//! Runs of launches that a device can do in one pass over memory, with the bits of doing them apart.

use super::{Binary, Kernel, RowMove, Rows, Store};

/// A run of launches: a body, and then the sums over rows that it can find on its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fusion {
    /// How it starts.
    pub body: Body,
    /// For each kind of [`Sum`], where it is in the run.
    sums: [Option<u8>; 3],
}

/// The launches of a [`Fusion`] that come before any sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// A product and an add of its result, which may then be left unwritten. So LoRA's change joins the
    /// base product's result.
    ProductAdd,
    /// Two lookups, as of tokens and positions, and the add of their results, which may then be left unwritten.
    LookupsAdd,
    /// An add, as to a residual stream, and a norm of its result.
    AddNormalize,
    /// A norm's gradient and an add of that, which may then be left unwritten.
    NormalizeGradientAdd,
    /// The gradients of a gated function's two inputs.
    GateGradients,
    /// One launch.
    Single,
}

/// What a sum that follows a body finds.
#[derive(Clone, Copy)]
pub(crate) enum Sum {
    /// The gradient of a norm's weight.
    Weight,
    /// That of its bias.
    Bias,
    /// The sum of the body's result, which is the gradient of the bias before it.
    Result,
}

/// A launch, with names for its operands.
pub struct Named<'a, T> {
    /// What it runs.
    pub kernel: &'a Kernel,
    /// In the kernel's order.
    pub inputs: &'a [T],
    /// Its first output.
    pub result: T,
    /// Whether just one launch reads the result, and nothing else.
    pub is_read_once: bool,
}

impl Fusion {
    /// That of the longest run at the start of these launches.
    pub fn of<T: PartialEq>(launches: &[Named<T>]) -> Option<Self> {
        let mut fusion = Self { body: Body::of(launches), sums: [None; 3] };
        let (body, rest) = launches.split_at_checked(fusion.body.launches())?;
        for (sum, at) in rest.iter().map_while(|next| Sum::of(body, next)).zip(body.len() as u8..) {
            if *fusion.sums[sum as usize].get_or_insert(at) != at {
                break;
            }
        }
        Some(fusion).filter(|fusion| fusion.launches() > 1)
    }

    /// How many the run has.
    pub fn launches(self) -> usize {
        self.body.launches() + self.sums.iter().flatten().count()
    }

    /// Where in the run this sum is.
    #[cfg(feature = "cuda")]
    pub(crate) fn position(self, sum: Sum) -> Option<usize> {
        self.sums[sum as usize].map(usize::from)
    }
}

impl Body {
    pub(crate) fn launches(self) -> usize {
        match self {
            Self::Single => 1,
            Self::LookupsAdd => 3,
            _ => 2,
        }
    }

    fn of<T: PartialEq>(launches: &[Named<T>]) -> Self {
        let [first, second, rest @ ..] = launches else { return Self::Single };
        let (before, after, result) = (first.inputs, second.inputs, &first.result);
        match (first.kernel, second.kernel) {
            (Kernel::Product(product), _) if second.adds(first) && product.store == Store::Set => {
                Self::ProductAdd
            }
            (lookup, other)
                if lookup.is_lookup()
                    && lookup == other
                    && rest.first().is_some_and(|add| add.adds(first) && add.adds(second)) =>
            {
                Self::LookupsAdd
            }
            (Kernel::NormalizeGradient(_), _) if second.adds(first) => Self::NormalizeGradientAdd,
            (add, Kernel::Normalize(_))
                if add.is_plain_add() && after[0] == *result && !after[1..].contains(result) =>
            {
                Self::AddNormalize
            }
            (Kernel::GateGradient(one), Kernel::Gate(other))
                if one == other && before.len() == 3 && before[..2] == *after =>
            {
                Self::GateGradients
            }
            _ => Self::Single,
        }
    }
}

impl Sum {
    /// What `next` finds, if `body` can find it on its way.
    fn of<T: PartialEq>(body: &[Named<T>], next: &Named<T>) -> Option<Self> {
        let (given, result) = (body[0].inputs, &body[body.len() - 1].result);
        let summed = next.kernel.summed_columns();
        let sums = |value: &T, width| summed == Some(width) && next.inputs[0] == *value;
        match (body[0].kernel, next.kernel) {
            (
                Kernel::NormalizeGradient(own),
                Kernel::NormalizeWeightGradient(sizes, Store::Add),
            ) => (own == sizes && given[..2] == *next.inputs).then_some(Self::Weight),
            (
                Kernel::NormalizeGradient(own) | Kernel::NormalizeWeightGradient(own, Store::Add),
                _,
            ) if sums(&given[1], own.width) => Some(Self::Bias),
            (Kernel::NormalizeGradient(own), _) => sums(result, own.width).then_some(Self::Result),
            (Kernel::AttentionGradient(sizes), _) => {
                sums(result, sizes.pitches()[0]).then_some(Self::Result)
            }
            (Kernel::GateGradient(_), _) if body.len() == 1 => {
                sums(result, summed?).then_some(Self::Result)
            }
            _ => None,
        }
    }
}

impl<T: PartialEq> Named<'_, T> {
    /// Whether this adds the other's result to something, and is its only reader.
    fn adds(&self, other: &Self) -> bool {
        self.kernel.is_plain_add() && self.inputs.contains(&other.result) && other.is_read_once
    }
}

impl Kernel {
    /// With no broadcasting.
    fn is_plain_add(&self) -> bool {
        matches!(self, Self::Binary { op: Binary::Add, left, right, .. } if left == right)
    }

    fn is_lookup(&self) -> bool {
        let Self::Rows(RowMove { from, to, store, .. }) = *self else { return false };
        matches!((from, to, store), (Rows::Table { .. }, Rows::InOrder, Store::Set))
    }

    /// Whether a fusion that starts with it may sum its result's rows.
    pub fn can_sum_rows(&self) -> bool {
        matches!(
            self,
            Self::NormalizeGradient(_) | Self::GateGradient(_) | Self::AttentionGradient(_)
        )
    }

    /// The length of the last axis, if this adds a sum over all the others to its output.
    pub fn summed_columns(&self) -> Option<usize> {
        let Self::Sum { from, to, factor: 1.0, store: Store::Add } = self else { return None };
        from.last().copied().filter(|&width| to[..] == [width])
    }
}
