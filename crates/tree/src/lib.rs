//! Trees of files as tar streams: a workspace on its way into a VM, and an image on its way to the host.

mod compression;
mod pack;
mod transfer;
mod unpack;

pub use crate::compression::decompressed;
pub use crate::pack::Packer;
pub use crate::transfer::{Chunks, receive, send};
pub use crate::unpack::{Tree, name_of};
