//! What this machine has for a job to run on.

use sternwheel_kernels::{InstructionSet, LOCAL_RANKS, SELECTED_GPUS, gpu_report};
use sternwheel_runtime::World;

/// The processor, the GPUs, their libraries and any launcher's variables: a subject and a finding for each.
/// It tries each GPU with a small product.
pub fn doctor() -> Vec<(String, String)> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let (family, instructions) = (std::env::consts::ARCH, InstructionSet::best());
    let mut lines = vec![
        ("Sternwheel".to_owned(), env!("CARGO_PKG_VERSION").to_owned()),
        ("Processor".into(), format!("{family} with {instructions}; usable cores: {cores}")),
    ];
    lines.extend(gpu_report());
    let mpi =
        if cfg!(feature = "mpi") { "built in" } else { "not built in; that is the `mpi` feature" };
    lines.push(("MPI".into(), mpi.into()));
    let shown = |name| Some(format!("{name}={:?}", std::env::var_os(name)?));
    let of_gpus = ["CUDA_VISIBLE_DEVICES", SELECTED_GPUS].into_iter().chain(LOCAL_RANKS);
    let set = Vec::from_iter(of_gpus.chain(World::variables()).filter_map(shown));
    let cluster =
        if set.is_empty() { "no launcher's variables are set".into() } else { set.join(" ") };
    lines.push(("Cluster".into(), cluster));
    lines
}
