//! All that a sandbox's policy is resolved from, besides the host's files.

use super::{Caller, Policy, Request};
use crate::error::Result;
use crate::profile::{Limit, Origin};
use std::sync::Arc;

#[derive(PartialEq)]
pub struct Question {
    pub request: Request,
    pub caller: Arc<Caller>,
    pub has_stage: bool,
    /// A bound on output, for whoever must hold all of it, whatever the policy says.
    pub most_output: Option<u64>,
}

impl Question {
    pub fn answer(&self) -> Result<Policy> {
        let mut policy = Policy::resolve(&self.request, &self.caller)?;
        if self.has_stage || policy.discards_writes {
            policy.stage();
        }
        Ok(policy.with_output_within(self.most_output))
    }
}

impl Policy {
    pub(crate) fn with_output_within(mut self, most: Option<u64>) -> Self {
        if let Some(most) =
            most.filter(|&most| self.limit(Limit::Output).is_none_or(|it| it > most))
        {
            self.limits
                .insert(Limit::Output, (most, Origin::implied("the most output that is held")));
        }
        self
    }
}
