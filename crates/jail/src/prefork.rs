//! Forking init before its spec is known. Making namespaces takes as long as resolving a policy,
//! so the two are done at the same time.

use crate::error::Failure;
use crate::fork_config::ForkConfig;
use crate::init_process::InitProcess;
use crate::sys::lock;
use crate::zygote::Zygote;
use rustix::process::Pid;
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};
use std::sync::Mutex;

/// A quicker way to an init, for a spec with namespaces, a private network and no cgroup. For any
/// other spec it goes unused. The default has no such way.
#[derive(Debug, Default)]
pub struct Prefork(Option<(ForkConfig, Supply)>);

#[derive(Debug)]
enum Supply {
    One(Mutex<Option<InitProcess>>),
    Many(Zygote),
}

impl Prefork {
    /// Forks one init now. `secrets` must be all that could be one, since no policy is known yet.
    pub fn one(secrets: &[&[u8]]) -> Self {
        let config = ForkConfig::usual();
        let Ok(init) = InitProcess::fork(&config, secrets) else { return Self(None) };
        let _ = move_to_another_processor(init.process.pid);
        Self(Some((config, Supply::One(Some(init).into()))))
    }

    /// Starts a zygote, for a process that will build many sandboxes however large it grows.
    pub fn many() -> Self {
        let config = ForkConfig::usual();
        let Ok(zygote) = Zygote::start(&config) else { return Self(None) };
        Self(Some((config, Supply::Many(zygote))))
    }

    /// Ends the zygote, if there is one.
    pub fn close(&self) {
        if let Some((_, Supply::Many(zygote))) = &self.0 {
            zygote.close();
        }
    }

    pub(crate) fn init_for(
        &self,
        config: &ForkConfig,
        secrets: &[&[u8]],
    ) -> Result<InitProcess, Failure> {
        let preforked = match &self.0 {
            Some((own, Supply::One(init))) if own == config => lock(init).take(),
            Some((own, Supply::Many(zygote))) if own == config && secrets.is_empty() => {
                zygote.fork()
            }
            _ => None,
        };
        preforked.map_or_else(|| InitProcess::fork(config, secrets), Ok)
    }
}

/// The scheduler often leaves a new child waiting for its parent's processor.
fn move_to_another_processor(pid: i32) -> rustix::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let mut others = allowed;
    others.unset(sched_getcpu());
    sched_setaffinity(Pid::from_raw(pid), &others)?;
    sched_setaffinity(Pid::from_raw(pid), &allowed)
}
