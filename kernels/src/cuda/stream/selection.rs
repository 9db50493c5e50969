//! Which GPU each device gets. The driver has already applied `CUDA_VISIBLE_DEVICES`.

use super::Result;
use crate::{DeviceError, LOCAL_RANKS, SELECTED_GPUS};
use std::ffi::OsString;

/// The ordinal of each device's GPU. If GPUs are too few, neighbouring devices share one.
pub fn assign(
    devices: usize,
    visible: usize,
    variable: impl Fn(&str) -> Option<OsString>,
) -> Result<Vec<usize>> {
    let text = |name| Some((name, variable(name)?.to_string_lossy().trim().to_owned()));
    let given = |name| text(name).filter(|(_, text)| !text.is_empty());
    let refuse = |(name, text): &(&str, String), rule: &str| {
        DeviceError::Unsupported(format!("{name} is {text:?}, but it must be {rule}"))
    };
    let mut usable: Vec<_> = (0..visible).collect();
    if let Some(list) = given(SELECTED_GPUS) {
        let ordinal = |word: &str| word.trim().parse().ok().filter(|&ordinal| ordinal < visible);
        let rule = format!("a list of visible GPUs, which are 0 to {}", visible - 1);
        let ordinals = list.1.split(',').map(ordinal).collect::<Option<_>>();
        usable = ordinals.ok_or_else(|| refuse(&list, &rule))?;
    } else if let Some(rank) = LOCAL_RANKS.into_iter().find_map(given) {
        let number: usize = rank.1.parse().map_err(|_| refuse(&rank, "a whole number"))?;
        usable.rotate_left(number % visible * devices % visible);
    }
    let used = usable.len().min(devices);
    Ok((0..devices).map(|device| usable[device * used / devices]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assigned(devices: usize, visible: usize, set: &[(&str, &str)]) -> Result<Vec<usize>> {
        assign(devices, visible, |name| Some(set.iter().find(|pair| pair.0 == name)?.1.into()))
    }

    #[test]
    fn devices_take_the_gpus_in_order_and_neighbours_share() {
        assert_eq!(assigned(2, 8, &[]), Ok(vec![0, 1]));
        assert_eq!(assigned(3, 1, &[]), Ok(vec![0, 0, 0]));
        assert_eq!(assigned(4, 2, &[(SELECTED_GPUS, " ")]), Ok(vec![0, 0, 1, 1]));
    }

    #[test]
    fn paddles_list_comes_before_a_local_rank() {
        assert_eq!(
            assigned(3, 4, &[(SELECTED_GPUS, "3, 1"), ("LOCAL_RANK", "2")]),
            Ok(vec![3, 3, 1])
        );
        assert_eq!(assigned(2, 4, &[("LOCAL_RANK", "1"), ("SLURM_LOCALID", "0")]), Ok(vec![2, 3]));
        assert_eq!(assigned(1, 1, &[("OMPI_COMM_WORLD_LOCAL_RANK", "5")]), Ok(vec![0]));
    }

    #[test]
    fn a_variable_that_names_no_gpu_is_refused() {
        for (name, text) in [(SELECTED_GPUS, "0,2"), (SELECTED_GPUS, "gpu:0"), ("LOCAL_RANK", "-1")]
        {
            let message = assigned(1, 2, &[(name, text)]).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{name} is {text:?}")), "{message}");
        }
    }
}
