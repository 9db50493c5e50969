//! What the tests run on, and where their programs and files are.

#![allow(dead_code, reason = "each test program uses a part")]

use std::env::{var, var_os};
use std::path::PathBuf;
use std::process::Command;
use sternwheel::Device;

/// The CPU, even on a machine with a GPU, unless `STERNWHEEL_TEST_DEVICE` is `cuda`.
pub fn device() -> Device {
    match var("STERNWHEEL_TEST_DEVICE").as_deref() {
        Ok("cuda") => Device::Cuda,
        Ok("cpu") | Err(_) => Device::Cpu,
        Ok(other) => panic!("STERNWHEEL_TEST_DEVICE is `{other}`, not `cpu` or `cuda`"),
    }
}

/// The repository, or the bundle that stands in for it on another machine.
pub fn root() -> PathBuf {
    var_os("STERNWHEEL_TEST_BUNDLE").map_or(env!("CARGO_MANIFEST_DIR").into(), PathBuf::from)
}

/// `sternwheel`, or one of the `examples/`. It sees a GPU only if the tests run on one.
pub fn program(name: &str) -> Command {
    let built = PathBuf::from(env!("CARGO_BIN_EXE_sternwheel")).with_file_name(name);
    let mut command =
        Command::new(var_os("STERNWHEEL_TEST_BUNDLE").map_or(built, |_| root().join(name)));
    if device() == Device::Cpu {
        command.env("CUDA_VISIBLE_DEVICES", "");
    }
    command
}

/// Loopback endpoints that were free a moment ago, as Paddle lists them.
pub fn free_endpoints(count: usize) -> String {
    let listeners =
        Vec::from_iter((0..count).map(|_| std::net::TcpListener::bind("127.0.0.1:0").unwrap()));
    Vec::from_iter(listeners.iter().map(|listener| listener.local_addr().unwrap().to_string()))
        .join(",")
}

/// The variables that let NCCL link one of this many local ranks, on loopback alone. It allows two on
/// one GPU only if they claim to be on different machines.
pub fn for_nccl(rank: usize, ranks: usize) -> Vec<(&'static str, String)> {
    static GPUS: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    let gpus = *GPUS.get_or_init(|| {
        let report = program("sternwheel").arg("doctor").output().unwrap().stdout;
        String::from_utf8(report).unwrap().lines().filter(|line| line.starts_with("GPU ")).count()
    });
    let host = format!("host-{}", if ranks > gpus { rank } else { 0 });
    vec![
        ("FLAGS_selected_gpus", (rank % gpus).to_string()),
        ("NCCL_HOSTID", host),
        ("NCCL_SOCKET_IFNAME", "lo".into()),
        ("NCCL_IB_DISABLE", "1".into()),
    ]
}
