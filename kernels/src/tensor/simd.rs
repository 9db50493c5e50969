//! The choice of vector instructions, made at run time.

use pulp::Arch;
use std::fmt;

/// Compiles the body once for each instruction set and runs the one that `arch` names.
/// What the body calls is vectorised only if it is inlined.
macro_rules! vectorized {
    ($arch:expr, $body:expr) => {
        $arch.dispatch($crate::tensor::simd::once(
            #[inline(always)]
            || $body,
        ))
    };
}
pub(crate) use vectorized;

/// A closure that could run twice is called through a shim, which the compiler may leave out of line
/// and so without the vector instructions.
#[inline(always)]
pub fn once<R, F: FnOnce() -> R>(closure: F) -> F {
    closure
}

/// Vector instructions that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct InstructionSet(Arch);

impl InstructionSet {
    /// The widest.
    pub fn best() -> Self {
        Self(Arch::new())
    }

    /// All of them, narrowest first.
    pub fn available() -> Vec<Self> {
        let mut sets = vec![Arch::Scalar];
        #[cfg(target_arch = "x86_64")]
        {
            sets.extend(pulp::x86::V3::try_new().map(Arch::V3));
            sets.extend(pulp::x86::V4::try_new().map(Arch::V4));
        }
        #[cfg(target_arch = "aarch64")]
        sets.extend(pulp::aarch64::Neon::try_new().map(Arch::Neon));
        sets.into_iter().map(Self).collect()
    }

    pub(crate) fn arch(self) -> Arch {
        self.0
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            #[cfg(target_arch = "x86_64")]
            Arch::V3(_) => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Arch::V4(_) => "AVX-512",
            #[cfg(target_arch = "aarch64")]
            Arch::Neon(_) => "NEON",
            _ => "scalar",
        })
    }
}
