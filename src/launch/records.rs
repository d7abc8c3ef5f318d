//! What is needed once a run has ended or been refused: its audit log, its stage and its secrets.

use crate::audit::Audit;
use crate::report::Report;
use crate::scrub::Scrubber;
use crate::stage::Stage;

#[derive(Default)]
pub struct Records {
    pub audit: Option<Audit>,
    pub stage: Option<Stage>,
    /// Absent until there is a policy.
    pub scrubber: Option<Scrubber>,
}

impl Records {
    /// Completes `report`, takes the secrets out of it, and logs it.
    pub fn close(self, report: &mut Report) {
        if let Some(mut stage) = self.stage {
            match stage.changed_paths() {
                Ok(changes) => report.changes = Some(changes),
                Err(error) => report.notes.push(error.message),
            }
            report.notes.extend(stage.take_notes());
        }
        let scrubber = self.scrubber.unwrap_or_default();
        scrubber.report(report);
        if let Some(audit) = self.audit
            && let Err(error) = audit.end(report, &scrubber)
        {
            report.notes.push(error.message);
        }
    }
}
