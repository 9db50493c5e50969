//! Makes seeded operands, and holds a kernel's results on each device to its oracle's.

#![allow(dead_code, reason = "each test program uses a part")]

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sternwheel_kernels::*;

/// The tests run on the CPU, unless `STERNWHEEL_TEST_DEVICE` is `cuda`.
pub fn is_on_gpu() -> bool {
    std::env::var_os("STERNWHEEL_TEST_DEVICE").is_some_and(|name| name == "cuda")
}

pub fn gpu(allows_tf32: bool) -> Device {
    Device::cuda(&Gpu::for_devices(1).unwrap()[0], allows_tf32).unwrap()
}

pub fn device() -> Device {
    if is_on_gpu() { gpu(false) } else { Device::cpu(1).unwrap() }
}

pub struct Bench {
    pub rng: ChaCha8Rng,
    /// Groups of devices that must agree in every bit: 1, 2 and 5 threads of one instruction set,
    /// or a GPU twice.
    devices: Vec<(String, Vec<Device>)>,
}

pub fn launch(
    device: &mut Device,
    kernel: &Kernel,
    inputs: &[Tensor],
    outputs: &[Tensor],
) -> Vec<Tensor> {
    try_launch(device, kernel, inputs, outputs, 0).unwrap()
}

/// Each operand lies between `margin` elements, which no kernel may change.
pub fn try_launch(
    device: &mut Device,
    kernel: &Kernel,
    inputs: &[Tensor],
    outputs: &[Tensor],
    margin: usize,
) -> Result<Vec<Tensor>, DeviceError> {
    let edge = |tensor: &Tensor| vec![0x7f; margin * tensor.dtype().size()];
    let mut place = |tensor: &Tensor| {
        let mut whole = Tensor::zeros(tensor.dtype(), &[tensor.len() + 2 * margin]);
        whole
            .as_mut_bytes()
            .copy_from_slice(&[&edge(tensor), tensor.as_bytes(), &edge(tensor)].concat());
        device.place(whole).unwrap()
    };
    let [read, mut written] =
        [inputs, outputs].map(|side| Vec::from_iter(side.iter().map(&mut place)));
    fn inner(span: Span, margin: usize) -> Span {
        span.slice(margin..span.count() - margin)
    }
    let sources: Vec<_> = read.iter().map(|tensor| inner(Span::read(tensor), margin)).collect();
    let targets: Vec<_> =
        written.iter_mut().map(|tensor| inner(Span::write(tensor), margin)).collect();
    device.launch(kernel, &sources, &targets)?;
    device.wait()?;
    let mut outputs = outputs.to_vec();
    for (output, whole) in outputs.iter_mut().zip(&written) {
        let (whole, edge) = (device.fetch(whole)?, edge(output));
        let own =
            whole.as_bytes().strip_prefix(&edge[..]).and_then(|rest| rest.strip_suffix(&edge[..]));
        output.as_mut_bytes().copy_from_slice(own.expect("the kernel wrote outside its output"));
    }
    Ok(outputs)
}

pub fn vector<T: Element>(values: &[T]) -> Tensor {
    Tensor::new(&[values.len()], values).unwrap()
}

fn exact(tensors: &[Tensor]) -> Vec<Vec<f64>> {
    tensors.iter().map(|tensor| tensor.to_f32().into_iter().map(f64::from).collect()).collect()
}

impl Bench {
    pub fn new() -> Self {
        let on_cpu = |set: InstructionSet| {
            (
                set.to_string(),
                [1, 2, 5].map(|threads| Device::eager_cpu(threads, set).unwrap()).into(),
            )
        };
        let devices = match is_on_gpu() {
            true => vec![("GPU".into(), vec![gpu(false), gpu(false)])],
            false => InstructionSet::available().into_iter().map(on_cpu).collect(),
        };
        Self { rng: ChaCha8Rng::seed_from_u64(7), devices }
    }

    pub fn devices(&mut self) -> impl Iterator<Item = &mut Device> {
        self.devices.iter_mut().flat_map(|group| &mut group.1)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.random_range(0..choices.len())]
    }

    pub fn between(&mut self, len: usize, low: f32, high: f32) -> Tensor {
        vector(&(0..len).map(|_| self.rng.random_range(low..high)).collect::<Vec<_>>())
    }

    pub fn floats(&mut self, len: usize) -> Tensor {
        self.between(len, -1.0, 1.0)
    }

    /// Few distinct values, so that maxima tie.
    pub fn coarse(&mut self, len: usize) -> Tensor {
        vector(&(0..len).map(|_| self.pick(&[-1.0f32, 0.0, 0.5])).collect::<Vec<_>>())
    }

    /// A shape, and one that broadcasts to it.
    pub fn shapes(&mut self) -> (Shape, Shape) {
        let rank = self.pick(&[0, 1, 2, 3, 5]);
        let lens: &[usize] = if rank > 3 { &[1, 2, 3] } else { &[0, 1, 2, 3, 7, 18, 33] };
        let whole: Shape = (0..rank).map(|_| self.pick(lens)).collect();
        let skipped = self.rng.random_range(0..=rank);
        let part = whole[skipped..].iter().map(|&len| self.pick(&[1, len])).collect();
        (whole, part)
    }

    /// The output starts as noise, which the kernel must overwrite or add to. It is checked in
    /// `f32`, and again in a 16-bit type.
    pub fn check(&mut self, kernel: Kernel, inputs: &[Tensor], len: usize) {
        let output = self.floats(len);
        self.check_into(&kernel, inputs, std::slice::from_ref(&output));
        let dtype = self.pick(&[DType::F16, DType::BF16]);
        let narrow = |tensor: &Tensor| {
            tensor.cast(if tensor.dtype().is_float() { dtype } else { tensor.dtype() })
        };
        let output = match kernel {
            Kernel::Decompress(_) | Kernel::GradientFactor { .. } => return,
            Kernel::Product(Product { store: Store::Add, .. })
            | Kernel::ConvWeightGradient(_, Store::Add)
            | Kernel::NormalizeWeightGradient(_, Store::Add)
            | Kernel::Sum { store: Store::Add, .. }
            | Kernel::Rows(RowMove { store: Store::Add, .. }) => output,
            _ => narrow(&output),
        };
        let mut narrowed = Vec::from_iter(inputs.iter().map(narrow));
        if let Kernel::Product(Product { right: RightLayout::Packed, .. }) = kernel {
            narrowed[1] = inputs[1].clone();
        }
        self.check_into(&kernel, &narrowed, &[output]);
    }

    pub fn check_into(&mut self, kernel: &Kernel, inputs: &[Tensor], outputs: &[Tensor]) {
        let (mut given, mut expected) = (exact(inputs), exact(outputs));
        if let Kernel::Product(sizes) = kernel
            && inputs[1].dtype() == DType::I64
        {
            let mut values = vec![0.0; sizes.depth * sizes.columns];
            nf4::decode(inputs[1].as_bytes(), 0, &mut values);
            given[1] = exact(&[vector(&values)]).remove(0);
        }
        naive::run(kernel, &given.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut expected);
        let has_terms =
            matches!(kernel, Kernel::Attention(_) | Kernel::AttentionGradient(_) | Kernel::Head(_));
        // A GPU rounds its terms too. They are up to 1 in size, however small their sum is.
        let rounds_terms = has_terms && is_on_gpu() && inputs[0].dtype() != DType::F32;
        let floor = if rounds_terms { 1.0 } else { 0.1 };
        for (set, devices) in &mut self.devices {
            let results: Vec<_> =
                devices.iter_mut().map(|d| launch(d, kernel, inputs, outputs)).collect();
            assert!(
                results.iter().all(|result| *result == results[0]),
                "{set}: bits vary in {kernel:?}"
            );
            let misaligned = try_launch(&mut devices[0], kernel, inputs, outputs, 5).unwrap();
            let both = results[0].iter().zip(&expected).chain(misaligned.iter().zip(&expected));
            for (found, expected) in both {
                let tolerance = match if rounds_terms { inputs[0].dtype() } else { found.dtype() } {
                    DType::F16 => 1e-3,
                    DType::BF16 => 8e-3,
                    _ => 2e-5,
                };
                let found = &exact(std::slice::from_ref(found))[0];
                assert_eq!(found.len(), expected.len());
                let typical = expected.iter().map(|x| x.abs()).sum::<f64>() / found.len() as f64;
                for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
                    let close =
                        (found - expected).abs() <= tolerance * (expected.abs() + typical + floor);
                    assert!(
                        close || found.is_nan() && expected.is_nan(),
                        "{set}: [{at}] is {found}, not {expected}, in {kernel:?}"
                    );
                }
            }
        }
    }
}

pub fn count(shape: &[usize]) -> usize {
    shape.iter().product()
}
