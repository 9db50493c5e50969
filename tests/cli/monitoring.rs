//! Traces, timelines, served metrics and TensorBoard folders. `scripts/check_monitoring.py` gives them to
//! their real readers.

use crate::cluster::wait_for_steps;
use crate::support::*;
use serde_json::Value as Json;
use std::collections::BTreeSet;
use std::net::TcpListener;

fn events(folder: &Folder) -> Vec<Json> {
    serde_json::from_str::<Json>(&folder.read("trace.json")).unwrap()["traceEvents"]
        .as_array()
        .unwrap()
        .clone()
}

#[test]
fn one_trace_has_all_ranks_on_one_clock() {
    let folder = Folder::new();
    let job = "train job.toml train.steps=2 parallel.stages=2 parallel.link=tcp output.trace=trace.json output.timeline=step.svg";
    folder.succeed(&format!("launch --procs 4 -- $SELF {job}"));
    let events = events(&folder);
    let tracks = |name| {
        BTreeSet::from_iter(
            events.iter().filter(|event| event["name"] == name).map(|event| event["tid"].as_u64()),
        )
    };
    assert_eq!(["thread_name", "allreduce", "send"].map(|name| tracks(name).len()), [8, 4, 8]);
    let start = |name| {
        let own = events.iter().filter(|event| event["name"] == name && event["args"]["step"] == 2);
        own.map(|event| event["ts"].as_f64().unwrap()).reduce(f64::min).unwrap()
    };
    assert!(["0F0", "1F0", "1B0", "0B0"].map(start).is_sorted());
    assert!(folder.read("step.svg").contains("Step 2 as it ran"));
}

#[test]
fn a_job_that_fails_or_is_interrupted_still_writes_its_trace() {
    let folder = Folder::new();
    let job = "train job.toml parallel.stages=2 output.trace=trace.json train.steps=100000000";
    let diverging = "model.activation=relu optimizer.kind=sgd optimizer.lr=1e12";
    assert_refused(&folder.run(&format!("{job} {diverging}")), 1, &["not finite"]);
    assert!(events(&folder).iter().any(|event| event["args"]["step"] == 1));
    let running = folder.start(&[], &format!("{job} output.log=log.jsonl"));
    wait_for_steps(&folder);
    running.signal("INT");
    assert_refused(&running.finish(), 1, &["stopped by a signal"]);
    let last =
        events(&folder).iter().filter_map(|event| event["args"]["step"].as_f64()).reduce(f64::max);
    assert_eq!(last, column(&folder.log(), "step", "step").pop());
}

#[test]
fn metrics_are_served_while_the_job_runs() {
    let (folder, address) = (Folder::new(), target::free_endpoints(1));
    let job = format!(
        "train job.toml train.steps=100000000 output.log=log.jsonl output.metrics_listen={address}"
    );
    let _running = folder.start(&[], &job);
    wait_for_steps(&folder);
    let direct = ureq::Agent::new_with_config(ureq::Agent::config_builder().proxy(None).build());
    let page = direct
        .get(format!("http://{address}/metrics"))
        .call()
        .unwrap()
        .body_mut()
        .read_to_string()
        .unwrap();
    assert!(
        page.contains("\nsternwheel_loss ")
            && page.contains("sternwheel_metric{name=\"accuracy\"}"),
        "{page}"
    );
}

#[test]
fn an_output_that_cannot_be_had_is_refused_before_anything_is_written() {
    let (folder, taken) = (Folder::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    folder.write("log.jsonl", "earlier");
    for (setting, cause) in [
        (format!("output.metrics_listen={}", taken.local_addr().unwrap()), "cannot listen"),
        ("output.metrics_listen=9464".into(), "an IP address and a port"),
        ("output.trace=data.safetensors".into(), "something else"),
        ("output.timeline=.".into(), "it is a folder"),
        ("output.tensorboard=job.toml".into(), "cannot write"),
        ("output.tensorboard=out/board output.weights=out".into(), "that name for a file"),
    ] {
        let finished = folder.run(&format!("train job.toml output.log=log.jsonl {setting}"));
        assert_refused(&finished, 2, &[setting.split('=').next().unwrap(), cause]);
        assert_eq!(folder.read("log.jsonl"), "earlier");
    }
}
