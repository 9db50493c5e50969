//! `generate`: prints a language model's text as it comes.

use super::Failure;
use super::terminal::{escaped, note, unless_closed};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use sternwheel::language::{LanguageModel, Prompt};
use sternwheel::{Device, Error};

#[derive(clap::Args)]
pub struct Request {
    /// A model's or an adapter's folder, or an id on the Hugging Face Hub
    model: String,
    /// The text to continue
    #[arg(long, allow_hyphen_values = true)]
    prompt: String,
    /// Send the prompt as a user's message through the chat template, and print only the reply
    #[arg(long)]
    chat: bool,
    /// A system message to go before it, which implies --chat
    #[arg(long, allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens to add
    #[arg(long, default_value_t = 64, alias = "max-new-tokens")]
    max_tokens: usize,
    /// 0 takes the likeliest token; above that, tokens are drawn, and more freely the higher it is
    /// [default: 0, or 1 with --top-p]
    #[arg(long, value_parser = temperature, allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Draw among the fewest likeliest tokens that together have this probability
    #[arg(long, value_parser = probability)]
    top_p: Option<f64>,
    /// Of those draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// What to run on
    #[arg(long, value_parser = device(), default_value = "auto")]
    device: Device,
}

fn temperature(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number| (0.0..f64::INFINITY).contains(number))
        .ok_or("it must be a number of at least 0")
}

fn probability(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&number| number > 0.0 && number <= 1.0)
        .ok_or("it must be above 0 and at most 1")
}

fn device() -> impl TypedValueParser<Value = Device> {
    PossibleValuesParser::new(["auto", "cpu", "cuda"])
        .try_map(|name| serde_json::from_value(name.into()))
}

/// Writes all but the last newline.
pub fn generate(request: Request) -> Result<(), Failure> {
    let Request {
        model: name,
        prompt: text,
        chat,
        system,
        max_tokens,
        temperature,
        top_p,
        seed,
        device,
    } = request;
    let (mut prompt, chat) = (Prompt::new(text), chat || system.is_some());
    (prompt.chat, prompt.max_tokens, prompt.device) = (chat, max_tokens, device);
    (prompt.system, prompt.top_p, prompt.seed) = (system, top_p.unwrap_or(1.0), seed);
    prompt.temperature = temperature.unwrap_or(f64::from(top_p.is_some()));
    let explain = |error| match error {
        Error::Setting { name: "prompt", .. } => Failure::usage(format!("--{error}")),
        Error::Setting { name: "tokenizer", cause, .. } => {
            Failure::usage(format!("{name}: {cause}"))
        }
        error => error.into(),
    };
    let model = LanguageModel::pretrained(&name).open().map_err(explain)?;
    if !chat && model.has_chat_template() {
        note("This model has a chat template; --chat would use it");
    }
    let (mut shown, mut written) = (0, Ok(()));
    let show = |text: &str| {
        written = write(&text[text.ceil_char_boundary(shown)..]);
        shown = shown.max(text.len());
        if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    model.generate(&prompt, show).map_err(explain)?;
    unless_closed(written)
}

fn write(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    // A model may have learned escape codes, which a terminal would obey.
    let text = if out.is_terminal() { escaped(text, "\n\t") } else { text.into() };
    out.write_all(text.as_bytes()).and_then(|()| out.flush())
}
