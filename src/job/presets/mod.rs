//! Jobs that the library carries.
//!
//! It imports only the error type.

use crate::{Error, Result};

const PRESETS: [(&str, &str); 4] = [
    ("mnist", include_str!("mnist.toml")),
    ("gpt-small", include_str!("gpt-small.toml")),
    ("distilgpt2", include_str!("distilgpt2.toml")),
    ("chat", include_str!("chat.toml")),
];

/// The commented text of a job that the library carries: `mnist`, `gpt-small`, `distilgpt2` or `chat`.
pub fn preset(name: &str) -> Result<&'static str> {
    let unknown =
        || Error::invalid(format!("there is no preset `{name}`; the presets are: {}", names()));
    PRESETS.iter().find(|preset| preset.0 == name).map(|preset| preset.1).ok_or_else(unknown)
}

pub fn names() -> String {
    PRESETS.map(|preset| preset.0).join(", ")
}
