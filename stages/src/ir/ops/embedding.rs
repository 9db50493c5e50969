//! Looks rows up in a table.

use super::{Autocast, Backward, ELEMENT_COST, Op, Operands, Site, count, require};
use crate::{Dim, Type, ValueId};
use sternwheel_kernels::{DType, Kernel, RowMove, Rows, Store};

/// A row fetched from a large table misses every cache.
const ROW_ELEMENT_COST: usize = 4 * ELEMENT_COST;

/// `table [rows, width], ids [...] → [..., width]`
///
/// The table's gradient is sparse, which the feeder can arrange whenever the table is a parameter
/// and the ids are inputs or rearrangements of inputs.
#[derive(Debug, Default)]
pub struct Embedding {
    /// Of the result, if the table is a constant that is held in another.
    pub dtype: Option<DType>,
}

impl Op for Embedding {
    fn name(&self) -> &'static str {
        "embedding"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let (table, ids) = (inputs[0], inputs[1]);
        let ([Dim::Fixed(_), width @ Dim::Fixed(_)], true) =
            (&table.dims[..], table.dtype.is_float())
        else {
            return Err("the table must be floats of [rows, width]".into());
        };
        require(ids.dtype == DType::I64, "the ids must be integers")?;
        Ok(Type::new(self.dtype.unwrap_or(table.dtype), ids.dims.iter().chain([width]).copied()))
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        let (width, from) = (operands.inputs[0][1], Rows::Table { first: 0 });
        Kernel::Rows(RowMove { width, from, to: Rows::InOrder, store: Store::Set })
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        let ids = site.input(1);
        let rows = site.touched_rows(ids);
        let (name, to) = match rows {
            Some(_) => ("embedding_sparse_grad", Rows::Listed),
            None => ("embedding_grad", Rows::Table { first: 0 }),
        };
        let op = site.backward(name, move |operands| {
            let (height, width, store) = (operands.output[0], operands.output[1], operands.store);
            match store {
                Store::Add => Kernel::Rows(RowMove { width, from: Rows::InOrder, to, store }),
                Store::Set => Kernel::ScatterRows { height, width },
            }
        });
        let cost =
            |operands: &Operands| count(&operands.inputs[0]).saturating_mul(ROW_ELEMENT_COST);
        let inputs = Vec::from_iter([site.upstream, ids].into_iter().chain(rows));
        site.emit(Backward { cost, accumulates: true, ..op }, &inputs)
    }

    fn cost(&self, operands: &Operands) -> usize {
        count(&operands.output).saturating_mul(ROW_ELEMENT_COST)
    }

    fn autocast(&self) -> Autocast {
        Autocast::Table
    }

    fn index_limit(&self, inputs: &[&Type]) -> Option<(usize, usize)> {
        Some((1, inputs[0].fixed_shape()[0]))
    }
}
