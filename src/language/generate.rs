//! Continues a prompt, one token at a time. It keeps no keys or values between tokens.

use super::LanguageModel;
use super::chat::message;
use super::network::Network;
use crate::error::require;
use crate::files::export::GENERATION_CONFIG;
use crate::{BoxError, Builder, Device, Error, Predictor, Result, Tensor};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use std::ops::ControlFlow;

/// What a model is to continue, and how. By default it adds up to 64 tokens, each the likeliest.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prompt {
    /// The text.
    pub text: String,
    /// Whether that is a user's message, which goes through the chat template.
    pub chat: bool,
    /// The most tokens to add.
    pub max_tokens: usize,
    /// Above 0, tokens are drawn, and more freely the higher it is.
    pub temperature: f64,
    /// Of those draws.
    pub seed: u64,
    /// What to run on.
    pub device: Device,
}

impl Prompt {
    /// A text to continue.
    pub fn new(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            chat: false,
            max_tokens: 64,
            temperature: 0.0,
            seed: 0,
            device: Device::Auto,
        }
    }
}

impl LanguageModel {
    /// Continues a prompt with the weights in the model's files. `on_text` gets all of the text so far
    /// as it grows: the reply to a chat, or else the prompt and what follows it.
    pub fn generate(
        &self,
        prompt: &Prompt,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<()> {
        let temperature = prompt.temperature;
        require(
            "temperature",
            temperature,
            (0.0..f64::INFINITY).contains(&temperature),
            "at least 0",
        )?;
        let ends = self.end_tokens(prompt.chat)?;
        let mut ids = self.prompt_ids(prompt).map_err(|cause| Error::setting("prompt", cause))?;
        let (stored, net) = (self.weights(None, &self.program(0)?)?, Builder::new());
        let network = Network { trains_table: false, ..self.network() };
        let read = |name: &str| stored.as_ref().map_or(Ok(None), |stored| stored.read(name));
        let mut predictor = Predictor::new(network.logits(&net), prompt.device, read)?;
        let mut rng = ChaCha8Rng::seed_from_u64(prompt.seed);

        // A word's leading space may show only after the tokens before it.
        let (before, opening) =
            (self.decode(&ids)?.len(), if prompt.chat { "" } else { &prompt.text });
        let text = |ids: &[u32]| {
            self.decode(ids).map(|all| [opening, &all[all.floor_char_boundary(before)..]].concat())
        };
        for _ in 0..prompt.max_tokens {
            if on_text(text(&ids)?.trim_end_matches(char::REPLACEMENT_CHARACTER)).is_break() {
                return Ok(());
            }
            let window = &ids[ids.len().saturating_sub(self.config.context)..];
            let seen = Vec::from_iter(window.iter().map(|&id| i64::from(id)));
            let chosen =
                Vec::from_iter((1..=seen.len()).map(|count| f32::from(count == seen.len())));
            let chosen = Tensor::new(&[1, seen.len(), 1], &chosen)?;
            let batch = network.inputs().batch([1, seen.len()], &seen)?.with("chosen", chosen);
            let next = choose(predictor.predict(&batch)?.as_slice(), temperature, &mut rng)?;
            if ends.contains(&next.into()) {
                break;
            }
            ids.push(next);
        }
        let _ = on_text(&text(&ids)?);
        Ok(())
    }

    fn end_tokens(&self, is_chat: bool) -> Result<Vec<i64>> {
        let mut ends = self.config.json.ids("eos_token_id")?;
        let turn_end = self.tokenizer.turn_end().filter(|_| is_chat);
        ends.extend(self.tokenizer.end.into_iter().chain(turn_end).map(i64::from));
        if let Some(pretrained) = &self.pretrained
            && let Some(generation) = pretrained.base.json(GENERATION_CONFIG)?
        {
            ends.extend(generation.ids("eos_token_id")?);
        }
        Ok(ends)
    }

    fn prompt_ids(&self, prompt: &Prompt) -> Result<Vec<u32>, BoxError> {
        let Self { tokenizer, config, .. } = self;
        let (mut ids, text) = if prompt.chat {
            let chat = tokenizer.templates.chat(Default::default())?;
            (Vec::new(), chat.invite(&[message::new("user", &prompt.text)])?)
        } else {
            (tokenizer.start.clone(), prompt.text.clone())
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
}

fn choose(logits: &[f32], temperature: f64, rng: &mut ChaCha8Rng) -> Result<u32> {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return Err(Error::NonFinite {
            step: 0,
            stage: 0,
            message: "the model's logits are not finite".into(),
        });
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
