//! Lent memory, which a framework wraps through DLPack.

#![allow(unsafe_code, reason = "this is a binding")]

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice};
use dlpark::metadata::Dynamic;
use dlpark::versioned::Dlpack;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use sternwheel::Lent;

#[pyclass(frozen)]
pub struct Memory(pub Lent);

#[pymethods]
impl Memory {
    /// A capsule for the bytes as a contiguous tensor, which keeps them allocated.
    fn dlpack(&self, code: u8, bits: u8, shape: Vec<usize>) -> PyResult<Dlpack> {
        let (lent, element) = (&self.0, usize::from(bits).div_ceil(8));
        let bytes = shape.iter().try_fold(element, |bytes, &axis| bytes.checked_mul(axis));
        if bytes != Some(lent.bytes()) {
            return Err(PyBufferError::new_err(format!("{lent:?} is no {shape:?} of {bits} bits")));
        }
        let mut tensor = Dynamic::compact(shape)
            .initialize(Box::new(lent.clone()))
            .map_err(|cause| PyBufferError::new_err(cause.to_string()))?;
        tensor
            .set_data(lent.address().cast())
            .set_dtype(DLDataType::scalar(DLDataTypeCode(code), bits))
            .set_device(lent.gpu().map_or(DLDevice::CPU, |gpu| DLDevice::cuda(gpu as i32)));
        // SAFETY: the shape covers exactly these bytes, and the descriptor owns a clone that keeps them.
        Ok(unsafe { tensor.finish() })
    }
}
