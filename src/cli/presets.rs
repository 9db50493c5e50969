//! Jobs that the binary carries.

const PRESETS: [(&str, &str); 3] = [
    ("mnist", include_str!("presets/mnist.toml")),
    ("gpt-small", include_str!("presets/gpt-small.toml")),
    ("distilgpt2", include_str!("presets/distilgpt2.toml")),
];

pub fn find(name: &str) -> Option<&'static str> {
    PRESETS.iter().find(|preset| preset.0 == name).map(|preset| preset.1)
}

pub fn names() -> String {
    PRESETS.map(|preset| preset.0).join(", ")
}
