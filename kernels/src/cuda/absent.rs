//! What stands for the CUDA back end in a build without it. No GPU is ever found, so no value of
//! these types can exist, and the rest of the code needs no conditions.

#![allow(missing_docs, reason = "the back end itself has them")]

use crate::{DType, DeviceError, Kernel, Launch, Span, Stray, Tensor, Transfer};
use std::convert::Infallible;
use std::fmt;
use std::time::Duration;

type Result<T = ()> = std::result::Result<T, DeviceError>;

const ABSENT: &str = "sternwheel was built without its `cuda` feature";

/// Declares types that have no values, and their methods.
macro_rules! impossible {
    ($($name:ident { $($field:ident: $kind:ty),*; $($method:ident($($argument:ty),*) -> $result:ty;)* })*) => {$(
        pub struct $name {
            never: Infallible,
            $(pub $field: $kind,)*
        }

        impl $name {
            $(pub fn $method(&self, $(_: $argument),*) -> $result {
                match self.never {}
            })*
        }
    )*};
}

impossible! {
    Cuda {
        stream: Stream, strays: Strays, stretches: Vec<[Event; 2]>;
        launch(&Kernel, &[Span], &[Span]) -> Result;
        launch_together(&[Launch]) -> Result;
        launch_fused(crate::Fusion, &[Launch]) -> Result;
        wait() -> Result<Duration>;
        workspace_bytes() -> usize;
        resize(&mut Tensor, DType, &[usize]) -> Result;
        write(&[u8], Span) -> Result;
        read(Span, &mut [u8]) -> Result;
        upload(&mut Tensor, &[u8]) -> Result;
        download(&mut Tensor) -> Result;
        receive(&mut Tensor, &Event) -> Result;
    }
    Stream { ; record(Timing) -> Result<Event>; follow(&Event) -> Result; is_idle() -> Result<bool>; handle() -> (usize, usize); }
    Event { ; wait() -> Result; since(&Event) -> Result<Duration>; }
    Strays { explain: std::collections::VecDeque<Explain>; }
    Gpu { ; ordinal() -> usize; uuid() -> [u8; 16]; }
    Nccl { ; invitation() -> Result<Vec<u8>>; }
    Communicator { ; abort() -> (); has_settled() -> Result<bool>; launch(&mut Cuda, &[(Transfer, Span)]) -> Result; }
}

type Explain = Box<dyn FnOnce(Stray) -> String + Send>;

pub enum Timing {
    On,
    Off,
}

impl Cuda {
    pub fn new(gpu: &Gpu, _: bool) -> Result<Self> {
        match gpu.never {}
    }
}

impl Gpu {
    pub fn memories() -> Result<Vec<u64>> {
        Err(DeviceError::NoGpu(ABSENT.into()))
    }

    pub fn for_devices(_: usize) -> Result<Vec<Self>> {
        Err(DeviceError::NoGpu(ABSENT.into()))
    }
}

impl Clone for Gpu {
    fn clone(&self) -> Self {
        match self.never {}
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.never {}
    }
}

impl Nccl {
    pub fn load() -> Result<Self> {
        Err(DeviceError::NoGpu(ABSENT.into()))
    }
}

impl Communicator {
    pub fn join(nccl: &Nccl, _: &Gpu, _: &[u8], _: usize, _: usize) -> Result<Self> {
        match nccl.never {}
    }
}

/// As the real one does, so that code which drops one on purpose lints alike.
impl Drop for Communicator {
    fn drop(&mut self) {}
}

pub fn report(_: fn(&Gpu) -> Result) -> Vec<(String, String)> {
    vec![("GPUs".into(), ABSENT.into())]
}
