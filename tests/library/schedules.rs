//! Named schedules, and tables from files.

use crate::support::*;
use std::collections::BTreeMap;
use sternwheel::*;

fn dumped_by_pytorch(name: &str) -> String {
    std::fs::read_to_string(target::root().join(format!("tests/data/schedules/{name}.csv")))
        .unwrap()
}

#[test]
fn every_schedule_gives_the_bits_of_one_stage_on_up_to_8_stages_and_32_microbatches() {
    let (program, optimizer) = (tower(4, 4), Optimizer::adam(0.01));
    // The emulator takes long over each launch.
    let stride = if target::device() == Device::Cpu { 1 } else { 7 };
    let batches = Vec::from_iter((1..=32).step_by(stride).map(|samples| tower_batch(samples, 4)));
    let base = strategy().microbatch_size(1);
    let expected = run(&program, &optimizer, &base, &batches);
    for stages in (1..=8).step_by(stride) {
        for (schedule, _) in SCHEDULES {
            let layout = base.clone().stages(stages).schedule(schedule);
            assert!(run(&program, &optimizer, &layout, &batches) == expected, "{layout:?}");
        }
    }
    let deep = base.stages(3).schedule(Schedule::Interleaved).sections_per_stage(4);
    assert!(run(&program, &optimizer, &deep, &batches) == expected);
}

#[test]
fn pytorchs_tables_run_also_on_short_batches_and_replicas() {
    let (program, optimizer) = (tower(2, 4), Optimizer::adam(0.01).clip_norm(0.5));
    let (batches, base) =
        ([20, 7, 1].map(|samples| tower_batch(samples, 4)), strategy().replicas(2));
    let expected = run(&program, &optimizer, &base, &batches);
    for name in ["interleaved", "interleaved-zero-bubble", "zb-v", "zb-v-comms", "dualpipe-v"] {
        let layout = base.clone().schedule_table(dumped_by_pytorch(name));
        assert!(run(&program, &optimizer, &layout, &batches) == expected, "{name}");
    }
}

#[test]
fn the_named_schedules_run_in_pytorchs_order() {
    let order = |layout: Strategy| {
        let mut trainer =
            Trainer::new(&tower(2, 4), &Optimizer::sgd(0.1), &layout.trace(true)).unwrap();
        trainer.step(&tower_batch(8, 4)).unwrap();
        let mut rows = BTreeMap::<_, Vec<_>>::new();
        for event in traced(&trainer).iter().filter(|event| event["args"]["section"].is_u64()) {
            rows.entry(event["pid"].as_u64()).or_default().push(event["name"].to_string());
        }
        assert!(rows.len() == 4 && rows.values().all(|row| row.len() >= 32));
        rows
    };
    for (schedule, name) in [
        (Schedule::Interleaved, "interleaved"),
        (Schedule::ZbV, "zb-v"),
        (Schedule::DualPipeV, "dualpipe-v"),
    ] {
        let theirs = order(strategy().schedule_table(dumped_by_pytorch(name)));
        assert_eq!(order(strategy().stages(4).schedule(schedule)), theirs, "{name}");
    }
}

#[test]
fn what_does_not_fit_a_schedule_is_refused_with_the_cause() {
    let (program, sgd) = (tower(1, 4), Optimizer::sgd(0.1));
    let table = || strategy().schedule_table("0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1");
    for (layout, cause) in [
        (
            table().microbatches(8),
            "schedule_file: its table has 2 microbatches, but `microbatches` is 8",
        ),
        (
            table().microbatch_size(1).plan_for(3, 1),
            "its table has 2 microbatches, but a batch makes 3",
        ),
        (table().microbatches(2).stages(3), "its table has 2 stages, but `stages` is 3"),
        // It takes its backward passes last to first, which would change the order of the sums.
        (
            strategy().schedule_table(dumped_by_pytorch("looped-bfs")),
            "4B7 in the row of stage 0 must come after 4B0",
        ),
        (strategy().stages(6).schedule(Schedule::ZbV), "`zb-v` on 6 stages has 12 sections, but"),
        (
            strategy().stages(2).schedule(Schedule::ZbV).cut(["out0"]),
            "it makes 2 sections, but `zb-v` on 2 stages has 4",
        ),
        (strategy().sections_per_stage(2), "sections_per_stage: it has no effect"),
        (strategy().schedule(Schedule::Interleaved).sections_per_stage(0), "from 1 to 16"),
    ] {
        let refusal = Trainer::new(&program, &sgd, &layout).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    let mut trainer = Trainer::new(&program, &sgd, &table().microbatch_size(1)).unwrap();
    let refusal = trainer.step(&tower_batch(3, 4)).unwrap_err().to_string();
    assert!(
        refusal.ends_with("3 microbatches in a replica, but the schedule's table has 2"),
        "{refusal}"
    );
    assert_eq!(trainer.step(&tower_batch(2, 4)).unwrap().number, 1);
}
