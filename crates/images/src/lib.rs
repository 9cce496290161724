//! Images, the kernel and Firecracker: getting them, checking them and keeping them. Each appears whole
//! or not at all.

pub mod apt;
mod archive;
mod cleaning;
mod download;
mod draft;
mod export;
pub mod firecracker;
pub mod kernel;
mod modules;
mod progress;
mod recipe;
mod registry;
mod shelf;
mod workshop;

pub use crate::download::Downloads;
pub use crate::draft::Draft;
pub use crate::export::export;
pub use crate::progress::Progress;
pub use crate::recipe::{DEFAULT_IMAGE, FALLBACK_BASE, Recipe};
pub use crate::shelf::{Details, Shelf, check_name};
pub use crate::workshop::take_turn;
