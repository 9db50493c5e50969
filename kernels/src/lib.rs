//! Tensors, devices, and the arithmetic on them. This crate knows nothing of programs or actors.
//!
//! A [`Kernel`] is a description of work. A [`Device`] runs it over [`Span`]s of memory that it
//! does not own, and [`naive`] runs the same description in `f64` as its oracle.
//!
//! Every kernel gives the same bits for any number of threads: work is divided by output, never
//! along a sum.
//!
//! A module may import only those to its right. An op's file has one name in all three back ends.
//!
//! ```text
//! device > cpu, cuda, naive > kernel > tensor
//! ```
//!
//! ```
//! use sternwheel_kernels::{Activation, Device, DType, Kernel, Span, Tensor};
//!
//! let x = Tensor::new(&[3], &[-1.0f32, 0.0, 2.0])?;
//! let mut y = Tensor::zeros(DType::F32, &[3]);
//! let relu = Kernel::Activate(Activation::Relu);
//! Device::cpu(1)?.launch(&relu, &[Span::read(&x)], &[Span::write(&mut y)])?;
//! assert_eq!(y.to_f32(), [0.0, 0.0, 2.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![allow(unsafe_code, reason = "kernels address memory directly")]
#![cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only CUDA calls some of it"))]
// A library leaves the terminal and the process to its caller.
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr, clippy::exit))]

mod cpu;
#[cfg_attr(not(feature = "cuda"), path = "cuda/absent.rs")]
mod cuda;
mod device;
mod error;
mod files;
mod kernel;
pub mod naive;
mod tensor;
mod variables;

pub use cuda::{Communicator, Gpu, Nccl};
#[cfg(feature = "cuda")]
pub use cuda::{Unit, compile_kernels};
pub use device::{Device, Ready, Stamp, gpu_report};
pub use error::{DeviceError, Stray};
pub use files::{
    cache_folder, checksum_of, expand_home, map_cached, read_cached, write_cached, write_whole,
};
pub use kernel::*;
pub use tensor::lent::Lent;
pub use tensor::meter::Meter;
pub use tensor::simd::InstructionSet;
pub use tensor::span::{Span, Spans};
pub use tensor::{ALIGNMENT, DType, Element, Shape, Tensor, TensorError, host_copy};
pub use variables::{LOCAL_RANKS, SELECTED_GPUS};
