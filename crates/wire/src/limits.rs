//! Every bound on what crosses the link.

use std::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// One message. The largest honest one is an image in base64.
pub const FRAME_BYTES: usize = 8 * MIB;
/// One piece of a byte stream. It also bounds how long one stream can hold up another.
pub const CHUNK_BYTES: usize = 64 * KIB;
pub const STREAMS: usize = 512;
/// Unread data on all streams together.
pub const BUFFERED_BYTES: usize = 128 * MIB;
/// What a lifeline keeps in case its connection fails.
pub const UNCONFIRMED_BYTES: usize = 4 * MIB;
/// Detached programs in one sandbox.
pub const JOBS: usize = 100;
/// Connections from a sandbox at once. More wait their turn.
pub const CONNECTIONS: usize = 256;
/// The message that opens a connection.
pub const DIAL_BYTES: usize = 1024;
pub const PATH_BYTES: usize = 4096;

/// From starting a back end to the guest's first answer.
pub const START_TIMEOUT: Duration = Duration::from_secs(20);
/// For an answer that takes the guest no real work.
pub const ACK_TIMEOUT: Duration = Duration::from_secs(10);

/// Between two messages of a checkpoint.
pub const CHECKPOINT_SILENCE: Duration = Duration::from_secs(120);
pub const CHECKPOINT_BYTES: u64 = 16 * 1024 * MIB as u64;
pub const CHECKPOINT_ENTRIES: usize = 500_000;
/// Entries in one batch of delivered files. With the longest paths, fully escaped, it still fits a frame.
pub const DELIVERY_BATCH: usize = 256;

/// All that the agent adds to a conversation between two replies.
pub const STEP_BYTES: usize = 64 * MIB;
/// The most text that one result shows the model.
pub const RESULT_BYTES: usize = 30_000;
/// In base64 this is just under the 5 MB that the strictest provider takes.
pub const IMAGE_BYTES: u64 = 3_700_000;
pub const PINNED_FILES: usize = 8;
