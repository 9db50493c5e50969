//! The same sections with a rank for each device. The ranks are threads, linked by loopback TCP.

use crate::scripted::*;
use crate::training::{Repeat, postponing_v, train_as, tripling};
use std::net::TcpListener;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::thread;
use std::time::Duration;
use sternwheel_runtime::schedule::Schedule;
use sternwheel_runtime::{Layout, Outcome, Purpose::Train, World};

fn assert_ranks_match_threads(sections: usize, layout: (Layout, &Schedule), hook: &Hook) {
    let (expected, size) =
        (train_as(sections, layout, &well_behaved(), 5), layout.0.stages * layout.0.replicas);
    let meeting = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let run = |rank| {
        let world = World {
            rank,
            size,
            local_size: size,
            meeting: meeting.clone(),
            ..World::read(&|_| None).unwrap()
        };
        let mut pipeline =
            start_among(&|| chain(sections, hook), &sgd(0.02), layout, Some(&world)).unwrap();
        let mut losses = Vec::new();
        let record = &mut |outcome: Outcome| {
            losses.push(outcome.sums[0] / 6.0);
            ControlFlow::Continue(())
        };
        pipeline.stream(Train, &mut Repeat(tripling(), 5), record).unwrap();
        assert_eq!((losses, weights(&mut pipeline)), expected, "rank {rank}");
    };
    thread::scope(|scope| (0..size).for_each(|rank| drop(scope.spawn(move || run(rank)))));
}

#[test]
fn activations_and_gradients_of_two_sections_share_a_peer_and_do_not_cross() {
    // Microbatches of 2, 2, 1 and 1 samples.
    assert_ranks_match_threads(4, (layout(2, 1, 4), &postponing_v(2)), &well_behaved());
}

#[test]
fn a_slow_rank_keeps_the_next_steps_messages_for_the_next_step() {
    for slow in 0..3 {
        let hook: Hook = Arc::new(move |section, pass, _| {
            thread::sleep(Duration::from_millis(2 * u64::from(section == slow && pass == 'B')));
            Ok(())
        });
        assert_ranks_match_threads(3, (layout(3, 2, 3), &Schedule::OneFOneB), &hook);
    }
}
