//! What every link must do. Both ends run the same checks, on two threads or in two processes.

use super::nccl::{Counts, Heading, Launch, Membership, NcclActor, StepHandle};
use super::*;
use crate::error::Role;
use crate::link::tcp::peer::Peer;
use crate::watch::Watch;
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;
use sternwheel_kernels::{DType, Device, Gpu, Nccl};

/// One end of two links, which share whatever links of their kind can.
struct End<'a> {
    is_near: bool,
    links: [&'a dyn Link; 2],
    device: Device,
    nccl_steps: Option<StepHandle>,
    watch: Watch,
}

fn counting(shape: &[usize], from: usize) -> Tensor {
    Tensor::new(shape, &Vec::from_iter((from..).take(shape.iter().product()).map(|at| at as f32)))
        .unwrap()
}

fn tag(round: u64, microbatch: usize) -> Tag {
    Tag { round, microbatch: Some(microbatch) }
}

impl<'a> End<'a> {
    fn on_cpu(is_near: bool, links: [&'a dyn Link; 2]) -> Self {
        Self {
            is_near,
            links,
            device: Device::cpu(1).unwrap(),
            nccl_steps: None,
            watch: Watch::default(),
        }
    }

    fn call(&mut self, tag: Tag) -> Call<'_> {
        Call { watch: &self.watch, device: &mut self.device, tag }
    }

    fn send(&mut self, link: usize, tag: Tag, tensor: Tensor) {
        let tensor = self.device.place(tensor).unwrap();
        self.links[link].send(&mut self.call(tag), tensor, Contents::All).unwrap();
    }

    fn receive(&mut self, link: usize) -> (Tag, Tensor) {
        self.links[link].receive(&mut self.call(Tag::default()), &String::new).unwrap()
    }

    fn fetch(&mut self, link: usize) -> (Tag, Tensor) {
        let (tag, tensor) = self.receive(link);
        (tag, self.device.fetch(&tensor).unwrap())
    }

    /// NCCL must know the groups beforehand: for each message its link, and whether the near end sends it.
    fn step(&mut self, groups: &[&[(usize, bool)]], check: impl FnOnce(&mut Self)) {
        let heading =
            |from_near| if from_near == self.is_near { Heading::Out } else { Heading::In };
        let launch = |group: &&[_]| {
            Launch::Group(
                group.iter().map(|&(link, from_near)| (link, heading(from_near))).collect(),
            )
        };
        self.nccl_steps
            .iter()
            .for_each(|nccl| nccl.begin((1, 1, groups.iter().map(launch).collect())).unwrap());
        check(self);
        self.nccl_steps.iter().for_each(|nccl| nccl.finish_step(&self.watch).unwrap());
    }

    fn conform(mut self) {
        self.step(
            &[&[(0, true), (0, false)][..]; 20],
            Self::any_tensor_arrives_in_order_and_a_send_never_blocks,
        );
        self.step(&[&[(0, true), (1, true)]], Self::equal_tensors_on_two_links_do_not_cross);
        self.step(
            &[&[(0, true)], &[(1, true)]],
            Self::a_reclaim_waits_for_its_release_but_not_past_the_job,
        );
        for len in [40, 3] {
            self.step(&[&[(1, true)], &[(1, false)]], |end| {
                end.a_blank_comes_back_as_zeros_that_it_can_grow_into(len)
            });
        }
    }

    fn any_tensor_arrives_in_order_and_a_send_never_blocks(&mut self) {
        let shapes: [&[usize]; 5] = [&[3, 5], &[0], &[], &[3 << 20], &[2, 1, 7]];
        let dtypes = [DType::F32, DType::F16, DType::I64, DType::BF16];
        let message = |index: usize, is_near: bool| {
            (
                tag(index as u64 / 8, index % 8),
                counting(shapes[index % 5], is_near.into()).cast(dtypes[index % 4]),
            )
        };
        // Both ends send everything first, and the next step's messages come before this one's are read.
        for (tag, tensor) in Vec::from_iter((0..20).map(|index| message(index, self.is_near))) {
            self.send(0, tag, tensor);
        }
        for index in 0..20 {
            assert!(self.fetch(0) == message(index, !self.is_near), "message {index}");
        }
    }

    fn equal_tensors_on_two_links_do_not_cross(&mut self) {
        for link in [1, 0] {
            if self.is_near {
                self.send(1 - link, tag(1, 0), counting(&[4], 1 - link));
            } else {
                assert_eq!(self.fetch(link).1, counting(&[4], link));
            }
        }
    }

    fn a_reclaim_waits_for_its_release_but_not_past_the_job(&mut self) {
        if !self.is_near {
            let (tensor, _go_ahead) = (self.receive(0).1, self.receive(1));
            return self.links[0].release(&mut self.call(Tag::default()), tensor).unwrap();
        }
        self.send(0, tag(1, 0), counting(&[9], 0));
        let ended = Watch::default();
        ended.stop_step.stop_from(0);
        assert!(matches!(
            self.links[0]
                .reclaim(&mut Call { watch: &ended, ..self.call(Tag::default()) }, &String::new),
            Err(Halt::Stopped)
        ));
        self.send(1, tag(1, 0), counting(&[1], 0));
        self.links[0].reclaim(&mut self.call(Tag::default()), &String::new).unwrap();
    }

    fn a_blank_comes_back_as_zeros_that_it_can_grow_into(&mut self, len: usize) {
        if !self.is_near {
            let (tag, mut tensor) = self.receive(1);
            self.device.write(&vec![0; len * DType::F32.size()], &mut tensor).unwrap();
            return self.links[1].send(&mut self.call(tag), tensor, Contents::Blank).unwrap();
        }
        self.send(1, tag(1, 0), counting(&[len], 1));
        let (_, mut back) = self.receive(1);
        assert_eq!(back.shape(), [len]);
        self.device.resize(&mut back, DType::F32, &[40]).unwrap();
        assert_eq!(self.device.fetch(&back).unwrap(), Tensor::zeros(DType::F32, &[40]));
    }
}

fn on_two_threads<T: Send>([near, far]: [T; 2], end: impl Fn(bool, T) + Sync) {
    thread::scope(|scope| {
        scope.spawn(|| end(true, near));
        end(false, far);
    });
}

fn connected() -> [Peer; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let streams =
        [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0];
    streams.map(|stream| Peer::start(stream, Duration::from_secs(30), drop).unwrap())
}

#[test]
fn channels_conform() {
    let [[a, b], [c, d]] = [Channel::pair(64), Channel::pair(64)];
    on_two_threads([[a, c], [b, d]], |is_near, [first, second]| {
        End::on_cpu(is_near, [&first, &second]).conform()
    });
}

#[test]
fn a_mesh_conforms_although_its_links_share_mailboxes() {
    // Both of an end's links come from one replica's mailbox, so the far end plays two replicas.
    let end = Mesh::ends(3);
    let ends = [[end(0, 1), end(0, 2)], [end(1, 0), end(2, 0)]];
    on_two_threads(ends, |is_near, [first, second]| {
        End::on_cpu(is_near, [&first, &second]).conform()
    });
}

#[test]
fn tcp_conforms() {
    on_two_threads(connected().each_ref(), |is_near, peer| {
        End::on_cpu(is_near, [&Remote::new(&peer.connection, 7), &Remote::new(&peer.connection, 8)])
            .conform()
    });
}

#[test]
#[ignore = "needs two GPUs or the emulator"]
fn on_two_gpus_nccl_conforms() {
    let (gpus, invitation) =
        (Gpu::for_devices(2).unwrap(), Nccl::load().unwrap().invitation().unwrap());
    on_two_threads(connected().each_ref(), |is_near, peer| {
        let member = usize::from(!is_near);
        let membership = Membership { invitation: invitation.clone(), member, size: 2 };
        let mut nccl = NcclActor::new(&gpus[member], [Some(membership), None]).unwrap();
        let other = Actor { stage: 1 - member, replica: None, role: Role::Stage };
        let [first, second] =
            [8, 10].map(|id| nccl.link(&peer.connection, id, "", other, Traffic::Norms, is_near));
        let (nccl_steps, device) =
            (Some(nccl.nccl_steps(Counts::default())), Device::cuda(&gpus[member], false).unwrap());
        thread::scope(|scope| {
            scope.spawn(move || {
                nccl.run(&Watch::default(), &crossbeam_channel::bounded(1).0).unwrap()
            });
            End { device, nccl_steps, ..End::on_cpu(is_near, [&first, &second]) }.conform();
        });
    });
}

#[cfg(feature = "mpi")]
#[test]
#[ignore = "needs two ranks under mpirun"]
fn under_mpirun_mpi_conforms() {
    let world = crate::World::read(&crate::environment).unwrap();
    let (other, watch) = (1 - world.rank, Watch::default());
    let mut post = mpi::MpiActor::new(world.rank, 2, [other].into_iter());
    let [first, second] = [7, 8].map(|id| Remote::new(post.connection(other), id));
    thread::scope(|scope| {
        scope.spawn(|| post.run(&watch, &crossbeam_channel::bounded(1).0).unwrap());
        End::on_cpu(world.rank == 0, [&first, &second]).conform();
        watch.stop_step.stop_from(0);
    });
}
