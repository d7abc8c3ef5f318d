//! A command that has started, and what follows its end.

use super::records::Records;
use crate::platform::SandboxHandle;
use crate::pool::Pool;
use crate::report::{Isolation, Output};
use crate::supervise::{Ended, Pipes, Run, SpentFds};
use std::sync::Arc;
use stockade_jail::Reach;
use stockade_policy::Policy;
use stockade_policy::plan::Setup;

pub struct Launched {
    pub(super) run: Run,
    pub pipes: Pipes,
    pub(super) scrubs_output: bool,
    pub(super) restock: Option<Restock>,
    pub(super) records: Records,
}

/// How to have another sandbox like this one built.
pub(super) struct Restock {
    pub pool: Pool,
    pub base: Arc<Policy>,
    pub setup: Arc<Setup>,
}

/// A way to signal a running command from any thread.
#[derive(Clone)]
pub struct CommandHandle {
    sandbox: Arc<SandboxHandle>,
    id: u64,
    owns_sandbox: bool,
}

impl CommandHandle {
    pub fn signal(&self, signal: i32) {
        self.sandbox.signal(self.id, signal, Reach::Command);
    }

    pub fn kill(&self) {
        if self.owns_sandbox {
            self.sandbox.kill();
        } else {
            self.sandbox.signal(self.id, libc::SIGKILL, Reach::Everything);
        }
    }
}

impl Launched {
    pub fn handle(&self) -> CommandHandle {
        let sandbox = self.run.instance.handle.clone();
        CommandHandle { sandbox, id: self.run.id, owns_sandbox: self.run.owns_sandbox }
    }

    /// Waits for the end. The clean-up can be dropped once the output has been handed on.
    pub fn finish(self) -> (Output, Cleanup) {
        drop(self.pipes);
        let policy = self.run.instance.policy.clone();
        let sandbox = self.run.instance.handle.clone();
        let Ended { mut report, mut outputs, spent } = self.run.wait();
        if self.records.stage.is_some() {
            // The layer is read only once it is no longer mounted.
            sandbox.close();
        }
        if policy.is_staged && report.exit_code.is_some_and(|code| code != 0) {
            report.notes.extend(crate::stage::note_on_owners(&policy));
        }
        if let Some(scrubber) = self.records.scrubber.as_ref().filter(|_| self.scrubs_output) {
            outputs = outputs.map(|bytes| scrubber.bytes(&bytes));
        }
        self.records.close(&mut report);
        let restock = self.restock.filter(|_| sandbox.isolation() == Isolation::Namespaces);
        let cleanup = Cleanup { _spent: spent, restock: restock.map(|it| (it, sandbox)) };
        let [stdout, stderr] = outputs;
        (Output { report, stdout, stderr }, cleanup)
    }

    pub fn wait(self) -> Output {
        self.finish().0
    }
}

/// Deferred clean-up. Dropping it closes the run's descriptors, and has another sandbox built.
pub struct Cleanup {
    _spent: SpentFds,
    restock: Option<(Restock, Arc<SandboxHandle>)>,
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        if let Some((Restock { pool, base, setup }, spent)) = self.restock.take() {
            pool.restock(base, setup, Some(spent));
        }
    }
}
