//! How the ranks settle what carries their tensors.

use super::{Cluster, Topic, Transport, World, environment};
use crate::Hardware;
use crate::error::Halt;
use crate::watch::Watch;
use serde::{Deserialize, Serialize};
use std::fmt;
use sternwheel_kernels::Nccl;

/// The transport that a job's ranks took.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    /// The one that was taken.
    pub transport: Transport,
    /// Why GPUs go without NCCL, if that was not asked for.
    obstacle: Option<String>,
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.transport.fmt(f)?;
        self.obstacle.iter().try_for_each(|why| write!(f, ". NCCL is not used: {why}"))
    }
}

/// What one rank has, or why it has not.
#[derive(Clone, Serialize, Deserialize)]
struct Offer {
    mpi: Result<(), String>,
    nccl: Result<(), String>,
    /// With the name that NCCL is told for its machine, which is part of what it tells GPUs apart by.
    gpu: Option<([u8; 16], Option<String>)>,
}

fn choose(wanted: Option<Transport>, offers: &[Offer]) -> Result<Choice, String> {
    let lack = |part: fn(&Offer) -> &Result<(), String>| {
        let (rank, why) = offers
            .iter()
            .enumerate()
            .find_map(|(rank, offer)| Some((rank, part(offer).clone().err()?)))?;
        Some(format!("on rank {rank}, {why}"))
    };
    let (no_mpi, no_nccl) = (lack(|offer| &offer.mpi), lack(|offer| &offer.nccl));
    // Only `auto` minds this, because newer NCCLs can be told to allow it.
    let shared_gpu = offers.iter().enumerate().find_map(|(later, offer)| {
        let earlier = offers[..later].iter().position(|other| other.gpu == offer.gpu)?;
        Some(format!("ranks {earlier} and {later} share a GPU"))
    });
    match (wanted, no_mpi, no_nccl) {
        (Some(transport @ Transport::Mpi), Some(why), _)
        | (Some(transport @ Transport::Nccl), _, Some(why)) => {
            Err(format!("the link cannot be {transport}: {why}"))
        }
        (Some(transport), ..) => Ok(Choice { transport, obstacle: None }),
        (None, no_mpi, no_nccl) => Ok(match no_nccl.or(shared_gpu) {
            None => Choice { transport: Transport::Nccl, obstacle: None },
            Some(why) => Choice {
                transport: if no_mpi.is_none() { Transport::Mpi } else { Transport::Tcp },
                obstacle: offers[0].gpu.as_ref().map(|_| why),
            },
        }),
    }
}

/// Starting MPI under any launcher but its own may end the process, so that is checked first.
#[cfg(feature = "mpi")]
fn check_mpi(world: &World) -> Result<(), String> {
    let size = if crate::link::mpi::is_open_mpi() { "OMPI_COMM_WORLD_SIZE" } else { "PMI_SIZE" };
    let is_counted = environment(size) == Some(world.size.to_string());
    // Another launcher may run under `mpirun`, and the library may not speak a launcher's PMIx. There it
    // is for the user to say.
    let is_nested = ["WORLD_SIZE", "PADDLE_TRAINER_ENDPOINTS"]
        .into_iter()
        .any(|name| environment(name).is_some());
    let is_vouched_for = world.transport == Some(Transport::Mpi)
        && (is_counted || environment("PMIX_RANK").is_some());
    if is_counted && !is_nested || is_vouched_for {
        return Ok(());
    }
    Err(format!(
        "the job was not started by the `mpirun` of the MPI that it was built with, which sets {size}"
    ))
}

impl Cluster {
    /// Every rank gets the same choice, or the same refusal.
    pub fn choose_transport(
        &self,
        watch: &Watch,
        world: &World,
        hardware: &Hardware,
    ) -> Result<Result<Choice, String>, Halt> {
        let gpu = hardware.first_gpu();
        let nccl = match (gpu, world.transport) {
            (None, _) => Err("the job runs on the CPU".into()),
            (_, None | Some(Transport::Nccl)) => {
                Nccl::load().map(drop).map_err(|error| error.to_string())
            }
            _ => Err("it is not wanted".into()),
        };
        #[cfg(feature = "mpi")]
        let mpi = check_mpi(world);
        #[cfg(not(feature = "mpi"))]
        let mpi = Err("sternwheel was built without its `mpi` feature".into());
        let own = Offer { mpi, nccl, gpu: gpu.map(|gpu| (gpu.uuid(), environment("NCCL_HOSTID"))) };
        self.decide(watch, Topic::Intents, &|| "to choose a link".into(), own, |all| {
            choose(world.transport, &all)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_that_all_have_is_taken_and_a_lack_is_explained() {
        let cpu = Offer { mpi: Ok(()), nccl: Err("no GPU".into()), gpu: None };
        let on_gpu = |id| Offer { nccl: Ok(()), gpu: Some(([id; 16], None)), ..cpu.clone() };
        let bare = Offer { mpi: Err("no MPI".into()), nccl: Err("no NCCL".into()), ..on_gpu(9) };
        for (wanted, offers, expected) in [
            (None, [on_gpu(0), on_gpu(1)], "NCCL"),
            (None, [on_gpu(0), on_gpu(0)], "MPI. NCCL is not used: ranks 0 and 1 share a GPU"),
            (None, [on_gpu(0), bare.clone()], "TCP. NCCL is not used: on rank 1, no NCCL"),
            (None, [cpu.clone(), cpu.clone()], "MPI"),
            (Some(Transport::Tcp), [on_gpu(0), on_gpu(1)], "TCP"),
            (Some(Transport::Nccl), [on_gpu(0), on_gpu(0)], "NCCL"),
            (
                Some(Transport::Nccl),
                [cpu.clone(), cpu.clone()],
                "the link cannot be NCCL: on rank 0, no GPU",
            ),
            (Some(Transport::Mpi), [on_gpu(0), bare], "the link cannot be MPI: on rank 1, no MPI"),
        ] {
            assert_eq!(
                choose(wanted, &offers).map_or_else(|why| why, |choice| choice.to_string()),
                expected
            );
        }
    }
}
