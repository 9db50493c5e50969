//! How the ranks find each other. Each tells rank 0 what it runs and where it listens, rank 0 answers
//! with the roster, and then those that will trade tensors connect.

use super::handshake::{self, Listener};
use super::world::{World, assign_devices};
use crate::link::tcp::frame::{read_note, write_note};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

/// What all ranks must have alike, each with its name. The first difference is the one reported.
pub type Terms = Vec<(String, String)>;

#[derive(Serialize, Deserialize)]
struct Hello {
    rank: usize,
    size: usize,
    stage: Option<usize>,
    address: SocketAddr,
    terms: Terms,
}

/// Each rank's device and address, or why there is no job.
type Roster = Result<Vec<(usize, SocketAddr)>, String>;

struct Meeting<'a> {
    world: &'a World,
    /// Where rank 0 listens.
    hub: Vec<SocketAddr>,
    stages: usize,
    terms: Terms,
    deadline: Instant,
}

pub struct Met {
    /// Of each rank.
    pub devices: Vec<usize>,
    /// To rank 0, to this replica's other stages, and to this stage's other replicas.
    pub streams: BTreeMap<usize, TcpStream>,
}

fn resolve(endpoint: &str, world: &World) -> Result<Vec<SocketAddr>, String> {
    let found = endpoint
        .to_socket_addrs()
        .map_err(|cause| format!("cannot look up {endpoint}: {cause}"))?;
    let mut addresses: Vec<_> = found.collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    match addresses.iter().find(|address| !address.ip().is_loopback()) {
        Some(address) if address.ip().is_unspecified() => {
            Err(format!("{endpoint} is not the address of one machine"))
        }
        Some(address) if world.secret.is_none() => Err(format!(
            "{endpoint} is not on loopback ({}), so every rank needs the same secret in STERNWHEEL_SECRET",
            address.ip()
        )),
        _ if addresses.is_empty() => Err(format!("{endpoint} has no address")),
        _ => Ok(addresses),
    }
}

fn open<T: serde::de::DeserializeOwned + Send + 'static>(
    addresses: &[SocketAddr],
    world: &World,
) -> Result<Listener<T>, String> {
    let mut listeners = addresses.iter().map(|&address| Listener::open(address, secret(world)));
    let first = listeners.next().expect("there is an address");
    // A name may have addresses that are not this machine's. One that is in use is a fault.
    let listener = match first {
        Err(cause) if cause.kind() == io::ErrorKind::AddrNotAvailable => {
            listeners.flatten().next().ok_or(cause)
        }
        first => first,
    };
    listener
        .map_err(|cause| format!("rank {} cannot listen on {}: {cause}", world.rank, addresses[0]))
}

fn secret(world: &World) -> &[u8] {
    world.secret.as_deref().unwrap_or_default().as_bytes()
}

/// The failure for ranks that never came.
fn absent<T>(world: &World, listener: &Listener<T>, ranks: impl Iterator<Item = usize>) -> String {
    let ranks = Vec::from_iter(ranks.map(|rank| rank.to_string()));
    let refusal = listener
        .last_refusal
        .as_ref()
        .map_or(String::new(), |why| format!("; a caller was turned away because {why}"));
    let plural = if ranks.len() == 1 { "" } else { "s" };
    format!(
        "after {:?}, rank {} is still waiting for rank{plural} {}{refusal}",
        world.startup_timeout,
        world.rank,
        ranks.join(", ")
    )
}

pub fn meet(world: &World, stages: usize, terms: Terms) -> Result<Met, String> {
    let (hub, deadline) = (resolve(&world.meeting, world)?, Instant::now() + world.startup_timeout);
    let name = world.meeting.rsplit_once(':').map_or("", |parts| parts.0);
    let is_by_name = name != "localhost" && world.meeting.parse::<SocketAddr>().is_err();
    // Debian gives a machine's own name the address 127.0.1.1.
    if is_by_name && hub[0].ip().is_loopback() && world.local_size < world.size {
        return Err(format!(
            "{name} is {} here, which other machines cannot reach; give rank 0's IP address instead",
            hub[0].ip()
        ));
    }
    let meeting = Meeting { world, hub, stages, terms, deadline };
    if world.rank == 0 { host(meeting) } else { join(meeting) }
}

fn host(Meeting { world, hub, stages, terms, deadline }: Meeting) -> Result<Met, String> {
    let mut listener = open::<Hello>(&hub, world)?;
    let (mut streams, mut announced, mut addresses) =
        (BTreeMap::new(), vec![world.stage; world.size], vec![hub[0]; world.size]);
    let mut difference = None;
    while streams.len() + 1 < world.size {
        let Some((mut stream, hello)) = listener.admit(deadline) else { break };
        let Hello { rank, size, .. } = hello;
        let refusal =
            match (size == world.size, (1..size).contains(&rank) && !streams.contains_key(&rank)) {
                (false, _) => {
                    format!("its job has {size} ranks, and that of rank 0 has {}", world.size)
                }
                (_, false) => format!("there is a rank {rank} already"),
                _ => {
                    difference =
                        difference.or(first_difference(&terms, &hello.terms).zip(Some(rank)));
                    (announced[rank], addresses[rank]) = (hello.stage, hello.address);
                    streams.insert(rank, stream);
                    continue;
                }
            };
        let _ = write_note(
            &mut stream,
            &Roster::Err(format!("rank {rank} was turned away because {refusal}")),
        );
        listener.last_refusal = Some(refusal);
    }
    let roster: Roster = match difference {
        Some(([name, here, there], rank)) => {
            Err(format!("the ranks differ in {name}: {here} on rank 0, but {there} on rank {rank}"))
        }
        None if streams.len() + 1 < world.size => Err(absent(
            world,
            &listener,
            (1..world.size).filter(|rank| !streams.contains_key(rank)),
        )),
        None => assign_devices(&announced, stages)
            .map(|devices| devices.into_iter().zip(addresses).collect()),
    };
    // The next job of this process may open the same port as soon as a rank has its answer.
    drop(listener);
    for stream in streams.values_mut() {
        // A rank that has gone is found by its connection's reader.
        let _ = write_note(stream, &roster);
    }
    Ok(Met { devices: roster?.into_iter().map(|(device, _)| device).collect(), streams })
}

/// The first term in which a rank differs from rank 0: its name, and its value on each of them.
pub fn first_difference(own: &Terms, theirs: &Terms) -> Option<[String; 3]> {
    let [here, there] = [own, theirs]
        .map(|terms| BTreeMap::from_iter(terms.iter().map(|(name, value)| (name, value.as_str()))));
    let name = own
        .iter()
        .chain(theirs)
        .map(|term| &term.0)
        .find(|name| here.get(name) != there.get(name))?;
    let [here, there] = [here, there].map(|terms| terms.get(name).copied().unwrap_or("missing"));
    Some([name, here, there].map(String::from))
}

fn join(Meeting { world, hub, stages, terms, deadline }: Meeting) -> Result<Met, String> {
    let (rank, unreachable) = (world.rank, |cause| {
        format!("rank {} cannot join rank 0 at {}: {cause}", world.rank, world.meeting)
    });
    let own = match &world.endpoint {
        Some(endpoint) => resolve(endpoint, world)?,
        // Connecting a datagram socket sends nothing, but shows which address leads there.
        None => {
            let any: SocketAddr =
                if hub[0].is_ipv4() { ([0; 4], 0).into() } else { ([0u16; 8], 0).into() };
            let route = UdpSocket::bind(any)
                .and_then(|socket| socket.connect(hub[0]).and_then(|()| socket.local_addr()));
            vec![(route.map_err(unreachable)?.ip(), 0).into()]
        }
    };
    let mut listener = open::<usize>(&own, world)?;
    let hello = Hello {
        rank,
        size: world.size,
        stage: world.stage,
        address: listener.address().map_err(unreachable)?,
        terms,
    };
    let mut stream = handshake::call(&hub, secret(world), deadline, &hello).map_err(unreachable)?;
    // Rank 0 knows who is missing, so it gets a moment to say so.
    let left = deadline.saturating_duration_since(Instant::now()) + Duration::from_secs(1);
    let roster =
        stream.set_read_timeout(Some(left)).and_then(|()| read_note::<Roster>(&mut stream));
    let roster = roster.map_err(|cause| match cause.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => format!(
            "after {:?}, rank {rank} is still waiting for rank 0 to gather the others",
            world.startup_timeout
        ),
        _ => format!("rank 0 left while rank {rank} was waiting for it to gather the others"),
    })??;

    // All are listening by now, so one that does not answer is lost.
    let (deadline, own) = (Instant::now() + world.peer_timeout, roster[rank].0);
    let trades = |other: &usize| {
        *other != rank
            && (roster[*other].0 / stages == own / stages
                || roster[*other].0 % stages == own % stages)
    };
    let mut streams = BTreeMap::from([(0, stream)]);
    for (other, &(_, address)) in
        roster.iter().enumerate().take(rank).skip(1).filter(|entry| trades(&entry.0))
    {
        let stream = handshake::call(&[address], secret(world), deadline, &rank);
        streams.insert(
            other,
            stream.map_err(|cause| {
                format!("rank {rank} cannot reach rank {other} at {address}: {cause}")
            })?,
        );
    }
    let mut awaited: Vec<_> = (rank + 1..world.size).filter(trades).collect();
    while !awaited.is_empty() {
        let missing = |listener: &Listener<_>| {
            absent(
                &World { startup_timeout: world.peer_timeout, ..world.clone() },
                listener,
                awaited.iter().copied(),
            )
        };
        let (stream, other) = listener.admit(deadline).ok_or_else(|| missing(&listener))?;
        if let Some(at) = awaited.iter().position(|&rank| rank == other) {
            streams.insert(awaited.remove(at), stream);
        }
    }
    Ok(Met { devices: roster.into_iter().map(|(device, _)| device).collect(), streams })
}
