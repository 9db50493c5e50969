//! The header of a safetensors file, which says where each tensor lies behind it.

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;
use std::collections::BTreeMap;
use std::error::Error;
use std::fs::File;
use std::io::{BufReader, Read, Seek};
use sternwheel_kernels::DType;

/// The format's own limit.
const MAX_BYTES: u64 = 100_000_000;

const DTYPES: [(DType, Dtype); 4] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I64, Dtype::I64),
];

/// Our name for one of the format's types, if we have that type.
pub fn dtype(stored: Dtype) -> Option<DType> {
    DTYPES.iter().find(|pair| pair.1 == stored).map(|pair| pair.0)
}

/// What goes before the bytes of tensors of these names, types and shapes.
pub fn encode(
    tensors: impl Iterator<Item = (String, DType, Vec<usize>)>,
    metadata: Option<BTreeMap<String, String>>,
) -> Vec<u8> {
    let mut header =
        BTreeMap::from_iter(metadata.map(|texts| ("__metadata__".into(), json!(texts))));
    let mut end = 0;
    for (name, own, shape) in tensors {
        let (_, dtype) = *DTYPES.iter().find(|pair| pair.0 == own).expect("all are there");
        let data_offsets = (end, end + own.size() * shape.iter().product::<usize>());
        end = data_offsets.1;
        header.insert(name, json!(TensorInfo { dtype, shape, data_offsets }));
    }
    let mut text = serde_json::to_vec(&header).expect("it is plain data");
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes(), &text[..]].concat()
}

/// Also returns where it ends. It checks that the file is as long as the header says.
pub fn read(mut file: &File) -> Result<(u64, Metadata), Box<dyn Error>> {
    let mut len = [0; 8];
    file.rewind().and_then(|()| file.read_exact(&mut len))?;
    let (len, whole) = (u64::from_le_bytes(len), file.metadata()?.len());
    if len > MAX_BYTES.min(whole) {
        return Err(format!("its header claims {len} bytes").into());
    }
    let header: Metadata = serde_json::from_reader(BufReader::new(file.take(len)))?;
    match u128::from(8 + len) + header.data_len() as u128 {
        claimed if claimed == u128::from(whole) => Ok((8 + len, header)),
        claimed => Err(format!("it has {whole} bytes, and its header claims {claimed}").into()),
    }
}
