//! What there is of CUDA on this machine, and whether it works.

use super::gpu::start_driver;
use super::vendor::cublas::CublasLt;
use super::vendor::driver::Driver;
use super::vendor::libraries::Found;
use super::vendor::nvrtc::Nvrtc;
use super::{Gpu, Nccl, Result, compile};

/// A subject and a finding for each line.
pub fn report(try_out: fn(&Gpu) -> Result) -> Vec<(String, String)> {
    let driver = start_driver();
    let newest = driver.as_ref().map_or(i32::MAX, |driver| driver.version[0]);
    let place = |found: &Found| format!("{found}, from {:?}", found.path);
    let runs = |Driver { version: [major, minor], .. }| format!("runs CUDA {major}.{minor}");
    let mut findings = vec![
        ("Driver".into(), driver.clone().map(runs)),
        ("NVRTC".into(), Nvrtc::load(newest).map(|nvrtc| place(&nvrtc.found))),
        ("cuBLASLt".into(), CublasLt::load(newest).map(|cublas| place(&cublas.found))),
        ("NCCL".into(), Nccl::load().map(|nccl| place(nccl.found()))),
    ];
    if let Ok(driver) = driver {
        findings.extend(
            (0..driver.gpus).map(|at| (format!("GPU {at}"), describe(driver, at, try_out))),
        );
        let folder = compile::folder().map(|folder| format!("{folder:?}"));
        findings.push((
            "Kernel cache".into(),
            Ok(folder.unwrap_or("none; set STERNWHEEL_CACHE".into())),
        ));
    }
    let text = |finding: Result<String>| finding.unwrap_or_else(|error| error.to_string());
    findings.into_iter().map(|(subject, finding)| (subject, text(finding))).collect()
}

fn describe(driver: Driver, ordinal: usize, try_out: fn(&Gpu) -> Result) -> Result<String> {
    let model = driver.model(ordinal)?;
    let state = match Gpu::open(driver, ordinal)
        .and_then(|gpu| try_out(&gpu).and_then(|()| gpu.context().free_bytes()))
    {
        Ok(free) => format!("works, with {} MiB free", free >> 20),
        Err(error) => format!("cannot be used: {error}"),
    };
    Ok(format!("{}, sm_{}, {} MiB; {state}", model.name, model.architecture, model.bytes >> 20))
}
