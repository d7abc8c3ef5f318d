//! Watching walls deny: `verify`'s built-in cases, and the user's own suites.

pub mod cases;
mod checks;
mod decoys;
mod denials;
pub mod junit;
mod mirror;
mod parallel;
pub mod probe;
mod restate;
mod site;
mod stand_ins;
mod trial;
pub mod verify;
mod world;

pub use trial::run_all;
pub use world::World;
