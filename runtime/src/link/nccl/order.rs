//! The order in which a device launches a step's transfers.
//!
//! Both ends of a transfer give it the same [`Moment`], and a device launches all of one moment as a
//! group. Whatever an actor sends at one moment needs only transfers of earlier ones, so the earliest
//! group can always finish, even though no send is buffered.

use crate::Purpose;
use crate::link::Traffic;
use crate::link::tcp::frame::LineId;
use crate::schedule::Checked;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Moment {
    /// After the actions of this tick of the table's check.
    Tick(usize),
    /// Tied weights go to their owners.
    Lend,
    Sum,
    /// Norms go to stage 0.
    Ask,
    Merge,
    Answer,
    Gather,
    /// Tied weights come back.
    Refresh,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heading {
    Out,
    In,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Launch {
    /// One message on each of these routes, with other stages.
    Group(Vec<(usize, Heading)>),
    /// The gradient actor's next, with other replicas.
    Collective,
}

/// One end of a link.
#[derive(Clone, Copy)]
pub struct Route {
    pub id: LineId,
    pub traffic: Traffic,
    pub is_first: bool,
}

/// How many collectives a gradient actor asks for in each part of a step.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub sums: usize,
    pub merges: usize,
    pub gathers: usize,
}

pub fn compile(routes: &[Route], counts: Counts, table: &Checked, purpose: Purpose) -> Vec<Launch> {
    let (mut transfers, trains) = (Vec::new(), purpose == Purpose::Train);
    for (index, &Route { id, traffic, is_first }) in routes.iter().enumerate() {
        let [forth, back] =
            if is_first { [Heading::Out, Heading::In] } else { [Heading::In, Heading::Out] };
        let mut add = |moment, heading| transfers.push((moment, id, Some((index, heading))));
        let (there, again, times) = match traffic {
            Traffic::Edge([from, to]) => {
                table.sent(from, to).iter().for_each(|&tick| add(Moment::Tick(tick), forth));
                continue;
            }
            Traffic::Tie { tensors, .. } => (Moment::Lend, Moment::Refresh, tensors),
            Traffic::Norms => (Moment::Ask, Moment::Answer, 1),
            Traffic::Gradients => unreachable!("replicas use collectives"),
        };
        for _ in 0..if trains { times } else { 0 } {
            add(there, back);
            add(again, forth);
        }
    }
    for (moment, count) in [
        (Moment::Sum, counts.sums),
        (Moment::Merge, counts.merges),
        (Moment::Gather, counts.gathers),
    ] {
        transfers.extend(std::iter::repeat_n((moment, 0, None), if trains { count } else { 0 }));
    }
    // With no tags, two ends pair their messages by this order too.
    transfers.sort_by_key(|&(moment, id, _)| (moment, id));
    let groups = transfers.chunk_by(|first, second| first.0 == second.0 && first.2.is_some());
    groups
        .map(|group| {
            group
                .iter()
                .map(|launch| launch.2)
                .collect::<Option<_>>()
                .map_or(Launch::Collective, Launch::Group)
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::{Action, Pass, Schedule, Table};
    use rand::{RngExt, SeedableRng};
    use std::collections::{HashMap, VecDeque};

    /// Any sound table: it keeps taking a random action that is free to run.
    fn random_table(
        rng: &mut impl RngExt,
        placement: &[usize],
        stages: usize,
        microbatches: usize,
    ) -> Table {
        let (mut rows, mut done) = (vec![Vec::new(); stages], vec![[0; 3]; placement.len()]);
        while done.iter().any(|counts| counts[2] < microbatches) {
            let (section, kind) = (rng.random_range(0..placement.len()), rng.random_range(0..3));
            let limit = match kind {
                0 => section.checked_sub(1).map_or(microbatches, |before| done[before][0]),
                1 => done.get(section + 1).map_or(done[section][0], |next| next[1]),
                _ => done[section][1],
            };
            if done[section][kind] < limit {
                let pass = [Pass::Forward, Pass::InputGradient, Pass::WeightGradient][kind];
                rows[placement[section]].push(pass.of(section, done[section][kind]));
                done[section][kind] += 1;
            }
        }
        Table(rows)
    }

    /// Plays the stages and their link actors, with a value each way between all sections. A transfer
    /// ends only while it is in the current group at both ends, and first there among those of its peer.
    fn finishes(table: &Checked, placement: &[usize], stages: usize) -> bool {
        let pairs =
            (0..placement.len()).flat_map(|from| (0..placement.len()).map(move |to| [from, to]));
        let edges = Vec::from_iter(pairs.filter(|[from, to]| placement[*from] != placement[*to]));
        let order_of = |stage| {
            let own = Vec::from_iter(
                edges.iter().filter(|edge| edge.iter().any(|&end| placement[end] == stage)),
            );
            let route = |&&[from, to]: &&[usize; 2]| Route {
                id: (from * 7919 + to * 104_729) as u64 % 1009,
                traffic: Traffic::Edge([from, to]),
                is_first: placement[from] == stage,
            };
            let launches = compile(
                &Vec::from_iter(own.iter().map(route)),
                Counts::default(),
                table,
                Purpose::Train,
            );
            let edges_of = |launch| match launch {
                Launch::Group(group) => {
                    Vec::from_iter(group.into_iter().map(|(route, _)| *own[route]))
                }
                Launch::Collective => unreachable!(),
            };
            VecDeque::from_iter(launches.into_iter().map(edges_of))
        };
        let mut orders = Vec::from_iter((0..stages).map(order_of));
        let mut rows = Vec::from_iter((0..stages).map(|stage| table.row(stage)));
        let [mut sent, mut moved, mut freed] =
            [(); 3].map(|()| HashMap::<_, _>::from_iter(edges.iter().map(|&edge| (edge, 0))));
        loop {
            let before =
                (rows.iter().map(|row| row.len()).sum::<usize>(), moved.values().sum::<usize>());
            for row in &mut rows {
                let Some(&Action { section, pass, microbatch }) = row.first() else { continue };
                let at = |end: usize| edges.iter().filter(move |edge| edge[end] == section);
                let in_pass = |[from, to]: &&[usize; 2]| {
                    pass != Pass::WeightGradient && (from < to) == (pass == Pass::Forward)
                };
                let has_room =
                    |edge: &[usize; 2]| sent[edge] - freed[edge] < table.buffers(edge[0], edge[1]);
                if at(1).filter(in_pass).all(|edge| moved[edge] > microbatch)
                    && at(0).filter(in_pass).all(has_room)
                {
                    at(0).filter(in_pass).for_each(|edge| *sent.get_mut(edge).unwrap() += 1);
                    at(1)
                        .filter(|_| matches!(pass, Pass::Backward | Pass::WeightGradient))
                        .for_each(|edge| *freed.get_mut(edge).unwrap() += 1);
                    *row = &row[1..];
                }
            }
            for edge in &edges {
                let ends = edge.map(|section| placement[section]);
                let is_launched = |stage: usize| {
                    orders[stage].front().is_some_and(|group| {
                        group
                            .iter()
                            .all(|route| placement[route[0]] != stage || sent[route] > moved[route])
                            && group
                                .iter()
                                .find(|route| route.map(|section| placement[section]) == ends)
                                == Some(edge)
                    })
                };
                if ends.into_iter().all(is_launched) {
                    *moved.get_mut(edge).unwrap() += 1;
                    for stage in ends {
                        orders[stage][0].retain(|route| route != edge);
                        orders[stage].pop_front_if(|group| group.is_empty());
                    }
                }
            }
            if before == (rows.iter().map(|row| row.len()).sum(), moved.values().sum()) {
                return before.0 == 0 && orders.iter().all(VecDeque::is_empty);
            }
        }
    }

    #[test]
    fn every_sound_table_finishes_with_no_send_buffered() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        use Schedule::*;
        let named = [GPipe, OneFOneB, Interleaved(2), ZbH1, ZbV, DualPipeV];
        for round in 0..300 {
            let (stages, microbatches) = (rng.random_range(2..6), rng.random_range(0..7));
            let mut placement = Vec::from_iter(0..stages);
            let table = match named.get(round % 12) {
                Some(schedule) => {
                    placement = schedule.placement(stages);
                    schedule.table(stages, microbatches)
                }
                None => {
                    placement
                        .extend((0..rng.random_range(0..4)).map(|_| rng.random_range(0..stages)));
                    random_table(&mut rng, &placement, stages, microbatches)
                }
            };
            let checked = Checked::new(table.clone(), &placement, microbatches, true).unwrap();
            assert!(finishes(&checked, &placement, stages), "{table}");
        }
    }
}
