//! The planner, at stated rates so that no test depends on a clock.

use crate::support::*;
use serde_json::Value as Json;
use sternwheel::*;

const WIDTH: usize = 64;
const SAMPLES: usize = 2048;

fn paper() -> Strategy {
    on_paper(strategy()).device(Device::Cpu).plan_for(SAMPLES, 1)
}

fn plan(strategy: &Strategy) -> Result<Plan> {
    tower(8, WIDTH).plan(&Optimizer::adam(1e-3), strategy)
}

fn json(plan: &Plan) -> Json {
    serde_json::from_str(&plan.json()).unwrap()
}

fn most(bytes: &[usize]) -> f64 {
    *bytes.iter().max().unwrap() as f64
}

/// What each stage came to hold.
fn held(strategy: &Strategy) -> Vec<usize> {
    let mut trainer = Trainer::new(&tower(8, WIDTH), &Optimizer::adam(1e-3), strategy).unwrap();
    let (data, mut peaks) = (Dataset::new(tower_batch(SAMPLES, WIDTH)).unwrap(), Vec::new());
    let keep = |step: &Step| {
        peaks.clone_from(&step.peak_bytes);
        std::ops::ControlFlow::Continue(())
    };
    trainer.train(data.batches(SAMPLES).epochs(3), keep).unwrap();
    peaks
}

#[test]
fn every_schedules_memory_is_predicted_within_5_percent() {
    let variants: [fn(Strategy) -> Strategy; 3] = [
        |strategy| strategy,
        |strategy| strategy.recompute(Recompute::Block),
        |strategy| strategy.replicas(2).shard_optimizer(true),
    ];
    for (schedule, _) in SCHEDULES {
        for variant in variants {
            let layout = variant(paper().stages(3).schedule(schedule));
            for (held, &predicted) in
                held(&layout).into_iter().zip(plan(&layout).unwrap().peak_bytes())
            {
                assert!(
                    (predicted as f64 / held as f64 - 1.0).abs() < 0.05,
                    "{predicted}, not {held}: {layout:?}"
                );
            }
        }
    }
}

#[test]
fn auto_is_no_slower_than_any_named_schedule_or_any_single_cut() {
    let auto = plan(&paper().stages(2).schedule(Schedule::Auto)).unwrap();
    assert!(auto.bubble() < 0.04 && plan(&paper().stages(2)).unwrap().bubble() > 0.1, "{auto}");
    let named = SCHEDULES.map(|(schedule, _)| paper().stages(2).schedule(schedule));
    let cuts = (1..8).map(|at| paper().schedule(Schedule::ZbH1).cut([format!("in{at}")]));
    for layout in named.into_iter().chain(cuts) {
        assert!(
            auto.step_time() <= plan(&layout).unwrap().step_time().mul_f64(1.025),
            "{layout:?}"
        );
    }
}

#[test]
fn auto_keeps_a_given_cut_and_shuns_traffic_on_a_slow_link() {
    let given = json(&plan(&paper().schedule(Schedule::Auto).cut(["in3"])).unwrap());
    assert_eq!((&given["cut"][0], &given["schedule"]), (&"in3".into(), &"zb-h1".into()));
    let slow = json(&plan(&paper().stages(2).schedule(Schedule::Auto).link_rate(0.001)).unwrap());
    assert_eq!(slow["cut"].as_array().unwrap().len(), 1, "{slow}");
}

#[test]
fn a_product_counts_on_its_own_stage_when_a_cut_parts_it_from_its_activation() {
    let net = Builder::new();
    let hidden = net.input("x", &[1024]).linear("wide", 256).relu().named("active");
    let loss = hidden.linear("narrow", 2).softmax_cross_entropy(net.labels("label")).mean();
    let found = net.finish(loss).unwrap().plan(&Optimizer::sgd(0.1), &paper().cut(["active"]));
    let stages = &json(&found.unwrap())["stages"];
    let [first, second] = [0, 1].map(|stage| stages[stage]["busy_ms"].as_f64().unwrap());
    assert!(second < 0.2 * first, "{stages}");
}

#[test]
fn recomputation_goes_only_as_far_as_the_limit_needs() {
    let base = paper().stages(2);
    let [none, all] = [Recompute::None, Recompute::Block]
        .map(|recompute| plan(&base.clone().recompute(recompute)).unwrap());
    let limited =
        |bytes: f64| base.clone().recompute(Recompute::Auto).memory_limit_gib(bytes / GIB);
    assert_eq!(
        plan(&limited(most(none.peak_bytes()) + 1.0)).unwrap().step_time(),
        none.step_time()
    );
    let between = (most(none.peak_bytes()) + most(all.peak_bytes())) / 2.0;
    let some = plan(&limited(between)).unwrap();
    assert!(none.step_time() < some.step_time() && some.step_time() < all.step_time(), "{some}");
    assert!(most(some.peak_bytes()) <= between && most(&held(&limited(between))) <= 1.03 * between);
}

#[test]
fn a_job_that_cannot_fit_is_refused_with_changes_that_do() {
    let base = paper().stages(2).schedule(Schedule::GPipe);
    let base = base.clone().memory_limit_gib(0.75 * most(plan(&base).unwrap().peak_bytes()) / GIB);
    let refusal =
        Trainer::new(&tower(8, WIDTH), &Optimizer::adam(1e-3), &base).unwrap_err().to_string();
    assert!(refusal.starts_with("memory_limit_gib: stage "), "{refusal}");
    for (words, changed) in [
        ("`schedule = \"auto\"`", base.clone().schedule(Schedule::Auto)),
        ("`recompute = \"auto\"`", base.clone().recompute(Recompute::Auto)),
        ("`stages = 4`", base.clone().stages(4)),
    ] {
        assert!(refusal.contains(words) && plan(&changed).is_ok(), "{refusal}");
    }
    let lopsided = plan(&base.clone().cut(["in7"])).unwrap_err().to_string();
    assert!(lopsided.contains("`stages = 4` (and no `cut`)"), "{lopsided}");
    let hopeless = plan(&base.memory_limit_gib(1e-6)).unwrap_err().to_string();
    assert!(hopeless.contains("no other layout that was tried needs less than"), "{hopeless}");
}

#[test]
fn it_advises_on_microbatches_and_leaves_them_as_they_are() {
    let found = json(&plan(&paper().stages(4).microbatches(2)).unwrap());
    assert_eq!(found["microbatches"], 2);
    assert!(found["advice"][0].as_str().unwrap().starts_with("With microbatches = 4,"), "{found}");
}

#[test]
fn settings_that_it_cannot_plan_from_are_named() {
    for (layout, cause) in [
        (strategy().schedule(Schedule::Auto), "plan_for: "),
        (paper().plan_for(0, 1), "batch_size: "),
        (paper().recompute(Recompute::Auto), "needs a `memory_limit_gib`"),
        (paper().memory_limit_gib(f64::NAN), "memory_limit_gib: it must be finite"),
        (paper().link_rate(0.0), "link_gb_per_s: "),
        (
            strategy().plan_for(8, 1).stages(2).device_rates(1.0, 1.0),
            "link_gb_per_s: it is missing",
        ),
        (paper().plan_for(5000, 1).microbatch_size(1), "microbatch_size: "),
    ] {
        let refusal = plan(&layout).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}
