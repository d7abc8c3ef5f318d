//! Feeds the parser that STOCKADE_FUZZ names. `scripts/fuzz` runs it for each in turn.
#![no_main]

use std::sync::LazyLock;
use stockade::fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("STOCKADE_FUZZ").expect("STOCKADE_FUZZ names a target");
    let target = TARGETS.iter().find(|target| target.name == name).expect("a known target");
    for (index, seed) in target.seeds.iter().enumerate() {
        std::fs::write(format!("fuzz/corpus/{name}/seed-{index}"), seed).expect("a corpus");
    }
    target
});

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&TARGET); }, |input: &[u8]| {
    (TARGET.accepts)(input);
});
