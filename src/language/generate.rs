//! Continues a prompt, one token at a time, with each layer's earlier keys and values in a cache.

use super::LanguageModel;
use super::chat::message;
use super::network::{CACHE, Held, Inputs, Network};
use crate::error::require;
use crate::files::export::GENERATION_CONFIG;
use crate::{BoxError, Builder, DType, Device, Error, Predictor, Result, Tensor};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use std::ops::ControlFlow;

/// The most tokens of a prompt that are read at once.
const RUN: usize = 512;

/// What a model is to continue, and how. By default it adds up to 64 tokens, each the likeliest.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prompt {
    /// The text.
    pub text: String,
    /// Whether that is a user's message, which goes through the chat template.
    pub chat: bool,
    /// A system message to go before that.
    pub system: Option<String>,
    /// The most tokens to add.
    pub max_tokens: usize,
    /// Above 0, tokens are drawn, and more freely the higher it is.
    pub temperature: f64,
    /// Draws are among the fewest likeliest tokens that together have this probability.
    pub top_p: f64,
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
            system: None,
            max_tokens: 64,
            temperature: 0.0,
            top_p: 1.0,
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
        require(
            "top_p",
            prompt.top_p,
            prompt.top_p > 0.0 && prompt.top_p <= 1.0,
            "above 0 and at most 1",
        )?;
        if prompt.system.is_some() && !prompt.chat {
            return Err(Error::setting("system", "it needs `chat`"));
        }
        let ends = self.end_tokens(prompt.chat)?;
        let mut ids = self.prompt_ids(prompt).map_err(|cause| Error::setting("prompt", cause))?;
        let mut reader =
            Reader::new(self, ids.len().saturating_add(prompt.max_tokens), prompt.device)?;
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
            let next = choose(reader.logits_after(&ids)?.as_slice(), prompt, &mut rng)?;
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
            let system = prompt.system.iter().map(|text| message::new("system", text));
            let text =
                chat.invite(&Vec::from_iter(system.chain([message::new("user", &prompt.text)])))?;
            if prompt.system.as_ref().is_some_and(|system| !text.contains(system.trim())) {
                return Err("the chat template leaves out the system message".into());
            }
            (Vec::new(), text)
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

/// A model that has read the start of a text.
struct Reader {
    predictor: Predictor,
    inputs: Inputs,
    context: usize,
    /// The tokens whose keys and values are in the caches.
    read: usize,
}

impl Reader {
    /// For a text of at most this many tokens.
    fn new(model: &LanguageModel, tokens: usize, device: Device) -> Result<Self> {
        let (stored, net) = (model.weights(None, &model.program(0)?)?, Builder::new());
        // Each token reads every weight, so those that are stored narrow stay so.
        let dtype = stored.as_ref().map_or(DType::F32, |stored| stored.dtype_of(|_| true));
        let (config, held) = (
            &model.config,
            (dtype != DType::F32).then_some(Held { dtype, dense: None, quantize: None }),
        );
        let (longest, lora) = (tokens.min(config.context), model.lora.as_ref());
        let network = Network {
            config,
            lora,
            dtype: DType::F32,
            trains_table: false,
            longest,
            is_cached: true,
            held,
        };
        let cache = [longest, 2 * config.key_value_heads * config.head_width];
        let read = |name: &str| match &stored {
            _ if name.ends_with(CACHE) => Ok(Some(Tensor::try_zeros(DType::F32, &cache)?)),
            stored => stored.as_ref().map_or(Ok(None), |stored| stored.read(name)),
        };
        let predictor = Predictor::new(network.logits(&net), device, read)?;
        Ok(Self { predictor, inputs: network.inputs(), context: config.context, read: 0 })
    }

    /// `text` goes on from that of the call before.
    fn logits_after(&mut self, text: &[u32]) -> Result<Tensor> {
        let seen = &text[text.len().saturating_sub(self.context)..];
        // Every position has moved, or the ropes have changed.
        if seen.len() < text.len()
            || self.inputs.is_long(self.read) != self.inputs.is_long(seen.len())
        {
            self.read = 0;
        }
        let mut logits = Tensor::default();
        for run in seen[self.read..].chunks(RUN) {
            let ids = Vec::from_iter(run.iter().map(|&id| i64::from(id)));
            let chosen = Vec::from_iter((1..=run.len()).map(|count| f32::from(count == run.len())));
            let batch = self.inputs.batch([1, run.len()], &ids, self.read, seen.len())?;
            logits = self
                .predictor
                .predict(&batch.with("chosen", Tensor::new(&[1, run.len(), 1], &chosen)?))?;
            self.read += run.len();
        }
        Ok(logits)
    }
}

fn choose(logits: &[f32], prompt: &Prompt, rng: &mut ChaCha8Rng) -> Result<u32> {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return Err(Error::NonFinite {
            step: 0,
            stage: 0,
            message: "the model's logits are not finite".into(),
        });
    }
    let best =
        (0..logits.len()).fold(0, |best, at| if logits[at] > logits[best] { at } else { best });
    if prompt.temperature == 0.0 {
        return Ok(best as u32);
    }
    let weight = |logit: &f32| (f64::from(logit - logits[best]) / prompt.temperature).exp();
    let mut weights = Vec::from_iter(logits.iter().map(weight).enumerate());
    let total = |weights: &[(usize, f64)]| weights.iter().map(|pair| pair.1).sum::<f64>();
    // The first place at which the weights so far are more than this.
    let passing = |weights: &[(usize, f64)], mut left: f64| {
        weights.iter().position(|(_, weight)| {
            left -= weight;
            left < 0.0
        })
    };
    if prompt.top_p < 1.0 {
        weights.sort_by(|one, other| other.1.total_cmp(&one.1));
        let last = passing(&weights, prompt.top_p * total(&weights));
        weights.truncate(last.map_or(usize::MAX, |last| last + 1));
    }
    let drawn = passing(&weights, rng.random::<f64>() * total(&weights));
    Ok(drawn.map_or(best, |at| weights[at].0) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn top_p_draws_among_the_fewest_tokens_that_have_it() {
        let (logits, mut rng) =
            ([0.1f32, 0.5, 0.15, 0.25].map(f32::ln), ChaCha8Rng::seed_from_u64(0));
        for (top_p, expected) in
            [(0.4, [0, 3000, 0, 0]), (0.7, [0, 2000, 0, 1000]), (1.0, [300, 1500, 450, 750])]
        {
            let (prompt, mut counts) =
                (Prompt { temperature: 1.0, top_p, ..Prompt::new("") }, [0i32; 4]);
            (0..3000)
                .for_each(|_| counts[choose(&logits, &prompt, &mut rng).unwrap() as usize] += 1);
            assert!(
                counts
                    .iter()
                    .zip(expected)
                    .all(|(count, expected)| (count - expected).abs() <= expected / 6),
                "{counts:?}"
            );
        }
    }
}
