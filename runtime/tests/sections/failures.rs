//! Whatever goes wrong ends the job with its place and cause, and never hangs.

use crate::scripted::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use sternwheel_runtime::{Error, Layout, Purpose::Train};

fn first_error(hook: Hook, layout: Layout) -> Error {
    let mut pipeline = start(&|| chain(layout.stages, &hook), &sgd(0.01), layout).unwrap();
    let batch = batch(&[1.0; 8], &[2.0; 8]);
    let error = (0..5).find_map(|_| pipeline.run(Train, &batch).err()).unwrap();
    assert_eq!(pipeline.run(Train, &batch).unwrap_err(), error, "it stays failed");
    assert_eq!(pipeline.weights([].into()).unwrap_err(), error);
    error
}

#[test]
fn a_panic_in_any_stage_names_the_step_and_the_stage() {
    for (stage, pass) in [(0, 'F'), (1, 'F'), (2, 'F'), (0, 'B'), (1, 'B'), (2, 'B')] {
        let hook: Hook = Arc::new(move |section, action, version| {
            assert!((section, action, version) != (stage, pass, 2), "the boiler burst");
            Ok(())
        });
        let message = first_error(hook, layout(3, 1, 4)).to_string();
        assert_eq!(message, format!("step 3, stage {stage}: panicked: the boiler burst"));
    }
}

#[test]
fn an_error_in_one_replica_stops_the_others_and_is_the_one_reported() {
    let struck = AtomicBool::new(false);
    let hook: Hook = Arc::new(move |section, pass, version| {
        let strikes = (section, pass, version) == (1, 'B', 1) && !struck.swap(true, Relaxed);
        if strikes { Err("out of coal".into()) } else { Ok(()) }
    });
    let message = first_error(hook, layout(2, 3, 2)).to_string();
    assert!(message.starts_with("step 2, stage 1 of replica "), "{message}");
    assert!(message.ends_with(": out of coal (in action 1B0)"), "{message}");
}

#[test]
fn a_loss_that_is_not_finite_ends_the_job() {
    let mut pipeline = start(&|| chain(2, &well_behaved()), &sgd(0.01), layout(2, 1, 2)).unwrap();
    pipeline.run(Train, &batch(&[1.0, 1.0], &[0.0, 0.0])).unwrap();
    let error = pipeline.run(Train, &batch(&[1.0, f32::NAN], &[0.0, 0.0])).unwrap_err();
    assert_eq!(error.to_string(), "step 2, stage 1: the loss of microbatch 1 is not finite");
}

#[test]
fn a_stall_says_who_waits_for_what() {
    let released = Arc::new(AtomicBool::new(false));
    let seen = released.clone();
    let hook: Hook = Arc::new(move |section, pass, _| {
        while (section, pass) == (1, 'B') && !seen.load(Relaxed) {
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    });
    let layout = Layout { stall_timeout: Duration::from_millis(500), ..layout(2, 1, 2) };
    let message = first_error(hook, layout).to_string();
    released.store(true, Relaxed);
    assert!(
        message.contains("in step 1, stage 0 waits for `dh1` of microbatch 0 from stage 1"),
        "{message}"
    );
}

#[test]
fn a_pause_between_steps_is_no_stall() {
    let layout = Layout { stall_timeout: Duration::from_millis(400), ..layout(2, 2, 2) };
    let mut pipeline = start(&|| chain(2, &well_behaved()), &sgd(0.01), layout).unwrap();
    for step in 1..=2 {
        assert_eq!(pipeline.run(Train, &batch(&[1.0; 4], &[2.0; 4])).unwrap().step, step);
        std::thread::sleep(Duration::from_millis(600));
    }
}

#[test]
fn sections_that_do_not_fit_are_refused_before_any_work() {
    let without = |missing: usize| {
        let sections = || {
            let mut sections = chain(3, &well_behaved());
            sections.remove(missing);
            sections
        };
        start(&sections, &sgd(0.1), layout(2, 1, 1)).err().unwrap().to_string()
    };
    assert!(without(1).ends_with("section 1 receives `h2`, which nothing upstream sends"));
    assert!(without(2).ends_with("the objective has 1 terms, but the sections report []"));
    let too_few_stages = start(&|| chain(3, &well_behaved()), &sgd(0.1), layout(2, 1, 1));
    let refusal = too_few_stages.err().unwrap().to_string();
    assert!(refusal.ends_with("the schedule places 2, but there are 3"), "{refusal}");
}
