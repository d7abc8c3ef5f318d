//! Secrets, request rules and pushes: real clients, against an API that says what it was sent.

mod clients;
mod inspector;
mod policy;
mod push;
mod rules;
mod secrets;
mod streams;

use crate::common::{Host, Ran, SECRET, TIERS, World};
use crate::lab::{Lab, flags};
use serde_json::Value;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Command;

const WITH_SECRET: &[&str] = &["--secret", "TOKEN@api.example.com"];
const PLACEHOLDER: &str = "stockade_placeholder_TOKEN_";
/// A shell function, for a request with the secret to a path of the API.
const GET: &str = r#"get() { p=$1; shift; curl -sS -H "Authorization: $TOKEN" "$@" "https://api.example.com$p"; }"#;

/// A world whose caller has the secret in `TOKEN`, and trusts the API's CA. The API's files are outside.
struct Site {
    world: World,
}

impl Site {
    fn new(lab: &Lab) -> Self {
        let world = World::new();
        world.set_up(
            "cd ../../outside; touch heard
             new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes'
             $new -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
             $new -subj /CN=server -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
                 -addext basicConstraints=CA:FALSE -addext 'subjectAltName=DNS:*.example.com'",
        );
        let mut server = world.bare("node");
        server.args(["-e", include_str!("api.js")]).current_dir(&world.outside);
        lab.keep(
            server.stdin(OwnedFd::from(lab.listen(443))).stdout(OwnedFd::from(lab.listen(80))),
        );
        Self { world }
    }

    fn in_both_tiers(&mut self, test: impl Fn(&Self)) {
        for host in TIERS {
            self.world.host = host;
            test(self);
        }
        self.world.host = Host::Native;
    }

    fn as_caller<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("TOKEN", SECRET).env("SSL_CERT_FILE", self.world.outside.join("ca.pem"))
    }

    fn command(&self, policy: &[&str], script: &str) -> (Command, PathBuf) {
        let script = format!("{GET}\n{script}");
        let (mut command, report) =
            self.world.command(&[&flags("--timeout 90s"), policy].concat(), &["sh", "-c", &script]);
        self.as_caller(&mut command);
        (command, report)
    }

    /// Requires that the secret is nowhere in what comes of the run.
    #[track_caller]
    fn sh_with(&self, policy: &[&str], script: &str, env: &[(&str, &str)]) -> Ran {
        let (mut command, report) = self.command(policy, script);
        let ran = Ran::of(command.envs(env.iter().copied())).with_report(&report);
        assert!(!format!("{ran:?}").contains(SECRET), "{ran:#?}");
        ran
    }

    #[track_caller]
    fn sh(&self, policy: &[&str], script: &str) -> Ran {
        self.sh_with(policy, script, &[])
    }

    /// The requests that the API has got since the last call.
    fn heard(&self) -> Vec<Value> {
        let path = self.world.outside.join("heard");
        let text = std::fs::read_to_string(&path).unwrap();
        std::fs::write(path, "").unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// One part of each of those, such as `/headers/host`.
    fn heard_at(&self, pointer: &str) -> Vec<String> {
        let part = |request: &Value| {
            request.pointer(pointer).and_then(Value::as_str).unwrap_or("").to_owned()
        };
        self.heard().iter().map(part).collect()
    }

    fn keys(&self) -> Vec<String> {
        self.heard_at("/headers/authorization")
    }

    /// Requires that `script` prints a refusal with `rule` in it, and that the API gets nothing.
    #[track_caller]
    fn refuses(&self, policy: &[&str], script: &str, rule: &str) -> Ran {
        let ran = self.sh(policy, script);
        assert!(
            ran.stdout.contains("stockade: denied request") && ran.stdout.contains(rule),
            "{rule}: {ran:#?}"
        );
        assert_eq!(ran.report["requests"][0]["status"], 403, "{ran:#?}");
        assert_eq!(self.heard(), [Value::Null; 0]);
        ran
    }
}

/// A test's `Lab` and `Site`.
#[macro_export]
macro_rules! site {
    ($($program:expr),*) => {{
        let lab = $crate::lab!("node", "openssl", "curl" $(, $program)*);
        let site = Site::new(&lab);
        (lab, site)
    }};
}
