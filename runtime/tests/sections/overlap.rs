//! A bucket is reduced while the rest of the backward pass still runs.

use crate::scripted::*;
use std::time::Duration;
use sternwheel_runtime::{Error, Layout, Purpose::Train};
use sternwheel_stages::*;

/// In the first replica, it finishes with its parameter and then is stuck in the backward pass.
struct Stuck(Signature);

impl Section for Stuck {
    fn signature(&self) -> &Signature {
        &self.0
    }

    fn forward(&mut self, _: &mut Context, _: &Microbatch) -> Result<(), SectionError> {
        Ok(())
    }

    fn backward(
        &mut self,
        context: &mut Context,
        microbatch: &Microbatch,
    ) -> Result<(), SectionError> {
        context.finished_with(0)?;
        if microbatch.first_sample == 0 {
            std::thread::sleep(Duration::from_secs(60));
        }
        Ok(())
    }
}

#[test]
fn the_allreduce_ends_while_a_stage_is_still_in_its_backward_pass() {
    let signature =
        Signature { parameters: vec![scalar_parameter("w")], terms: vec![0], ..Default::default() };
    let sections = &|| vec![Box::new(Stuck(signature.clone())) as Box<dyn Section>];
    let layout = Layout { stall_timeout: Duration::from_millis(500), ..layout(1, 2, 1) };
    let result =
        start(sections, &sgd(0.1), layout).unwrap().run(Train, &batch(&[1.0; 2], &[1.0; 2]));
    // Had the bucket stayed with the stage, both gradient actors and the other stage would wait too.
    let Err(Error::Stalled { waits, .. }) = result else { panic!("{result:?}") };
    assert_eq!(waits, ["the trainer waits for stage 0 of replica 0 to finish step 1"]);
}
