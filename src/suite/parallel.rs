//! Running cases side by side.

use crate::launch::Launched;
use std::sync::Mutex;
use stockade_jail::sys::lock;

/// Held while a fixture is open for writing, and while a process is being started.
static FORKING: Mutex<()> = Mutex::new(());

pub fn alone<T>(work: impl FnOnce() -> T) -> T {
    let _alone = lock(&FORKING);
    work()
}

/// `work` for each of `items`, on `jobs` threads. The results are in the items' order.
pub fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    jobs: usize,
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let queue = Mutex::new(items.iter().enumerate());
    let results = Mutex::new(Vec::new());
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

pub fn run_confined(command: &mut crate::Command) -> crate::Output {
    alone(|| command.launch_capturing()).map_or_else(Into::into, Launched::wait)
}
