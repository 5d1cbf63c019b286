//! The device that a run gets: what it is, how fast it is, and how much of its memory the run may take.

mod budget;
mod cards;
mod claims;
mod device;
mod sharing;
mod speed;

pub use self::device::{Hardware, Target, own_gpu, spill_folder};
pub use self::sharing::{MemoryClaimant, MemoryDemand};
pub use self::speed::SpeedTest;
