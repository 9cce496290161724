//! Trees of files as tar streams: a workspace on its way into a VM, and an image on its way to the host.

mod compression;
mod copy;
mod pack;
mod transfer;
mod unpack;

pub use crate::compression::decompressed;
pub use crate::copy::{Git, pack_copy, target_of, unpack_copy};
pub use crate::pack::Packer;
pub use crate::transfer::{Chunks, Fill, TooMuch, receive, send};
pub use crate::unpack::{Tree, name_of};
