//! The outputs that show how a job runs: its trace, its timeline, its metrics and its TensorBoard folder.

use crate::failure::Failure;
use crate::outputs::{PERFETTO, SVG, write_whole};
use crate::settings::Settings;
use metrics_exporter_prometheus::PrometheusBuilder;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use sternwheel::Trace;

const TRACE: &str = "output.trace";
const TIMELINE: &str = "output.timeline";
const LISTEN: &str = "output.metrics_listen";

pub struct Monitors {
    trace: Option<PathBuf>,
    timeline: Option<PathBuf>,
    pub tensorboard: Option<PathBuf>,
    listen: Option<SocketAddr>,
}

impl Monitors {
    pub fn read(settings: &mut Settings) -> Result<Self, Failure> {
        let listen = settings.get::<String>(LISTEN)?.map(|address| address.parse()).transpose();
        let wrong = |_| {
            settings.blame(LISTEN, "it must be an IP address and a port, such as 127.0.0.1:9464")
        };
        Ok(Self {
            listen: listen.map_err(wrong)?,
            trace: settings.path(TRACE)?,
            timeline: settings.path(TIMELINE)?,
            tensorboard: settings.path("output.tensorboard")?,
        })
    }

    /// The files that are made from the trace, each with its key and its first bytes.
    pub fn traces(&self) -> impl Iterator<Item = (&'static str, &Path, &'static str)> {
        let keyed = [(TRACE, &self.trace, PERFETTO), (TIMELINE, &self.timeline, SVG)];
        keyed.into_iter().filter_map(|(key, path, opening)| Some((key, path.as_deref()?, opening)))
    }

    pub fn is_traced(&self) -> bool {
        self.traces().next().is_some()
    }

    /// Serves the process's metrics from now on, if the job asks for that.
    pub fn listen(&self, settings: &Settings) -> Result<(), Failure> {
        let Some(address) = self.listen else { return Ok(()) };
        if address.port() == 0 {
            return Err(settings.blame(LISTEN, "its port must not be 0"));
        }
        let installed = PrometheusBuilder::new().with_http_listener(address).install();
        installed
            .map_err(|cause| settings.blame(LISTEN, format!("cannot listen on {address}: {cause}")))
    }

    pub fn write(&self, trace: &Trace) -> Result<(), Failure> {
        let traced = self.trace.iter().try_for_each(|path| {
            sternwheel_kernels::write_whole(path, |file| trace.write_perfetto(file))
                .map_err(|cause| Failure::cannot_write(path, cause))
        });
        let drawn =
            self.timeline.iter().try_for_each(|path| write_whole(path, trace.svg().as_bytes()));
        traced.and(drawn)
    }
}
