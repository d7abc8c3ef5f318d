//! Keeping a project's walls true while the host changes it, and making harmless what a run leaves.

mod arrivals;
mod events;
mod guard;
mod guardian;
mod history;
mod sweep;
mod unshare;
mod watcher;

pub use guard::{Breach, Guard, PendingGuard};
pub use guardian::Guardian;
pub use sweep::{Swept, sweep};
pub use unshare::unshare;
