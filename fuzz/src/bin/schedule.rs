//! A table that is accepted must read the same once it is written out.
#![no_main]

use sternwheel_runtime::schedule::Table;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(table) = Table::from_csv(text) {
        assert_eq!(Table::from_csv(&table.to_string()), Ok(table));
    }
});
