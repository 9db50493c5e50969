//! How a model's sections connect, worked out from their signatures and checked before any runs.

use crate::Error;
use std::collections::{HashMap, HashSet};
use sternwheel_stages::{Objective, Ports, Signature, Table, UpdatePlan, Usage};

/// Which way a value travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

impl Direction {
    pub fn ports(self, signature: &Signature) -> &Ports {
        match self {
            Self::Forward => &signature.forward,
            Self::Backward => &signature.backward,
        }
    }
}

/// Where a received value comes from.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    /// The objective's feed of this number.
    Feed(usize),
    Sent {
        section: usize,
        port: usize,
    },
}

/// A section, and the position of a parameter in its signature.
pub type Holder = (usize, usize);

pub struct Topology {
    pub signatures: Vec<Signature>,
    /// The stage of each section.
    pub placement: Vec<usize>,
    /// By direction, section and receiving port.
    origins: [Vec<Vec<Origin>>; 2],
    /// For each parameter of the update plan, the sections that read it. The first is its owner.
    pub holders: Vec<Vec<Holder>>,
}

impl Topology {
    pub fn new(
        signatures: Vec<Signature>,
        placement: Vec<usize>,
        objective: &Objective,
        plan: &UpdatePlan,
    ) -> Result<Self, Error> {
        let connect = || {
            check_terms(&signatures, objective)?;
            check_tables(&signatures, objective)?;
            let forward = origins(&signatures, Direction::Forward, objective)?;
            let backward = origins(&signatures, Direction::Backward, objective)?;
            Ok(([forward, backward], holders(&signatures, plan)?))
        };
        let (origins, holders) = connect().map_err(Error::Sections)?;
        Ok(Self { signatures, placement, origins, holders })
    }

    pub fn origins(&self, direction: Direction, section: usize) -> &[Origin] {
        &self.origins[direction as usize][section]
    }

    pub fn sections_on(&self, stage: usize) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.placement.len()).filter(move |&section| self.placement[section] == stage)
    }
}

fn origins(
    signatures: &[Signature],
    direction: Direction,
    objective: &Objective,
) -> Result<Vec<Vec<Origin>>, String> {
    let mut order: Vec<usize> = (0..signatures.len()).collect();
    let mut offered = HashMap::new();
    match direction {
        Direction::Backward => order.reverse(),
        Direction::Forward => {
            let feeds = objective.feeds.iter().enumerate();
            offered.extend(feeds.map(|(index, feed)| (&feed.name, Origin::Feed(index))));
        }
    }
    let (mut origins, mut unread) = (vec![Vec::new(); signatures.len()], Vec::new());
    for section in order {
        let ports = direction.ports(&signatures[section]);
        for name in &ports.receives {
            let missing =
                || format!("section {section} receives `{name}`, which nothing upstream sends");
            origins[section].push(*offered.get(name).ok_or_else(missing)?);
        }
        let received: HashSet<_> = ports.receives.iter().collect();
        unread.retain(|name| !received.contains(name));
        for (port, name) in ports.sends.iter().enumerate() {
            if offered.insert(name, Origin::Sent { section, port }).is_some() {
                return Err(format!(
                    "section {section} sends `{name}`, a name that is already in use"
                ));
            }
            unread.push(name);
        }
    }
    unread.first().map_or(Ok(origins), |name| Err(format!("no section receives `{name}`")))
}

fn holders(signatures: &[Signature], plan: &UpdatePlan) -> Result<Vec<Vec<Holder>>, String> {
    let spec = |(section, index): Holder| &signatures[section].parameters[index];
    let mut by_name: HashMap<&str, Vec<Holder>> = HashMap::new();
    for (section, signature) in signatures.iter().enumerate() {
        for (index, listed) in signature.parameters.iter().enumerate() {
            let holders = by_name.entry(&listed.name).or_default();
            if let Some(&other) =
                holders.first().filter(|&&other| spec(other).shape != listed.shape)
            {
                let (name, here, there) = (&listed.name, &listed.shape, &spec(other).shape);
                return Err(format!(
                    "`{name}` is {there:?} in section {}, but {here:?} in {section}",
                    other.0
                ));
            }
            holders.push((section, index));
        }
    }
    let has_gradient =
        |holders: &Vec<Holder>| holders.iter().any(|&holder| !spec(holder).uses.is_empty());
    let updated = plan.parameters.iter().map(|update| {
        let holders = by_name.remove(update.name.as_str()).filter(has_gradient);
        holders.ok_or_else(|| format!("no section has a gradient for `{}`", update.name))
    });
    let updated = updated.collect::<Result<_, _>>()?;
    match by_name.iter().find(|(_, holders)| has_gradient(holders)) {
        Some((name, _)) => Err(format!("`{name}` has a gradient, but no update")),
        None => Ok(updated),
    }
}

fn check_tables(signatures: &[Signature], objective: &Objective) -> Result<(), String> {
    for spec in signatures.iter().flat_map(|signature| &signature.parameters) {
        let is_it = |table: &Table| {
            table.parameter == spec.name && spec.shape.first() == Some(&table.height)
        };
        if spec.uses.contains(&Usage::Sparse) && !objective.tables.iter().any(is_it) {
            return Err(format!(
                "`{}` has a sparse gradient, but is no table of the objective",
                spec.name
            ));
        }
    }
    Ok(())
}

fn check_terms(signatures: &[Signature], objective: &Objective) -> Result<(), String> {
    let mut reported: Vec<_> =
        signatures.iter().flat_map(|section| section.terms.iter().copied()).collect();
    reported.sort_unstable();
    if reported.iter().copied().eq(0..objective.terms.len()) {
        return Ok(());
    }
    Err(format!(
        "the objective has {} terms, but the sections report {reported:?}",
        objective.terms.len()
    ))
}
