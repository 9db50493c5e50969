//! A connection's bytes. A head that is accepted must read the same once it is written out.
#![no_main]

use sternwheel_runtime::frame::{Head, read_note};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = read_note::<(u64, String, Vec<Option<String>>)>(&mut &bytes[..]);
    let mut rest = bytes;
    while let Ok(head) = Head::read(&mut rest) {
        if let Head::Tensor(_, form) | Head::Blank(_, form) | Head::Announcement(_, form) = &head {
            let bytes =
                form.shape.iter().try_fold(form.dtype().size(), |all, &len| all.checked_mul(len));
            assert!(bytes.is_some());
        }
        let mut again = Vec::new();
        head.write(&mut again, &[]).unwrap();
        assert_eq!(Head::read(&mut &again[..]).unwrap(), head);
    }
});
