//! Starts a pipeline. No rank goes on unless all have started, from the same weights.

use super::engine::Engine;
use super::stages::{Stages, agree};
use super::wiring::{self, Wiring};
use super::{Assembly, Model, Pipeline};
use crate::actors::feeder::Feeder;
use crate::checkpoint::{Checkpointer, Contents, Ranks};
use crate::cluster::agreement::Intent;
use crate::topology::Topology;
use crate::{Error, Hardware};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use sternwheel_stages::ParameterSpec;
use xxhash_rust::xxh3::xxh3_64;

impl Pipeline {
    /// Checks that the model fits the layout, and starts the actors of this process's devices.
    pub fn start(model: &Model, hardware: &Hardware, assembly: Assembly) -> Result<Self, Error> {
        let Assembly { layout, mut supervisor, watch, cluster, polls } = assembly;
        let signatures: Vec<_> =
            (model.sections)().iter().map(|section| section.signature().clone()).collect();
        let placement = model.schedule.placement(layout.stages);
        if placement.len() != signatures.len() {
            let (placed, given) = (placement.len(), signatures.len());
            return Err(Error::Sections(format!(
                "the schedule places {placed}, but there are {given}"
            )));
        }
        let topology = &Topology::new(signatures, placement, &model.objective, model.plan)?;
        let (objective, feeding) =
            (&Arc::new(model.objective.clone()), supervisor.watch(None, false));
        let mut linked = None;
        if let Some((cluster, world)) = &cluster {
            let verdict = Engine::agree_on(cluster, &watch, world, hardware);
            linked = Some(verdict.map_err(|error| error.or_else(|| supervisor.cause_of_halt()))?);
        }
        let (cluster, (choice, engine)) = (cluster.map(|(cluster, _)| cluster), linked.unzip());

        let checksums = RefCell::new(BTreeMap::new());
        let initial = |spec: &ParameterSpec| {
            let value = (model.initial)(spec)?;
            if cluster.is_some() {
                checksums.borrow_mut().insert(spec.name.clone(), xxh3_64(value.as_bytes()));
            }
            Ok(value)
        };
        let wiring = Wiring {
            model: &Model { objective: model.objective.clone(), initial: &initial, ..*model },
            objective,
            topology,
            layout,
            hardware,
            cluster: cluster.as_ref().zip(engine.as_ref()),
            polls,
        };
        let started = wiring.start(&mut supervisor).and_then(|handles| {
            let device = |(index, handle): (usize, &wiring::StageHandle)| {
                Ok((layout.device(handle.actor), hardware.device(index, 1)?.metered(&handle.meter)))
            };
            Ok((handles.iter().enumerate().map(device).collect::<Result<_, Error>>()?, handles))
        });
        let verdict = agree(cluster.as_ref(), &watch, 0, || match &started {
            Ok(_) => Intent::Start,
            Err(Error::Start(cause)) => Intent::Refuse(cause.clone()),
            Err(error) => Intent::Refuse(error.to_string()),
        });
        let (devices, handles) = started?;
        let cluster = cluster.map(Arc::new);
        let ranks = Ranks { cluster: cluster.clone(), watch: supervisor.watch(None, false) };
        let mut this = Self {
            feeder: Feeder::new(
                model.schedule,
                &model.plan.rate,
                objective.clone(),
                topology,
                layout,
                devices,
            ),
            spare: Vec::new(),
            stages: Stages { handles, layout, watch, pages: supervisor.pages.1.clone() },
            supervisor,
            feeding,
            checkpointer: Checkpointer::new(Contents::new(topology, model.plan), ranks),
            choice,
            cancel: Arc::default(),
            cluster,
        };
        verdict.map_err(|_| this.failure())?.map_err(Error::start)?;
        if let Some(cluster) = &this.cluster {
            let verdict = cluster.compare_weights(&this.stages.watch, checksums.take());
            verdict.map_err(|_| this.failure())?.map_err(Error::Batch)?;
        }
        if let Some((engine, (place, _))) = engine.zip(this.place()) {
            let reached = engine.start(place, &mut this.supervisor)?;
            let reached = this.stages.watch.receive(&reached, || "its link actor to start".into());
            // No rank may leave while another's link still needs it to start.
            let reached = reached.and_then(|()| {
                agree(this.cluster.as_deref(), &this.stages.watch, 0, || Intent::Start)
            });
            reached
                .map_err(|_| match this.failure() {
                    Error::Failed { actor, cause, .. } => Error::Start(format!("{actor}: {cause}")),
                    error => error,
                })?
                .map_err(Error::start)?;
        }
        Ok(this)
    }
}
