//! Tries each GPU out.

use super::Device;
use crate::{Activation, DType, DeviceError, Gpu, Kernel, Product, Span, Tensor, cuda};

/// What there is of CUDA on this machine: a subject and a finding for each line.
pub fn gpu_report() -> Vec<(String, String)> {
    cuda::report(try_out)
}

/// Runs a product of the library's and a kernel of ours.
fn try_out(gpu: &Gpu) -> Result<(), DeviceError> {
    let mut device = Device::cuda(gpu, false)?;
    let x = device.place(Tensor::new(&[2], &[0.3f32, 0.4])?)?;
    let mut y = device.zeros(DType::F32, &[1])?;
    let product = Kernel::Product(Product {
        activation: Some(Activation::Tanh),
        ..Product::plain(1, [1, 2, 1])
    });
    device.launch(&product, &[Span::read(&x); 2], &[Span::write(&mut y)])?;
    match device.fetch(&y)?.to_f32()[0] {
        found if (found - 0.25f32.tanh()).abs() < 1e-5 => Ok(()),
        found => Err(DeviceError::Cuda(format!("it computes tanh(0.25) as {found}"))),
    }
}
