//! The first byte picks the parser, and the rest is its input.
#![no_main]

use broker::fuzz::{push, rules, scrubbing, websocket};

const TARGETS: [fn(&[u8]); 4] = [rules, push, scrubbing, websocket];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Some((choice, input)) = data.split_first() {
        TARGETS[usize::from(*choice) % TARGETS.len()](input);
    }
});
