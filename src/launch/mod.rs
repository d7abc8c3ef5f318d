//! The way from a command to a running process, and from there to its report.

mod fresh;
mod in_session;
mod invocation;
mod launched;
mod records;

pub use invocation::Invocation;
pub use launched::{Cleanup, CommandHandle, Launched};

use crate::platform::Prefork;
use crate::report::Report;
use crate::scrub::Scrubber;
use crate::supervise::Streams;
use records::Records;

/// Starts the command. A refusal comes as its report. There is a `prefork` if the caller has
/// begun a sandbox already.
pub fn launch(
    invocation: &Invocation,
    stdio: Streams,
    prefork: Option<Prefork>,
) -> Result<Launched, Box<Report>> {
    let mut records = Records::default();
    let launched = match &invocation.session {
        Some(session) => in_session::launch(invocation, session, stdio, &mut records),
        None => fresh::launch(invocation, stdio, prefork, &mut records),
    };
    launched.map_err(|error| {
        let mut report = Report::refused(error);
        report.program.path = invocation.argv[0].to_string_lossy().into_owned();
        records.stage = None;
        records.scrubber.get_or_insert_with(|| match &invocation.session {
            Some(session) => {
                Scrubber::of(&session.policy, &invocation.env).with_secrets(&session.policy)
            }
            None => invocation.options.scrubber_before_policy(&invocation.env),
        });
        records.close(&mut report);
        report.into()
    })
}
