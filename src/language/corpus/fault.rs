//! The two kinds of failure in tokenizing a file, which get different advice.

use std::io;

/// What went wrong, with the data or else with the cache.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Data(#[from] crate::Error),
    #[error(transparent)]
    Cache(#[from] io::Error),
}
