//! This process's place in a job of several, as its launcher describes it.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::time::Duration;
use xxhash_rust::xxh3::xxh3_64;

/// The variable at fault, and what is wrong with it.
pub type Misread = (&'static str, String);

const MANUAL_STAGE: &str = "PADDLE_MANUAL_PIPELINE_STAGE";
const PADDLE_ENDPOINTS: &str = "PADDLE_TRAINER_ENDPOINTS";

/// Each launcher's variables for the rank, the world's size and the ranks on this machine. A
/// launcher may run under one that is further down.
const LAUNCHERS: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"],
    // Unlike SLURM_NTASKS, this is set only under srun, and not in the script that calls it.
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"],
];

/// What says where they meet.
const MEETING: [&str; 5] = [
    "MASTER_ADDR",
    "SLURM_STEP_NODELIST",
    "STERNWHEEL_PORT",
    "MASTER_PORT",
    "TORCHELASTIC_USE_AGENT_STORE",
];

/// What tells jobs on one machine apart, where no port is given.
const JOB_NAMES: [&str; 4] =
    ["SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"];

/// What carries tensors between processes. All else always goes over TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Transport {
    Tcp,
    Mpi,
    Nccl,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

/// The processes of a job. It has no `Debug`, which would show the secret.
#[derive(Clone)]
pub struct World {
    /// This one's number, from 0.
    pub rank: usize,
    /// How many there are.
    pub size: usize,
    /// How many share this machine's cores.
    pub local_size: usize,
    /// Where rank 0 listens, as `HOST:PORT`.
    pub meeting: String,
    /// Where this rank listens, if the launcher says. Otherwise it takes any port at the address from
    /// which it reaches rank 0.
    pub endpoint: Option<String>,
    /// The stage that it runs, in place of its rank modulo the stages.
    pub stage: Option<usize>,
    /// What each must prove that it knows.
    pub secret: Option<String>,
    /// What carries tensors between them, if not the best that they all have.
    pub transport: Option<Transport>,
    /// The silence after which another counts as lost.
    pub peer_timeout: Duration,
    /// How long they may take to meet.
    pub startup_timeout: Duration,
}

/// Reads one of a process's environment variables.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The real ones. An empty variable counts as unset.
pub fn environment(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().into_owned();
    (!value.trim().is_empty()).then_some(value)
}

fn number<T: std::str::FromStr>(
    variables: Variables,
    name: &'static str,
) -> Result<Option<T>, Misread> {
    let parse = |text: String| {
        text.trim().parse().map_err(|_| (name, format!("{text:?} is not a whole number in range")))
    };
    variables(name).map(parse).transpose()
}

fn rank_among(variables: Variables, name: &'static str, size: usize) -> Result<usize, Misread> {
    match number(variables, name)? {
        Some(rank) if rank < size => Ok(rank),
        Some(rank) => Err((name, format!("it is {rank}, but there are only {size} ranks"))),
        None if size == 1 => Ok(0),
        None => Err((name, format!("it is not set, although the job has {size} ranks"))),
    }
}

/// The first of a list such as `node[07-09,12],other`.
fn first_node(list: &str) -> String {
    let mut parts = list.split(['[', ']']);
    let mut name = String::new();
    while let Some(plain) = parts.next() {
        name += plain.split(',').next().unwrap_or_default();
        if plain.contains(',') {
            break;
        }
        name +=
            parts.next().and_then(|numbers| numbers.split([',', '-']).next()).unwrap_or_default();
    }
    name
}

impl World {
    /// Every variable that [`read`](Self::read) may ask for, but the secret.
    pub fn variables() -> impl Iterator<Item = &'static str> {
        let paddle = ["PADDLE_TRAINER_ID", PADDLE_ENDPOINTS, MANUAL_STAGE];
        paddle.into_iter().chain(LAUNCHERS.into_iter().flatten()).chain(MEETING).chain(JOB_NAMES)
    }

    /// With no launcher's variables, it is a world of one.
    pub fn read(variables: Variables) -> Result<Self, Misread> {
        let alone = Self {
            rank: 0,
            size: 1,
            local_size: 1,
            meeting: String::new(),
            endpoint: None,
            stage: number(variables, MANUAL_STAGE)?,
            secret: variables("STERNWHEEL_SECRET"),
            transport: None,
            peer_timeout: Duration::from_secs(10),
            startup_timeout: Duration::from_secs(300),
        };
        if let Some(listed) = variables(PADDLE_ENDPOINTS) {
            return alone.of_paddle(variables, &listed);
        }
        match LAUNCHERS.into_iter().find(|names| variables(names[1]).is_some()) {
            Some(names) => alone.of_launcher(variables, names),
            None => rank_among(variables, "PADDLE_TRAINER_ID", 1).map(|_| alone),
        }
    }

    fn of_paddle(self, variables: Variables, listed: &str) -> Result<Self, Misread> {
        let endpoints: Vec<_> = listed.split(',').map(str::trim).collect();
        let host = |endpoint: &str| {
            let (host, port) = endpoint.rsplit_once(':')?;
            (!host.is_empty() && port.parse::<u16>().is_ok()).then(|| host.to_owned())
        };
        if let Some(endpoint) = endpoints.iter().find(|endpoint| host(endpoint).is_none()) {
            return Err((PADDLE_ENDPOINTS, format!("{endpoint:?} is not HOST:PORT")));
        }
        let (size, rank) =
            (endpoints.len(), rank_among(variables, "PADDLE_TRAINER_ID", endpoints.len())?);
        let local_size =
            endpoints.iter().filter(|other| host(other) == host(endpoints[rank])).count();
        Ok(Self {
            rank,
            size,
            local_size,
            meeting: endpoints[0].into(),
            endpoint: Some(endpoints[rank].into()),
            ..self
        })
    }

    fn of_launcher(
        self,
        variables: Variables,
        [rank, size, local_size]: [&'static str; 3],
    ) -> Result<Self, Misread> {
        let count = number::<std::num::NonZeroUsize>(variables, size)?.expect("it is set").get();
        let rank = rank_among(variables, rank, count)?;
        // Slurm writes `4(x2),3`, whose first number is the largest.
        let local_size = variables(local_size)
            .and_then(|text| text.split(['(', ',']).next()?.trim().parse().ok());
        if count == 1 {
            return Ok(self);
        }
        let host = variables("MASTER_ADDR")
            .or_else(|| (local_size == Some(count)).then(|| "127.0.0.1".into()))
            .or_else(|| Some(first_node(&variables("SLURM_STEP_NODELIST")?)))
            .ok_or((
                "MASTER_ADDR",
                "it is not set; it must name the machine of rank 0".to_owned(),
            ))?;
        let is_taken = variables("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|flag| flag == "True");
        let port: u16 =
            match (number(variables, "STERNWHEEL_PORT")?, number::<u16>(variables, "MASTER_PORT")?)
            {
                (Some(port), _) => port,
                (_, Some(port)) if is_taken => port.checked_add(1).unwrap_or(port - 1),
                (_, Some(port)) => port,
                _ => {
                    20_000
                        + (xxh3_64(format!("{:?}", JOB_NAMES.map(variables)).as_bytes()) % 9000)
                            as u16
                }
            };
        let host = host.trim();
        let is_loopback =
            host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
        let local_size = local_size.unwrap_or(if is_loopback { count } else { 1 }).max(1);
        let meeting = if host.contains(':') && !host.starts_with('[') {
            format!("[{host}]:{port}")
        } else {
            format!("{host}:{port}")
        };
        Ok(Self { rank, size: count, local_size, meeting, ..self })
    }
}

/// The device of each rank, counted by replica and then stage, from the stages that they announce.
/// The ranks of one stage take its replicas in order.
pub fn assign_devices(announced: &[Option<usize>], stages: usize) -> Result<Vec<usize>, String> {
    let (mut taken, mut devices) = (vec![0; stages], Vec::new());
    for (rank, stage) in announced.iter().enumerate() {
        let stage = stage.unwrap_or(rank % stages);
        let Some(replica) = taken.get_mut(stage) else {
            return Err(format!(
                "{MANUAL_STAGE} is {stage} on rank {rank}, but the stages are 0 to {}",
                stages - 1
            ));
        };
        devices.push(*replica * stages + stage);
        *replica += 1;
    }
    let replicas = announced.len().div_ceil(stages);
    match taken.iter().enumerate().min_by_key(|pair| pair.1).filter(|pair| *pair.1 < replicas) {
        Some((stage, 0)) => {
            Err(format!("with {MANUAL_STAGE} as it is, no rank runs stage {stage}"))
        }
        Some((stage, count)) => Err(format!(
            "with {MANUAL_STAGE} as it is, stage {stage} has {count} of its {replicas} ranks"
        )),
        None => Ok(devices),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(assignments: &str) -> Result<(usize, usize, usize, String), String> {
        let variables = |name: &str| {
            assignments
                .split(' ')
                .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
        };
        let world = World::read(&variables).map_err(|(name, cause)| format!("{name}: {cause}"))?;
        Ok((world.rank, world.size, world.local_size, world.meeting))
    }

    #[test]
    fn each_launcher_is_understood() {
        let torch = "RANK=2 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=29500";
        for (assignments, (rank, size, local_size, meeting)) in [
            ("SLURM_PROCID=0 SLURM_NTASKS=4", (0, 1, 1, "")),
            (
                "PADDLE_TRAINER_ID=1 PADDLE_TRAINER_ENDPOINTS=a:1,b:2,b:3 WORLD_SIZE=9",
                (1, 3, 2, "a:1"),
            ),
            (torch, (2, 4, 2, "a:29500")),
            (
                &format!("{torch} TORCHELASTIC_USE_AGENT_STORE=True SLURM_STEP_NUM_TASKS=2"),
                (2, 4, 2, "a:29501"),
            ),
            (
                "RANK=0 WORLD_SIZE=2 MASTER_ADDR=::1 MASTER_PORT=1 STERNWHEEL_PORT=7",
                (0, 2, 2, "[::1]:7"),
            ),
            (
                "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 MASTER_PORT=7",
                (1, 2, 2, "127.0.0.1:7"),
            ),
            ("PMI_RANK=3 PMI_SIZE=4 MASTER_ADDR=a MASTER_PORT=7", (3, 4, 1, "a:7")),
            (
                "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_TASKS_PER_NODE=3(x2),1 SLURM_STEP_NODELIST=r[1,4]n[07-08],x MASTER_PORT=7",
                (5, 7, 3, "r1n07:7"),
            ),
        ] {
            assert_eq!(
                read(assignments),
                Ok((rank, size, local_size, meeting.into())),
                "{assignments}"
            );
        }
    }

    #[test]
    fn a_variable_that_is_wrong_or_missing_is_named() {
        for (assignments, words) in [
            (
                "PADDLE_TRAINER_ID=2 PADDLE_TRAINER_ENDPOINTS=a:1,b:2",
                "PADDLE_TRAINER_ID: it is 2, but there are only 2",
            ),
            ("PADDLE_TRAINER_ENDPOINTS=a:1,b", "PADDLE_TRAINER_ENDPOINTS: \"b\" is not HOST:PORT"),
            ("WORLD_SIZE=2", "RANK: it is not set"),
            ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE: \"0\""),
            ("PMI_RANK=0 PMI_SIZE=2", "MASTER_ADDR: it is not set"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", "MASTER_PORT: \"70000\""),
        ] {
            assert!(read(assignments).unwrap_err().starts_with(words), "{assignments}");
        }
    }

    #[test]
    fn any_complete_assignment_is_seated_and_a_gap_is_named() {
        assert_eq!(assign_devices(&[None; 4], 2), Ok(vec![0, 1, 2, 3]));
        assert_eq!(assign_devices(&[1, 1, 0, 0].map(Some), 2), Ok(vec![1, 3, 0, 2]));
        assert!(assign_devices(&[Some(1), None], 2).unwrap_err().ends_with("no rank runs stage 0"));
        assert!(assign_devices(&[Some(0)], 2).unwrap_err().ends_with("no rank runs stage 1"));
        assert!(
            assign_devices(&[0, 0, 0, 1].map(Some), 2)
                .unwrap_err()
                .ends_with("stage 1 has 1 of its 2 ranks")
        );
        assert!(assign_devices(&[Some(2), None], 2).unwrap_err().contains("is 2 on rank 0"));
    }
}
