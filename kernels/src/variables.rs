//! The environment variables that pick a process's GPUs.

/// Paddle's list of the GPUs that this process may use.
pub const SELECTED_GPUS: &str = "FLAGS_selected_gpus";

/// What launchers call a process's number on its machine, the innermost launcher first.
pub const LOCAL_RANKS: [&str; 5] = [
    "LOCAL_RANK",
    "PADDLE_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
];
