#![no_main]

libfuzzer_sys::fuzz_target!(
    init: fuzzing::PARSERS.sow(".ci/fuzz/corpus/parsers".as_ref()).expect("scripts/fuzz runs it"),
    |data: &[u8]| fuzzing::PARSERS.run(data)
);
