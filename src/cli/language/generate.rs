//! `generate`: continues a prompt, one token at a time. It keeps no keys or values between tokens.

use super::network::Network;
use super::pretrained::{GENERATION_CONFIG, Pretrained};
use super::{Language, message};
use crate::failure::{Cause, Failure};
use crate::note;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use std::collections::BTreeMap;
use std::io::{ErrorKind, IsTerminal, Write};
use sternwheel::{Builder, DType, Predictor, Tensor};
use sternwheel_kernels::expand_home;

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
    /// The most tokens to add
    #[arg(long, default_value_t = 64, alias = "max-new-tokens")]
    max_tokens: usize,
    /// 0 takes the likeliest token; above that, tokens are drawn, and more freely the higher it is
    #[arg(long, default_value_t = 0.0, value_parser = temperature, allow_negative_numbers = true)]
    temperature: f64,
    /// Of those draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// What to run on
    #[arg(long, value_enum, default_value = "auto")]
    device: DeviceName,
}

fn temperature(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|own| (0.0..f64::INFINITY).contains(own))
        .ok_or("it must be a number of at least 0")
}

/// Writes the text as it comes, all but the last newline.
pub fn generate(request: &Request) -> Result<(), Failure> {
    let pretrained = Pretrained::open(&request.model, &expand_home((&request.model).into()))?;
    let config = pretrained.config()?;
    let (tokenizer, mut ends) =
        (pretrained.tokenizer(&config, "")?, config.json.ids("eos_token_id")?);
    let turn_end = tokenizer.turn_end().filter(|_| request.chat);
    ends.extend(tokenizer.end.into_iter().chain(turn_end).map(i64::from));
    if let Some(generation) = pretrained.base.json(GENERATION_CONFIG)? {
        ends.extend(generation.ids("eos_token_id")?);
    }
    let context = config.context;
    let language = Language {
        config,
        tokenizer,
        pretrained: Some(pretrained),
        lora: None,
        seq_len: context,
        dtype: DType::F32,
    };
    language
        .check_vocabulary()
        .map_err(|cause| Failure::Job(format!("{}: {cause}", request.model)))?;
    let mut ids =
        prompt(&language, request).map_err(|cause| Failure::Job(format!("--prompt: {cause}")))?;

    let (stored, net) =
        (language.weights(None, &language.program(0)?)?.expect("it is pretrained"), Builder::new());
    let network = Network { trains_table: false, ..language.network() };
    let logits = network.logits(&net);
    let mut predictor = Predictor::new(logits, request.device.into(), |name| stored.read(name))?;
    let (mut rng, mut printer) = (ChaCha8Rng::seed_from_u64(request.seed), Printer::default());
    let mut run = || -> Result<(), Cause> {
        // A word's leading space may show only after the tokens before it.
        let (before, opening) =
            (language.tokenizer.decode(&ids)?, if request.chat { "" } else { &request.prompt });
        let text = |ids: &[u32]| {
            let all = language.tokenizer.decode(ids)?;
            Ok::<_, Cause>([opening, &all[all.floor_char_boundary(before.len())..]].concat())
        };
        for _ in 0..request.max_tokens {
            printer.show(text(&ids)?.trim_end_matches(char::REPLACEMENT_CHARACTER))?;
            let seen: Vec<i64> =
                ids[ids.len().saturating_sub(context)..].iter().map(|&id| id.into()).collect();
            let chosen: Vec<_> =
                (1..=seen.len()).map(|count| f32::from(count == seen.len())).collect();
            let batch = network
                .inputs()
                .batch([1, seen.len()], &seen)?
                .with("chosen", Tensor::new(&[1, seen.len(), 1], &chosen)?);

            let next =
                choose(predictor.predict(&batch)?.as_slice(), request.temperature, &mut rng)?;
            if ends.contains(&next.into()) {
                break;
            }
            ids.push(next);
        }
        Ok(printer.show(&text(&ids)?)?)
    };
    match run() {
        Err(cause)
            if cause
                .downcast_ref::<std::io::Error>()
                .is_some_and(|own| own.kind() == ErrorKind::BrokenPipe) =>
        {
            Ok(())
        }
        result => result.map_err(|cause| Failure::Run(cause.to_string())),
    }
}

fn prompt(
    Language { tokenizer, config, .. }: &Language,
    request: &Request,
) -> Result<Vec<u32>, Cause> {
    let chat = tokenizer.templates.chat(BTreeMap::new());
    let (mut ids, text) = if request.chat {
        (Vec::new(), chat?.invite(&[message::new("user", &request.prompt)])?)
    } else {
        if chat.is_ok() {
            note("This model has a chat template; --chat would use it");
        }
        (tokenizer.start.clone(), request.prompt.clone())
    };
    ids.extend(tokenizer.encode(&text)?.iter().map(|token| token.id));
    if ids.is_empty() {
        let starts = config.json.ids("bos_token_id")?.into_iter().flat_map(u32::try_from);
        ids.extend(starts.filter(|&id| (id as usize) < config.vocabulary).take(1));
    }
    match ids.len() {
        0 => Err("it is empty, and the tokenizer has no token to start from".into()),
        len if len > config.context => {
            Err(format!("it has {len} tokens, and the model sees at most {}", config.context)
                .into())
        }
        _ => Ok(ids),
    }
}

fn choose(logits: &[f32], temperature: f64, rng: &mut ChaCha8Rng) -> Result<u32, Cause> {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return Err("the model's logits are not finite".into());
    }
    let best =
        (0..logits.len()).fold(0, |best, at| if logits[at] > logits[best] { at } else { best });
    if temperature == 0.0 {
        return Ok(best as u32);
    }
    let weights = logits.iter().map(|logit| (f64::from(logit - logits[best]) / temperature).exp());
    let mut left = rng.random::<f64>() * weights.clone().sum::<f64>();
    let drawn = weights.into_iter().position(|weight| {
        left -= weight;
        left < 0.0
    });
    Ok(drawn.unwrap_or(best) as u32)
}

/// Prints what a growing text has gained.
#[derive(Default)]
struct Printer {
    shown: usize,
}

impl Printer {
    fn show(&mut self, text: &str) -> std::io::Result<()> {
        let (mut out, new) =
            (std::io::stdout().lock(), &text[text.ceil_char_boundary(self.shown)..]);
        self.shown = self.shown.max(text.len());
        // A model may have learned escape codes, which a terminal would obey.
        let escapes = out.is_terminal();
        for c in new.chars() {
            match escapes && c.is_control() && !"\n\t".contains(c) {
                true => write!(out, "{}", c.escape_debug())?,
                false => write!(out, "{c}")?,
            }
        }
        out.flush()
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum DeviceName {
    Auto,
    Cpu,
    Cuda,
}

impl From<DeviceName> for sternwheel::Device {
    fn from(name: DeviceName) -> Self {
        match name {
            DeviceName::Auto => Self::Auto,
            DeviceName::Cpu => Self::Cpu,
            DeviceName::Cuda => Self::Cuda,
        }
    }
}
