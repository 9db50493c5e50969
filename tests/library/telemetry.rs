//! Traces, and metrics for the embedding program's own recorder.

use crate::support::*;
use metrics_exporter_prometheus::PrometheusBuilder;
use sternwheel::*;

const NASTY: &str = "<b>\"x\"&\\";

/// Its one activation between stages has 5 floats a sample, and a name that is not plain.
fn two_layers() -> Program {
    let net = Builder::new();
    let label = net.labels("label");
    let logits = net.input("x", &[6]).linear("a", 5).tanh().named(NASTY).linear("b", 3);
    net.metric(NASTY, logits.accuracy(label).mean());
    net.finish(logits.softmax_cross_entropy(label).mean()).unwrap()
}

#[test]
fn a_programs_own_recorder_gets_the_figures_of_every_step() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let mut trainer =
        Trainer::new(&two_layers(), &Optimizer::sgd(0.5), &strategy().cut(["b"]).replicas(2))
            .unwrap();
    let steps = metrics::with_local_recorder(&recorder, || {
        [0, 1, 2].map(|seed| trainer.step(&mlp_batch(10, seed)).unwrap())
    });
    let text = recorder.handle().render();
    let value = |series: &str| {
        let found =
            text.lines().find_map(|line| line.strip_prefix(&format!("sternwheel_{series} ")));
        found.unwrap_or_else(|| panic!("{series}:\n{text}")).parse::<f64>().unwrap()
    };
    assert_eq!(
        [value("step"), value("samples_total"), value("skipped_steps_total")],
        [3.0, 30.0, 0.0]
    );
    assert_eq!([value("loss") as f32, value("learning_rate") as f32], [steps[2].loss, 0.5]);
    for link in [r#"{from="0",to="1"}"#, r#"{from="1",to="0"}"#] {
        assert_eq!(value(&format!("link_sent_bytes_total{link}")), (30 * 5 * 4) as f64);
    }
    let among_replicas = [0, 1]
        .map(|from| value(&format!(r#"link_sent_bytes_total{{from="{from}",to="replicas"}}"#)));
    assert_eq!(among_replicas[0] + among_replicas[1], (3 * steps[0].replica_traffic) as f64);
    assert_eq!(value(r#"stage_peak_memory_bytes{stage="1"}"#), steps[2].peak_bytes[1] as f64);
    assert_eq!(value(r#"stage_waiting_seconds_count{stage="1"}"#), 3.0);
    let busy: f64 = steps.iter().map(|step| step.busy[0].as_secs_f64()).sum();
    assert!((value(r#"stage_busy_seconds_sum{stage="0"}"#) - busy).abs() < 1e-9);
    assert_eq!(value(r#"metric{name="<b>\"x\"&\\"}"#), steps[2].metrics.get(NASTY).unwrap());
}

#[test]
fn a_trace_has_a_track_for_each_actor_and_an_arrow_for_each_tensor() {
    let layout = strategy().cut(["b"]).replicas(2).microbatches(3);
    let step = |layout: Strategy| {
        let mut trainer = Trainer::new(&two_layers(), &Optimizer::sgd(0.5), &layout).unwrap();
        trainer.step(&mlp_batch(12, 0)).map(|_| trainer).unwrap()
    };
    assert!(traced(&step(layout.clone())).is_empty());
    let trainer = step(layout.trace(true));
    let events = traced(&trainer);
    let named = |name: &str| Vec::from_iter(events.iter().filter(|event| event["name"] == name));
    assert_eq!(
        ["thread_name", "allreduce", "update", "1F2", "0B0"].map(|name| named(name).len()),
        [8, 4, 4, 2, 2]
    );
    let sends = named("send");
    let activations =
        Vec::from_iter(sends.iter().filter(|send| send["args"]["value"] == format!("`{NASTY}`")));
    assert!(
        activations.len() == 6 && activations.iter().all(|send| send["args"]["bytes"] == 2 * 5 * 4)
    );
    assert_eq!(named("tensor").len(), 2 * sends.len());
    let span = |name, process| {
        let event = named(name).into_iter().find(|event| event["pid"] == process).unwrap();
        ["ts", "dur"].map(|field| event[field].as_f64().unwrap())
    };
    let ([start, length], [next, _]) = (span("0F0", 1), span("0F1", 1));
    assert!(length > 0.0 && start + length <= next + 0.01);
    assert!(trainer.trace().svg().contains("Step 1 as it ran"));
}
