//! A connection's bytes. A head that is accepted must read the same once it is written out.
#![no_main]

use sternwheel_runtime::frame::{Frame, read_note};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = read_note::<(u64, String, Vec<Option<String>>)>(&mut &bytes[..]);
    let mut rest = bytes;
    while let Ok(frame) = Frame::read(&mut rest) {
        if let Frame::Tensor(_, form) | Frame::Blank(_, form) | Frame::Announcement(_, form) =
            &frame
        {
            let bytes =
                form.shape.iter().try_fold(form.dtype.size(), |all, &len| all.checked_mul(len));
            assert!(bytes.is_some());
        }
        let mut again = Vec::new();
        frame.write(&mut again, &[]).unwrap();
        assert_eq!(Frame::read(&mut &again[..]).unwrap(), frame);
    }
});
