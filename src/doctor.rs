//! What this host can enforce, found by trying it, and the fix for each gap.

use crate::report::{Isolation, Report};
use crate::sandbox::Sandbox;
use crate::suite::World;
use crate::suite::verify::{self, Outcome, Subject};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::PathBuf;
use stockade_policy::error::{Error, Result};
use stockade_policy::profile::Guarantee;

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    pub isolation: Option<Isolation>,
    /// The guarantees, then what else a profile can ask for.
    pub guarantees: Vec<Finding>,
    pub features: Vec<Finding>,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub name: &'static str,
    pub available: bool,
    pub detail: String,
    #[serde(rename = "cure")]
    pub fix: Option<String>,
}

fn finding(name: &'static str, result: std::result::Result<String, String>) -> Finding {
    Finding { name, available: result.is_ok(), detail: result.unwrap_or_else(|gap| gap), fix: None }
}

fn this_program() -> PathBuf {
    std::env::current_exe().unwrap_or_default()
}

fn try_it(sandbox: &Sandbox) -> Report {
    sandbox.command(this_program()).args(["probe", "nothing"]).output().report
}

pub fn diagnose() -> Result<Diagnosis> {
    let world = World::new()?;
    let mut sandbox = world.sandbox();
    sandbox.read(this_program());
    // Each refusal names one guarantee. Waiving it brings out the next.
    let mut gaps = BTreeMap::new();
    let report = loop {
        let report = try_it(&sandbox);
        let Some(error) = &report.error else { break report };
        let named = Guarantee::ALL.iter().find(|it| error.guarantee() == Some(it.name()));
        let Some(&guarantee) = named.filter(|it| !gaps.contains_key(*it)) else {
            return Err(error.clone());
        };
        gaps.insert(guarantee, error.clone());
        sandbox.without(guarantee);
    };
    let watched = verify::verify(&Subject::Policy(&sandbox))?;
    let guarantees =
        Guarantee::ALL.iter().map(|it| judge(*it, gaps.get(it), &report, &watched)).collect();

    let mut features = Vec::new();
    #[cfg(target_os = "linux")]
    features.extend(linux::mechanisms(&sandbox)?);
    let mut memory = feature("memory", sandbox.clone().memory(1 << 30), enforcers);
    if cfg!(target_os = "linux") && memory.detail.contains("memory: sampling") {
        memory.detail +=
            "; for a hard cap, start it under `systemd-run --user --scope -p Delegate=yes`";
    }
    features.push(memory);
    let works = |_: &Report| "works".into();
    features.push(feature("--stage", sandbox.clone().stage(world.root.join("stage")), works));
    world.add(".env", "decoy")?;
    features.push(feature("mask .env", &sandbox, works));
    Ok(Diagnosis { isolation: report.isolation, guarantees, features })
}

fn judge(
    guarantee: Guarantee,
    refusal: Option<&Error>,
    report: &Report,
    watched: &[verify::Finding],
) -> Finding {
    let with = |outcome| {
        watched.iter().filter(move |it| it.guarantee == guarantee && it.outcome == outcome)
    };
    let passed = with(Outcome::Passed).count();
    let result = if let Some(refusal) = refusal {
        Err(refusal.without_fix().into())
    } else if let Some(failed) = with(Outcome::Failed).next() {
        Err(format!("a probe could {}", failed.name))
    } else if !report.enforced.contains(&guarantee) {
        Err("these walls keep it only in part".into())
    } else if passed == 0 {
        Err("no probe was conclusive".into())
    } else {
        Ok(format!("{passed} denied of {passed} conclusive probes"))
    };
    let fix = refusal.and_then(|it| it.fix()).map(Into::into);
    Finding { fix, ..finding(guarantee.name(), result) }
}

/// Whether a command starts in `sandbox`.
fn feature(name: &'static str, sandbox: &Sandbox, describe: fn(&Report) -> String) -> Finding {
    let report = try_it(sandbox);
    match &report.error {
        Some(error) => finding(name, Err(error.to_string())),
        None => finding(name, Ok(describe(&report))),
    }
}

fn enforcers(report: &Report) -> String {
    let by = report.limits.iter().map(|(limit, it)| {
        format!("{limit}: {}", stockade_policy::text::json(&it.enforced_by).trim_matches('"'))
    });
    Vec::from_iter(by).join(", ")
}

#[cfg(target_os = "linux")]
mod linux {
    use super::{Finding, finding, this_program};
    use stockade_policy::error::Result;
    use stockade_policy::plan::linux::GET_A_LISTENER;
    use stockade_policy::text::quoted;

    pub fn mechanisms(sandbox: &crate::Sandbox) -> Result<[Finding; 3]> {
        let policy = sandbox.resolve()?;
        let (handle, _) = crate::linux::SandboxHandle::build(
            &policy,
            &sandbox.options().setup(&policy),
            None,
            &Default::default(),
        )?;
        let host = &handle.plan.host;
        let namespaces =
            finding("namespaces", host.no_namespaces.clone().map_or(Ok("work".into()), Err));
        let abi = Some(host.landlock).filter(|&abi| abi > 0).map(|abi| format!("ABI {abi}"));
        let landlock = finding("landlock", abi.ok_or("absent, or older than ABI 2".into()));
        let listener = finding(
            "supervisor",
            if host.no_listener {
                Err("this host gives no seccomp listener".into())
            } else {
                Ok("works".into())
            },
        );
        Ok([
            Finding { fix: host.no_listener.then(|| GET_A_LISTENER.into()), ..listener },
            Finding { fix: (!namespaces.available).then(fix_for_namespaces), ..namespaces },
            Finding {
                fix: (!landlock.available)
                    .then(|| stockade_policy::plan::linux::ENABLE_LANDLOCK.into()),
                ..landlock
            },
        ])
    }

    fn fix_for_namespaces() -> String {
        let sysctl = |name: &str| {
            std::fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")))
                .unwrap_or_default()
        };
        let switches =
            [("kernel.unprivileged_userns_clone", 1), ("user.max_user_namespaces", 15000)];
        if let Some((name, value)) =
            switches.into_iter().find(|(name, _)| sysctl(name).trim() == "0")
        {
            return format!("as root, run: sysctl {name}={value}");
        }
        // AppArmor reads these characters as a glob, even between quotes.
        let program = this_program().to_string_lossy().into_owned();
        let mut pattern = String::new();
        for c in program.chars() {
            if r#"\"*?[]{}^@"#.contains(c) {
                pattern.push('\\');
            }
            pattern.push(c);
        }
        let apparmor = format!(
            "where AppArmor restricts user namespaces, as on Ubuntu 24.04, install stockade's .deb. Or save this as \
             /etc/apparmor.d/stockade and run `apparmor_parser -r /etc/apparmor.d/stockade` as root. Keep {} where only root can replace it.\n\
             abi <abi/4.0>,\ninclude <tunables/global>\nprofile stockade \"{pattern}\" flags=(unconfined) {{\n  userns,\n}}",
            quoted(&program)
        );
        if sysctl("kernel.apparmor_restrict_unprivileged_userns").trim() == "1" {
            return apparmor;
        }
        format!(
            "in Docker, start the container with --security-opt seccomp=unconfined --security-opt apparmor=unconfined \
             --security-opt systempaths=unconfined, if weakening the container is worth it to you;\n{apparmor}"
        )
    }
}
