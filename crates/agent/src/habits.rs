//! Notices a model that goes round in circles, or keeps misusing a tool. Only the limits end a run.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use wire::conversation::{Call, Manner, ToolResult};

pub(crate) struct Habits {
    manner: Manner,
    /// The latest call with its result, and how often it has come in a row.
    repeated: (u64, u32),
    /// By tool: in how many replies running it has failed, and the latest of those.
    failures: HashMap<String, (u32, usize)>,
}

impl Habits {
    pub(crate) fn new(manner: Manner) -> Self {
        Self { manner, repeated: (0, 0), failures: HashMap::new() }
    }

    /// Adds any warning to the result. Returns whether the tool is now to be withdrawn.
    pub(crate) fn observe(&mut self, step: usize, call: &Call, result: &mut ToolResult) -> bool {
        let mut hasher = DefaultHasher::new();
        (&call.name, &call.arguments, &result.text).hash(&mut hasher);
        let signature = hasher.finish();
        let count = if self.repeated.0 == signature { self.repeated.1 + 1 } else { 1 };
        self.repeated = (signature, count);
        if count >= self.manner.repeats_before_warning.get() {
            result.text += &format!(
                "\n[Warning: you repeated this call {count} times with one result. Try another way.]"
            );
        }
        if !result.failed {
            self.failures.remove(&call.name);
            return false;
        }
        // Guesses in one reply count once: the model has not seen any of them fail.
        let (failures, latest) = self.failures.entry(call.name.clone()).or_insert((1, step));
        *failures += u32::from(std::mem::replace(latest, step) != step);
        *failures >= self.manner.failures_before_withdrawal.get()
    }
}
