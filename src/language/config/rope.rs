//! The frequencies of rotary position embeddings, in each way of stretching them to a longer context.

use super::families::Family;
use super::positive;
use crate::Result;
use crate::language::folder::Json;
use serde_json::json;
use std::f64::consts::TAU;

#[derive(Clone)]
pub struct Rope {
    /// In radians a position, for each pair at the start of a head.
    pub frequencies: Vec<f64>,
    /// A number of tokens, and the frequencies for a batch whose longest sample has more.
    pub long: Option<(usize, Vec<f64>)>,
    /// What the turned elements are also multiplied by.
    pub factor: f64,
}

/// That of the layers with no window, and that of those with one. `transformers` 5 renamed the keys.
pub fn read(keys: &Json, family: &Family, head_width: usize) -> Result<[Rope; 2]> {
    let older = keys.inner("rope_scaling")?.filter(|table| !table.fields.is_empty());
    let newer = keys.inner("rope_parameters")?.unwrap_or_default();
    let rope = |table: &Json, base| Settings { keys, table, family }.rope(base, head_width);
    if !keys.fields.contains_key("rope_local_base_freq") {
        return rope(&older.unwrap_or(newer), "rope_theta").map(|rope| [rope.clone(), rope]);
    }
    if let Some((key, _)) = newer.fields.iter().find(|(key, _)| !key.ends_with("_attention")) {
        return Err(newer.unimplemented(key));
    }
    let mut full = newer.inner("full_attention")?.or(older.clone()).unwrap_or_default();
    full.fields.extend(older.unwrap_or_default().fields);
    let sliding = newer.inner("sliding_attention")?.unwrap_or_default();
    Ok([rope(&full, "rope_theta")?, rope(&sliding, "rope_local_base_freq")?])
}

/// One rope's own table, inside a config's keys.
struct Settings<'a> {
    keys: &'a Json,
    table: &'a Json,
    family: &'a Family,
}

fn required(json: &Json, key: &str) -> Result<f64> {
    positive(json, key)?.ok_or_else(|| json.blame(key, "it is missing"))
}

impl Settings<'_> {
    fn rope(&self, base_key: &str, head_width: usize) -> Result<Rope> {
        let Self { keys, table, family } = self;
        if let Some((by_layer, _)) = table.fields.iter().find(|(_, value)| value.is_object()) {
            return Err(table.unimplemented(by_layer));
        }
        let base = positive(table, "rope_theta")?.or(positive(keys, base_key)?).unwrap_or(10_000.0);
        let turned = self.turned_width(head_width)?;
        let plain = Vec::from_iter(
            (0..turned / 2).map(|pair| base.powf(-2.0 * pair as f64 / turned as f64)),
        );
        let rope = |frequencies| Rope { frequencies, long: None, factor: 1.0 };
        let key = if table.value("rope_type").is_some() { "rope_type" } else { "type" };
        match table.get::<String>(key)?.as_deref().map(|kind| family.meaning(kind)) {
            None | Some("default") => Ok(rope(plain)),
            Some("linear") => required(table, "factor")
                .map(|factor| rope(plain.iter().map(|own| own / factor).collect())),
            Some("llama3") => self.llama3(&plain).map(rope),
            Some("yarn") => self.yarn(&plain, base),
            Some("longrope") => self.longrope(&plain),
            Some(_) => Err(table.unimplemented(key)),
        }
    }

    fn turned_width(&self, head_width: usize) -> Result<usize> {
        const KEY: &str = "partial_rotary_factor";
        if !self.keys.fields.contains_key(KEY) {
            return self.table.only(json!({ KEY: 1 })).map(|()| head_width);
        }
        let share = positive(self.table, KEY)?.or(positive(self.keys, KEY)?).unwrap_or(1.0);
        match (head_width as f64 * share) as usize {
            turned if (1..=head_width).contains(&turned) && turned % 2 == 0 => Ok(turned),
            _ => Err(self.keys.blame(
                KEY,
                format!("it must leave an even part of a head's {head_width} elements"),
            )),
        }
    }

    /// The context that the model first had, and the one that it has now.
    fn contexts(&self) -> Result<[f64; 2]> {
        const KEY: &str = "original_max_position_embeddings";
        let now = required(self.keys, "max_position_embeddings")?;
        Ok([positive(self.keys, KEY)?.or(positive(self.table, KEY)?).unwrap_or(now), now])
    }

    /// Pairs that turn few times in the first context are slowed, and those that turn often are not.
    fn llama3(&self, plain: &[f64]) -> Result<Vec<f64>> {
        let ([context, _], factor) = (self.contexts()?, required(self.table, "factor")?);
        let (low, high) =
            (required(self.table, "low_freq_factor")?, required(self.table, "high_freq_factor")?);
        let scaled = |frequency: &f64| {
            let kept = ((frequency * context / TAU - low) / (high - low)).clamp(0.0, 1.0);
            frequency * (kept + (1.0 - kept) / factor)
        };
        Ok(plain.iter().map(scaled).collect())
    }

    /// The same idea, with a ramp over the pairs' numbers (Peng and others, "YaRN", 2023).
    fn yarn(&self, plain: &[f64], base: f64) -> Result<Rope> {
        let ([context, now], pairs) = (self.contexts()?, plain.len() as f64);
        let stretch = positive(self.table, "factor")?.unwrap_or(now / context);
        let number =
            |key| self.table.get::<f64>(key).map(|number| number.filter(|&number| number > 0.0));
        let pair_with = |turns: f64| pairs * (context / (turns * TAU)).ln() / base.ln();
        let (mut low, mut high) = (
            pair_with(number("beta_fast")?.unwrap_or(32.0)),
            pair_with(number("beta_slow")?.unwrap_or(1.0)),
        );
        if self.table.get("truncate")?.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(2.0 * pairs - 1.0));
        let scaled = |(pair, frequency): (usize, &f64)| {
            let slowed = ((pair as f64 - low) / if low == high { 0.001 } else { high - low })
                .clamp(0.0, 1.0);
            frequency * (1.0 - slowed + slowed / stretch)
        };
        let warmth = |weight: f64| 1.0 + 0.1 * weight * stretch.ln().max(0.0);
        let weights = number("mscale")?.zip(number("mscale_all_dim")?);
        let usual = weights.map_or(warmth(1.0), |(own, all)| warmth(own) / warmth(all));
        let factor = positive(self.table, "attention_factor")?.unwrap_or(usual);
        Ok(Rope { frequencies: plain.iter().enumerate().map(scaled).collect(), long: None, factor })
    }

    /// A divisor for each pair in short texts, and another in long ones (Ding and others, "LongRoPE", 2024).
    fn longrope(&self, plain: &[f64]) -> Result<Rope> {
        let [context, now] = self.contexts()?;
        let divided = |key| match self.table.require::<Vec<f64>>(key)? {
            divisors if divisors.len() == plain.len() && divisors.iter().all(|&own| own > 0.0) => {
                Ok(plain.iter().zip(divisors).map(|(frequency, own)| frequency / own).collect())
            }
            _ => Err(self.table.blame(key, format!("it must be {} numbers above 0", plain.len()))),
        };
        let stretch = positive(self.table, "factor")?.unwrap_or(now / context);
        let usual = (1.0 + stretch.ln().max(0.0) / context.ln()).sqrt();
        Ok(Rope {
            frequencies: divided("short_factor")?,
            long: Some((context as usize, divided("long_factor")?)),
            factor: positive(self.table, "attention_factor")?.unwrap_or(usual),
        })
    }
}
