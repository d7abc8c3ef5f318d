//! What Rust programs expect of the library.
#![cfg(target_os = "linux")]

mod common;

use common::in_own_process;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::error::Error;
use std::io;
use std::net::TcpListener;
use std::time::Duration;
use stockade::{Command, ErrorKind, Operation, Report, Sandbox, Stdio};

#[test]
fn a_refused_spawn_says_which_rule_refused_it() {
    in_own_process("a_refused_spawn", "cp /bin/true ../tool", |_| {
        let error = Command::new("../tool").spawn().unwrap_err();
        assert_eq!(error.kind, ErrorKind::NotAllowed);
        let [denial] = error.denials() else { panic!("{error:#?}") };
        assert!(denial.operation == Operation::Exec && denial.target.ends_with("/home/tool"));
        assert_eq!(denial.hint, Some(format!("--read {}", denial.target)));
        let granted = Sandbox::new().read(&denial.target).command("../tool").spawn();
        assert!(granted.unwrap().wait().success());
    });
}

#[test]
fn an_error_has_its_source_and_is_equal_once_stored() {
    in_own_process("an_error_has", "", |_| {
        let report = Sandbox::new().audit("missing/log").command("true").status();
        let source = report.error.as_ref().unwrap().source().unwrap();
        assert_eq!(source.downcast_ref::<io::Error>().unwrap().kind(), io::ErrorKind::NotFound);
        let stored = serde_json::to_string(&report).unwrap();
        assert_eq!(serde_json::from_str::<Report>(&stored).unwrap(), report);
    });
}

#[test]
fn a_child_can_be_polled() {
    in_own_process("a_child_can", "", |_| {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let ready = poll(&mut [PollFd::new(&child, PollFlags::IN)], Some(&Timespec::default()));
        assert!(ready == Ok(0) && child.try_wait().is_none());
        child.stdin = None;
        assert_eq!(poll(&mut [PollFd::new(&child, PollFlags::IN)], None), Ok(1));
        assert!(child.is_finished() && child.try_wait().unwrap().success());
        assert!(child.wait().success());
    });
}

#[test]
fn the_callers_limit_on_descriptors_is_left_alone() {
    needs!("bash");
    in_own_process("the_callers_limit", "", |_| {
        let lowered = Rlimit { current: Some(200), ..getrlimit(Resource::Nofile) };
        setrlimit(Resource::Nofile, lowered).unwrap();
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = server.local_addr().unwrap().port();
        let mut sandbox = Sandbox::new();
        sandbox.rules().network.host_ports.push(port.try_into().unwrap());
        let script = format!("echo > /dev/tcp/127.0.0.1/{port}");
        let report = sandbox.command("bash").args(["-c", &script]).status();
        assert!(report.success() && report.connections.len() == 1, "{report:#?}");
        assert_eq!(getrlimit(Resource::Nofile), lowered);
    });
}

#[test]
fn a_session_takes_no_command_once_it_has_expired() {
    in_own_process("a_session_takes_no", "", |_| {
        let session = Sandbox::new().session(Duration::from_secs(2)).unwrap();
        let lost = session.command("true").current_dir("missing").spawn().unwrap_err();
        assert!(lost.message.starts_with("cannot work in "), "{lost}");
        // It keeps the session winding down.
        let _stubborn = session.command("sh").args(["-c", "trap '' TERM; sleep 9"]).spawn();
        let cut_short = session.command("sleep").arg("9").status();
        assert_eq!(cut_short.notes, ["the session has expired, so its commands were ended"]);
        assert!(session.has_ended());
        assert_eq!(session.command("true").spawn().unwrap_err().message, "the session has expired");
    });
}

#[test]
fn debug_output_has_no_variables_in_it() {
    let mut sandbox = Sandbox::new();
    sandbox.profile("strict").rules().env.set.insert("A".into(), common::SECRET.into());
    let shown = format!("{sandbox:?} {:?}", sandbox.command("echo").env("B", common::SECRET));
    assert!(shown.contains("strict") && shown.contains("echo"), "{shown}");
    assert!(!shown.contains(common::SECRET), "{shown}");
}
