//! There is no inspector on macOS, where a policy that needs one is refused.

use std::ffi::OsString;
use std::sync::Arc;
use stockade_gateway::Inspect;
use stockade_policy::error::Result;
use stockade_policy::journal::Journal;
use stockade_policy::{Policy, plan::Setup};

pub enum Inspector {}

impl Inspector {
    pub fn start(_: &Arc<Policy>, _: &mut Setup) -> Result<Option<Self>> {
        Ok(None)
    }

    pub fn attach(self, _: Arc<Journal>) -> std::io::Result<Arc<dyn Inspect>> {
        match self {}
    }
}

pub fn refuse_values_in(_: &[OsString], _: &Policy) -> Result<()> {
    Ok(())
}
