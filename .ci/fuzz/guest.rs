#![no_main]

libfuzzer_sys::fuzz_target!(
    init: fuzzing::GUEST.sow(".ci/fuzz/corpus/guest".as_ref()).expect("scripts/fuzz runs it"),
    |data: &[u8]| fuzzing::GUEST.run(data)
);
