//! Dynamic loss scaling, by Paddle's rule.

use crate::checkpoint::ScalerState;
use sternwheel_stages::LossScaling;

/// Overflows in a row, at a scale that cannot be lowered, after which a job gives up.
const PATIENCE: u32 = 10;

pub struct Scaler {
    rule: LossScaling,
    pub state: ScalerState,
}

impl Scaler {
    pub fn new(rule: LossScaling) -> Self {
        Self {
            rule,
            state: ScalerState {
                scale: rule.initial,
                good_steps: 0,
                bad_steps: 0,
                hopeless_steps: 0,
            },
        }
    }

    pub fn record(&mut self, overflowed: bool) {
        let LossScaling { minimum, growth, backoff, .. } = self.rule;
        let state = &mut self.state;
        if overflowed {
            let lower = (state.scale * backoff.0).max(minimum);
            state.hopeless_steps += u32::from(lower >= state.scale);
            (state.good_steps, state.bad_steps) = (0, (state.bad_steps + 1) % backoff.1);
            if state.bad_steps == 0 {
                state.scale = lower;
            }
        } else {
            (state.good_steps, state.bad_steps, state.hopeless_steps) =
                ((state.good_steps + 1) % growth.1, 0, 0);
            if state.good_steps == 0 && (state.scale * growth.0).is_finite() {
                state.scale *= growth.0;
            }
        }
    }

    /// Says so if skipping more steps cannot help.
    pub fn despair(&self) -> Option<String> {
        let scale = self.state.scale;
        (self.state.hopeless_steps >= PATIENCE)
            .then(|| format!("after {PATIENCE} skipped steps at the lowest loss scale, {scale},"))
    }
}
