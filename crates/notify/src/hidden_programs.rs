//! Keeping a hidden program from running, where Landlock cannot hide it. The kernel opens a program
//! itself, so each exec is followed, and what it has loaded is judged before that can run.

use super::Notifier;
use super::restate::Judge;
use std::path::Path;
use stockade_policy::Access;

impl Notifier {
    pub(super) fn judge_of_programs(&self) -> Judge {
        let (policy, plan) = (self.policy.clone(), self.plan.clone());
        Box::new(move |pid| {
            let is_hidden = |file: &Path| {
                !plan.is_own(file)
                    && matches!(
                        policy.files.access(file),
                        Some(Access::Deny | Access::Mask | Access::Scratch)
                    )
            };
            // The program and its loader. The paths in `maps` would be ambiguous.
            let mapped = std::fs::read_dir(format!("/proc/{pid}/map_files"));
            mapped.is_ok_and(|mut files| {
                files.all(|it| {
                    it.and_then(|it| it.path().read_link()).is_ok_and(|it| !is_hidden(&it))
                })
            })
        })
    }
}
