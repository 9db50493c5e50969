//! Progress on standard error, as a bar on a terminal and as plain lines elsewhere.

use super::signals;
use super::terminal::{clear_bar, note, show_bar};
use indicatif::{HumanDuration, ProgressBar};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use sternwheel::job::Observer;
use sternwheel::{Evaluation, Step};

/// Shows a job's steps, and tells it of signals.
#[derive(Default)]
pub struct Progress(Mutex<Option<Steps>>);

impl Observer for Progress {
    fn start(&self, done: u64, total: u64) {
        signals::begin_work();
        let bar = show_bar(total, "{wide_bar} {pos}/{len}  {msg}").with_position(done);
        let ((overall, recent), last_shown) = (Default::default(), Instant::now());
        *self.0.lock().expect(ALIVE) = Some(Steps { bar, total, overall, recent, last_shown });
    }

    fn step(&self, step: &Step) {
        self.0.lock().expect(ALIVE).iter_mut().for_each(|steps| steps.step(step));
    }

    fn evaluation(&self, step: u64, evaluation: &Evaluation) {
        note(format_args!("step {step}: {}", describe(evaluation)));
    }

    fn end(&self) {
        signals::begin_ending();
    }

    fn stopped_by(&self) -> Option<&str> {
        signals::is_asked_to_stop().then_some("a signal")
    }

    fn wait_for_log(&self, log: &std::fs::File) -> bool {
        signals::wait_for_room(log)
    }
}

const MIB: f64 = (1 << 20) as f64;
const ALIVE: &str = "a panic ends the process";

impl Progress {
    /// The lines on speed, and on how busy and how full the stages were.
    pub fn summary(self) -> Vec<String> {
        clear_bar();
        self.0.into_inner().expect(ALIVE).iter().flat_map(Steps::summary).collect()
    }
}

pub fn describe(evaluation: &Evaluation) -> String {
    let accuracy = evaluation.metrics.get("accuracy");
    let accuracy =
        accuracy.map_or(String::new(), |share| format!(", accuracy {:.2}%", 100.0 * share));
    let perplexity =
        evaluation.perplexity().map_or(String::new(), |value| format!(", perplexity {value:.2}"));
    format!(
        "Held-out loss {:.4}{accuracy}{perplexity} on {} sample{}",
        evaluation.loss,
        evaluation.samples,
        if evaluation.samples == 1 { "" } else { "s" }
    )
}

struct Steps {
    bar: ProgressBar,
    total: u64,
    /// All steps so far, and those since progress was last shown.
    overall: Tally,
    recent: Tally,
    last_shown: Instant,
}

#[derive(Default)]
struct Tally {
    steps: u64,
    skipped: u64,
    /// Samples or, for a language model, scored tokens.
    items: u64,
    are_tokens: bool,
    loss: f64,
    time: Duration,
    busy: Vec<Duration>,
    /// Of the last step that scored anything.
    last_loss: Option<f64>,
    peak_bytes: Vec<usize>,
}

impl Tally {
    fn add(&mut self, step: &Step) {
        self.steps += 1;
        self.skipped += u64::from(step.skipped);
        let items = step.tokens.unwrap_or(step.samples as u64);
        (self.items, self.are_tokens) = (self.items + items, step.tokens.is_some());
        if items > 0 {
            self.loss += f64::from(step.loss) * items as f64;
            self.last_loss = Some(step.loss.into());
        }
        self.peak_bytes.clone_from(&step.peak_bytes);
        self.time += step.elapsed;
        self.busy.resize(step.busy.len(), Duration::ZERO);
        self.busy.iter_mut().zip(&step.busy).for_each(|(total, busy)| *total += *busy);
    }

    fn speed(&self) -> String {
        format!(
            "{:.0} {}/s",
            self.items as f64 / self.time.as_secs_f64(),
            if self.are_tokens { "tokens" } else { "samples" }
        )
    }
}

impl Steps {
    fn step(&mut self, step: &Step) {
        self.overall.add(step);
        self.recent.add(step);
        let pause = Duration::from_millis(if self.bar.is_hidden() { 2000 } else { 100 });
        if self.last_shown.elapsed() < pause && self.overall.steps != 1 && step.number != self.total
        {
            return;
        }
        let recent = std::mem::take(&mut self.recent);
        let per_step = self.overall.time.as_secs_f64() / self.overall.steps as f64;
        let left = Duration::try_from_secs_f64(per_step * (self.total - step.number) as f64);
        let loss = if recent.items == 0 {
            "nothing scored".into()
        } else {
            format!("mean loss {:.4}", recent.loss / recent.items as f64)
        };
        let status = format!(
            "{loss}  {}  {:#} left",
            recent.speed(),
            HumanDuration(left.unwrap_or(Duration::from_secs(u32::MAX.into()))),
        );
        if self.bar.is_hidden() {
            note(format_args!("step {}/{}  {status}", step.number, self.total));
        }
        self.bar.set_message(status);
        self.bar.set_position(step.number);
        self.last_shown = Instant::now();
    }

    fn summary(&self) -> Vec<String> {
        let Tally { steps, skipped, time, busy, last_loss, peak_bytes, .. } = &self.overall;
        if *steps == 0 {
            return vec!["Trained no steps".into()];
        }
        let speed = self.overall.speed();
        let loss = last_loss.map_or(String::new(), |loss| format!("; last loss {loss:.4}"));
        let shares =
            busy.iter().map(|busy| format!("{:.1}%", 100.0 * busy.div_duration_f64(*time)));
        let peaks = peak_bytes.iter().map(|&bytes| format!("{:.2} MiB", bytes as f64 / MIB));
        let plural = if *steps == 1 { "" } else { "s" };
        let mut lines = vec![
            format!("Trained {steps} step{plural} in {time:.1?}, at {speed}{loss}"),
            format!("Busy: {}", by_stage(shares)),
            format!("Tensor memory: {}", by_stage(peaks)),
        ];
        lines.extend((*skipped > 0).then(|| format!("Steps skipped after an overflow: {skipped}")));
        lines
    }
}

fn by_stage(figures: impl Iterator<Item = String>) -> String {
    Vec::from_iter(figures.enumerate().map(|(stage, text)| format!("stage {stage} {text}")))
        .join(", ")
}
