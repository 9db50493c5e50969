//! A job's `output` table.

use crate::files::export::Export;
use crate::files::output::Encoding;
use crate::files::write_whole;
use crate::job::settings::{FloatName, Settings};
use crate::{Error, Result, Trace};
use metrics_exporter_prometheus::PrometheusBuilder;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

pub const KEYS: &str = "
    output.log output.weights output.model_dir output.adapter_dir output.autosave output.trace
    output.timeline output.tensorboard output.metrics_listen output.dtype output.shard_gb";

/// How the files start that are made from a trace.
pub const PERFETTO: &str = r#"{"otherData":{"dropped_records":"#;
pub const SVG: &str = r#"<svg xmlns="http://www.w3.org/2000/svg" width=""#;

const TRACE: &str = "output.trace";
const TIMELINE: &str = "output.timeline";
const LISTEN: &str = "output.metrics_listen";

pub struct OutputSpec {
    pub weights: Option<PathBuf>,
    pub exports: Vec<(Export, PathBuf)>,
    pub encoding: Encoding,
    pub autosaves: bool,
    pub log: Option<PathBuf>,
    trace: Option<PathBuf>,
    timeline: Option<PathBuf>,
    pub tensorboard: Option<PathBuf>,
    listen: Option<SocketAddr>,
}

impl OutputSpec {
    pub fn read(settings: &mut Settings) -> Result<Self> {
        let listen = settings.get::<String>(LISTEN)?.map(|address| address.parse()).transpose();
        let wrong = |_| {
            settings.blame(LISTEN, "it must be an IP address and a port, such as 127.0.0.1:9464")
        };
        let (listen, mut exports) = (listen.map_err(wrong)?, Vec::new());
        for export in [Export::Model, Export::Adapter] {
            exports.extend(settings.path(export.key())?.map(|folder| (export, folder)));
        }
        let mut encoding = Encoding::default();
        encoding.dtype =
            settings.get::<FloatName>("output.dtype")?.map_or(encoding.dtype, Into::into);
        if let Some(gb) = settings.get::<f64>("output.shard_gb")? {
            crate::error::positive("shard_gb", gb)
                .map_err(|_| settings.blame("output.shard_gb", "it must be above 0"))?;
            encoding.shard_bytes = (gb * 1e9) as u64;
        }
        Ok(Self {
            encoding,
            weights: settings.path("output.weights")?,
            exports,
            autosaves: settings.get("output.autosave")?.unwrap_or(true),
            log: settings.path("output.log")?,
            listen,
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
    pub fn listen(&self, settings: &Settings) -> Result<()> {
        let Some(address) = self.listen else { return Ok(()) };
        if address.port() == 0 {
            return Err(settings.blame(LISTEN, "its port must not be 0"));
        }
        let installed = PrometheusBuilder::new().with_http_listener(address).install();
        installed
            .map_err(|cause| settings.blame(LISTEN, format!("cannot listen on {address}: {cause}")))
    }

    pub fn write_traces(&self, trace: &Trace) -> Result<()> {
        let traced = self.trace.iter().try_for_each(|path| {
            sternwheel_kernels::write_whole(path, |file| trace.write_perfetto(file))
                .map_err(|cause| Error::write(path, cause))
        });
        let drawn =
            self.timeline.iter().try_for_each(|path| write_whole(path, trace.svg().as_bytes()));
        traced.and(drawn)
    }
}
