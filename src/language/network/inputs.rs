//! What a network reads beside its ids.

use crate::{Batch, Tensor, TensorError};

#[derive(Clone, Copy)]
pub struct Inputs {
    pub(super) has_positions: bool,
    /// The id whose lookups give its row no gradient.
    pub(super) padding: Option<usize>,
    /// A batch whose longest sample has more takes the long ropes.
    pub(super) short_tokens: Option<usize>,
}

impl Inputs {
    pub fn is_long(self, tokens: usize) -> bool {
        self.short_tokens.is_some_and(|short| tokens > short)
    }

    /// For `[samples, length]` ids from position `first` on. The whole batch's longest sample has `tokens`.
    pub fn batch(
        self,
        shape: [usize; 2],
        ids: &[i64],
        first: usize,
        tokens: usize,
    ) -> Result<Batch, TensorError> {
        let (mut batch, column) =
            (Batch::new().with("ids", Tensor::new(&shape, ids)?), [shape[0], shape[1], 1]);
        if self.has_positions {
            let positions = (first..first + shape[1]).map(|position| position as i64);
            batch.insert(
                "positions",
                Tensor::new(&shape, &Vec::from_iter(positions.cycle().take(ids.len())))?,
            );
        }
        if let Some(padding) = self.padding {
            let learns = Vec::from_iter(ids.iter().map(|&id| f32::from(id != padding as i64)));
            batch.insert("learns", Tensor::new(&column, &learns)?);
        }
        if self.short_tokens.is_some() {
            batch.insert(
                "is_long",
                Tensor::new(&column, &vec![f32::from(self.is_long(tokens)); ids.len()])?,
            );
        }
        Ok(batch)
    }
}
