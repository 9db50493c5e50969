//! Trains a job file or a preset, with any changes to its keys.
//!
//!     cargo run --release --example run_job -- mnist parallel.stages=2 train.steps=50

use sternwheel::job::{Job, Observer};
use sternwheel::{BoxError, Step};

struct Losses;

impl Observer for Losses {
    fn step(&self, step: &Step) {
        println!("step {}: loss {}", step.number, step.loss);
    }
}

fn main() -> Result<(), BoxError> {
    let mut arguments = std::env::args().skip(1);
    let mut job = Job::open(arguments.next().ok_or("give a job file, or a preset's name")?)?;
    for change in arguments {
        job = job.set(&change)?;
    }
    println!("{:#?}", job.train(&Losses)?);
    Ok(())
}
