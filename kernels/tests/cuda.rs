//! What is particular to the CUDA back end. `scripts/check-cuda` runs these.

#![allow(unsafe_code, reason = "one test calls the emulated driver itself")]

mod bench;

use bench::*;
use std::collections::HashSet;
use sternwheel_kernels::*;

/// Freeing memory waits for the whole GPU, which would hide another test's race between streams.
static GPU: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

#[test]
#[ignore = "needs NVIDIA's NVRTC"]
fn compiled_for_turing_ampere_and_hopper_no_kernel_warns_or_spills() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src/cuda");
    let files =
        folder.read_dir().unwrap().flat_map(|file| std::fs::read_to_string(file.unwrap().path()));
    let kernels: usize = files.map(|text| text.matches("\nKERNEL ").count()).sum();
    let check = |architecture| {
        let fused = [DType::F16, DType::BF16]
            .into_iter()
            .flat_map(|dtype| [64, 96, 128, 256].map(|width| Unit::FusedAttention(dtype, width)));
        let mut found = HashSet::new();
        for unit in [Unit::Common].into_iter().chain(fused.filter(|_| architecture >= 80)) {
            let compiled = compile_kernels(unit, architecture).unwrap();
            let (log, lean) = (compiled.log, " 0 bytes stack frame, 0 bytes spill stores");
            assert!(compiled.cubin.starts_with(b"\x7fELF") && !log.contains("warning"), "{log}");
            assert_eq!(log.matches(lean).count(), log.matches("stack frame").count(), "{log}");
            let entries =
                log.lines().filter(|line| line.ends_with(&format!("for 'sm_{architecture}'")));
            found.extend(entries.map(str::to_owned));
        }
        assert_eq!(found.len(), if architecture >= 80 { kernels } else { kernels - 3 });
    };
    std::thread::scope(|scope| {
        for architecture in [75, 80, 90] {
            scope.spawn(move || check(architecture));
        }
    });
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn on_gpus_f32_products_are_tf32_only_if_allowed() {
    let _alone = GPU.lock();
    let (side, nudged) = (256, 1.0 + 2f32.powi(-15));
    let identity: Vec<_> = (0..side * side).map(|at| f32::from(at % (side + 1) == 0)).collect();
    let inputs = [vector(&vec![nudged; side * side]), vector(&identity)];
    let product = Kernel::Product(Product {
        count: 1,
        rows: side,
        depth: side,
        columns: side,
        left_transposed: false,
        right: RightLayout::Transposed,
        activation: None,
        store: Store::Set,
    });
    let first =
        |allows_tf32| launch(&mut gpu(allows_tf32), &product, &inputs, &inputs[..1])[0].to_f32()[0];
    assert_eq!([false, true].map(first), [nudged, 1.0]);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn on_gpus_work_too_large_for_one_call_is_divided() {
    let _alone = GPU.lock();
    let mut bench = Bench::new();
    let (image, window, stride, padding) = ([90, 91], [15, 15], [1, 1], [7, 7]);
    let conv = Conv {
        samples: 5,
        channels: 2,
        filters: 2,
        image,
        window,
        stride,
        padding,
        has_sparse_gradient: false,
    };
    let [planes, weight] = [5 * 2 * 90 * 91, 2 * 2 * 225].map(|len| bench.between(len, 0.0, 0.1));
    let stack = Product {
        count: 70_000,
        rows: 1,
        depth: 1,
        columns: 1,
        left_transposed: false,
        right: RightLayout::Plain,
        activation: None,
        store: Store::Set,
    };
    let numbers = bench.floats(stack.count);
    for (kernel, [first, second, output]) in [
        (Kernel::Conv(conv, None), [&planes, &weight, &planes]),
        (Kernel::ConvInputGradient(conv), [&planes, &weight, &planes]),
        (Kernel::ConvWeightGradient(conv, Store::Add), [&planes, &planes, &weight]),
        (Kernel::Product(stack), [&numbers; 3]),
    ] {
        let [found, expected] = [gpu(false), Device::cpu(1).unwrap()].map(|mut device| {
            launch(
                &mut device,
                &kernel,
                &[first.clone(), second.clone()],
                std::slice::from_ref(output),
            )[0]
            .to_f32()
        });
        let is_close =
            |(found, expected): (&f32, f32)| (found - expected).abs() <= 1e-4 * expected.abs();
        assert!(found.iter().zip(expected).all(is_close), "{kernel:?}");
    }
}

#[test]
#[ignore = "needs the emulator"]
fn emulated_a_tensor_that_changes_stream_needs_its_event() {
    let _alone = GPU.lock();
    let gpus = Gpu::for_devices(2).unwrap();
    let [mut first, mut second, mut far] =
        [0, 0, 1].map(|at| Device::cuda(&gpus[at], false).unwrap());
    let x = first.place(vector(&[3.0f32])).unwrap();
    let mut y = first.zeros(DType::F32, &[1]).unwrap();
    first.launch(&Kernel::Scale(2.0), &[Span::read(&x)], &[Span::write(&mut y)]).unwrap();
    assert!(second.fetch(&y).unwrap_err().to_string().contains("ILLEGAL_ADDRESS"));
    second.follow(&first.ready().unwrap()).unwrap();
    assert_eq!(second.fetch(&y).unwrap().to_f32(), [6.0]);
    far.receive(&mut y, &second.ready().unwrap()).unwrap();
    assert_eq!(far.fetch(&y).unwrap().to_f32(), [6.0]);
}

#[test]
#[ignore = "needs the emulator"]
fn emulated_a_gpu_refuses_the_others_memory() {
    use cudarc::driver::result::{
        ctx, device, init, malloc_sync, memset_d8_async, primary_ctx, stream,
    };
    init().unwrap();
    // SAFETY: the emulator checks every address, and nothing is read.
    let results = unsafe {
        let enter = |ordinal| ctx::set_current(primary_ctx::retain(device::get(ordinal)?)?);
        let addresses =
            [0, 1].map(|ordinal| enter(ordinal).and_then(|()| malloc_sync(64)).unwrap());
        let stream = stream::create(stream::StreamKind::NonBlocking).unwrap();
        addresses.map(|address| memset_d8_async(address, 0, 64, stream).is_ok())
    };
    assert_eq!(results, [false, true]);
}
