//! An embedding program as two processes. The test runs itself as each of them.

use crate::sections::{batches, on_cpu, split_sections};
use crate::support::*;
use std::ops::ControlFlow::Continue;
use std::process::Command;
use sternwheel::*;

fn as_a_rank() {
    let (program, optimizer, batches) = (split_sections(), Optimizer::adam(0.05), batches());
    let own = |name: &str| Ok((name == "a").then(|| floats(&[4, 4], std::process::id().into())));
    let differing =
        Trainer::from_weights(&program, &optimizer, &on_cpu().stages(1), own).unwrap_err();
    assert!(
        differing
            .to_string()
            .ends_with("other weights than rank 0 (stage 0 of replica 0): `a` differs"),
        "{differing}"
    );
    for layout in [on_cpu().stages(2).schedule(Schedule::ZbV), on_cpu().stages(1).replicas(2)] {
        let [mut alone, mut rank] = [layout.clone().single_process(), layout]
            .map(|layout| Trainer::new(&program, &optimizer, &layout).unwrap());
        let is_first = rank.rank() == 0;

        assert_eq!(rank.from_all_ranks(is_first.to_string()).unwrap(), ["true", "false"]);
        rank.set_rate(if is_first { 0.1 } else { 0.2 }).unwrap();
        let message = rank.step(&batches[0]).unwrap_err().to_string();
        assert!(message.contains("at a rate of 0.1, but rank 1"), "{message}");
        assert!(rank.predict(&batches[0], if is_first { "fit" } else { "misfit" }).is_err());
        if !is_first {
            rank.canceller().cancel();
        }
        let mut endless = batches.iter().cycle().map(|batch| Ok(batch.clone()));
        assert_eq!(rank.train_on(endless.by_ref(), |_| Continue(())), Err(Error::Cancelled));
        assert_eq!(rank.evaluate_on(endless.take(2)).unwrap().samples, 9);
        let samples = batches[0].clone();
        let misfit =
            if is_first { samples.clone() } else { samples.with("x", floats(&[13, 1], 0)) };
        let message = rank.evaluate(Dataset::new(misfit).unwrap().batches(5)).unwrap_err();
        assert!(message.to_string().contains("`x` is f32[13, 1]"), "{message}");
        let first = batches[0].clone();
        let gather =
            move |_: &[usize]| if is_first { Ok(first.clone()) } else { Err("no disk".into()) };
        let message = rank.evaluate(Dataset::from_fn(13, gather).unwrap().batches(13)).unwrap_err();
        assert_eq!(message.to_string() == "no disk", !is_first, "{message}");
        let mut weights = rank.weights().unwrap();
        weights.insert("a", floats(&[4, 4], rank.rank() as u64));
        assert!(rank.set_weights(weights).unwrap_err().to_string().contains("sets weights"));

        let [expected, found] = [&mut alone, &mut rank].map(|trainer| {
            trainer.set_rate(0.1).unwrap();
            let losses = batches.each_ref().map(|batch| trainer.step(batch).unwrap().loss);
            (losses, trainer.predict(&batches[0], "fit").unwrap(), trainer.weights().unwrap())
        });
        assert_eq!(found, expected);
    }
}

#[test]
fn they_agree_on_rates_predictions_and_cancelling_and_match_one_process() {
    if std::env::var_os("PADDLE_TRAINER_ID").is_some() {
        return as_a_rank();
    }
    let endpoints = target::free_endpoints(2);
    let start = |rank: &str| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["ranks::they_agree"]).stdout(std::process::Stdio::piped());
        command
            .envs([("PADDLE_TRAINER_ID", rank), ("PADDLE_TRAINER_ENDPOINTS", &endpoints)])
            .spawn()
            .unwrap()
    };
    for output in ["0", "1"].map(start).map(|rank| rank.wait_with_output().unwrap()) {
        let said = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && said.contains("1 passed"), "{said}");
    }
}
