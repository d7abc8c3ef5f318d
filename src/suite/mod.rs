//! Watching walls deny: `verify`'s built-in cases, and the user's own suites.

pub mod cases;
mod checks;
mod decoys;
mod denials;
pub mod junit;
mod mirror;
pub mod probe;
mod restate;
mod stand_ins;
mod trial;
pub mod verify;
mod world;

pub use world::World;

use crate::launch::Launched;
use std::sync::Mutex;
use stockade_jail::sys::lock;

/// Held while a fixture is open for writing, and while a process is being started.
static FORKING: Mutex<()> = Mutex::new(());

fn alone<T>(start: impl FnOnce() -> T) -> T {
    let _alone = lock(&FORKING);
    start()
}

/// `work` for each of `items`, on `jobs` threads. The results are in the items' order.
fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    jobs: usize,
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let (queue, results) = (Mutex::new(items.iter().enumerate()), Mutex::new(Vec::new()));
    let next = || lock(&queue).next();
    std::thread::scope(|scope| {
        for _ in 0..jobs.min(items.len()) {
            scope.spawn(|| {
                while let Some((index, item)) = next() {
                    let result = work(item);
                    lock(&results).push((index, result));
                }
            });
        }
    });
    let mut results = std::mem::take(&mut *lock(&results));
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

fn run_confined(command: &mut crate::Command) -> crate::Output {
    alone(|| command.launch_capturing()).map_or_else(Into::into, Launched::wait)
}
