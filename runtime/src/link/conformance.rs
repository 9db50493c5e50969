//! What every link must do.

use super::*;
use crate::cluster::peer::Peer;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;
use sternwheel_kernels::DType;

/// Runs a check on two links of each kind, which share whatever links of that kind can.
fn on_every_link(check: fn([[&dyn Link; 2]; 2], &Watch, &mut Device)) {
    let (watch, device) = (&Watch::default(), &mut Device::cpu(1).unwrap());
    let [[a, b], [c, d]] = [Channel::pair(64), Channel::pair(64)];
    check([[&a, &b], [&c, &d]], watch, device);

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let streams =
        [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0];
    let peers = streams.map(|stream| Peer::start(stream, Duration::from_secs(30), drop).unwrap());
    let [[a, b], [c, d]] = [7, 8]
        .map(|id| peers.each_ref().map(|peer| Remote::new(peer.line(id), peer.outbox.clone())));
    check([[&a, &b], [&c, &d]], watch, device);
}

fn counting(shape: &[usize], from: usize) -> Tensor {
    Tensor::new(shape, &Vec::from_iter((from..).take(shape.iter().product()).map(|at| at as f32)))
        .unwrap()
}

fn tag(round: u64, microbatch: usize) -> Tag {
    Tag { round, microbatch: Some(microbatch) }
}

#[test]
fn tensors_of_any_type_and_shape_arrive_in_order_and_a_send_never_blocks() {
    on_every_link(|[[near, far], _], watch, device| {
        let shapes: [&[usize]; 5] = [&[3, 5], &[0], &[], &[3 << 20], &[2, 1, 7]];
        let dtypes = [DType::F32, DType::F16, DType::I64, DType::BF16].into_iter().cycle();
        let sent: Vec<_> = shapes
            .iter()
            .cycle()
            .zip(dtypes)
            .take(20)
            .map(|(shape, dtype)| counting(shape, 1).cast(dtype))
            .collect();
        // Both ends send everything first, and the next step's messages come before this one's are read.
        for (end, (index, tensor)) in [near, far]
            .into_iter()
            .flat_map(|end| sent.iter().enumerate().map(move |own| (end, own)))
        {
            end.send(device, tag(index as u64 / 8, index % 8), tensor.clone(), Contents::All)
                .unwrap();
        }
        for (end, (index, tensor)) in [near, far]
            .into_iter()
            .flat_map(|end| sent.iter().enumerate().map(move |own| (end, own)))
        {
            assert!(
                end.receive(watch, device, &String::new).unwrap()
                    == (tag(index as u64 / 8, index % 8), tensor.clone())
            );
        }
    });
}

#[test]
fn equal_tensors_on_two_links_between_the_same_ends_do_not_cross() {
    on_every_link(|links, watch, device| {
        for (index, [near, _]) in links.iter().enumerate() {
            near.send(device, tag(1, 0), counting(&[4], index), Contents::All).unwrap();
        }
        for (index, [_, far]) in links.iter().enumerate().rev() {
            assert_eq!(far.receive(watch, device, &String::new).unwrap().1, counting(&[4], index));
        }
    });
}

#[test]
fn a_buffer_can_be_reclaimed_only_after_its_release_and_a_wait_ends_with_the_job() {
    on_every_link(|[[near, far], _], watch, device| {
        near.send(device, tag(1, 0), counting(&[9], 0), Contents::All).unwrap();
        let (_, tensor) = far.receive(watch, device, &String::new).unwrap();
        let ended = Watch::default();
        ended.curfew.stop_from(0);
        assert!(matches!(near.reclaim(&ended, device, &String::new), Err(Halt::Stopped)));
        far.release(device, tensor).unwrap();
        near.reclaim(watch, device, &String::new).unwrap();
    });
}

#[test]
fn a_cleared_accumulator_comes_back_as_zeros_that_it_can_grow_into() {
    on_every_link(|[[near, far], _], watch, device| {
        for len in [40, 3] {
            near.send(device, tag(1, 0), counting(&[len], 1), Contents::All).unwrap();
            let (_, mut tensor) = far.receive(watch, device, &String::new).unwrap();
            tensor.as_mut_bytes().fill(0);
            far.send(device, tag(1, 0), tensor, Contents::Blank).unwrap();
            let (_, mut back) = near.receive(watch, device, &String::new).unwrap();
            assert_eq!(back.shape(), [len]);
            back.resize(DType::F32, &[40]).unwrap();
            assert_eq!(back, Tensor::zeros(DType::F32, &[40]));
        }
    });
}
