//! A policy as a Seatbelt profile.

mod files;
mod support;
mod text;

#[cfg(target_os = "macos")]
pub use support::kept;
pub use text::Profile;

use super::{PROXY_PORT, Setup};
use crate::error::Result;
use crate::policy::{Access, Policy};
use crate::profile::Guarantee;
use std::path::PathBuf;

/// What a profile needs that is known only when a command starts.
#[derive(Debug, Clone, Default)]
pub struct Surroundings {
    /// The directory that stands in for scratch paths.
    pub scratch: Option<PathBuf>,
    pub terminal: Option<PathBuf>,
    /// The files that are the command's standard streams.
    pub streams: Vec<PathBuf>,
    pub proxy_port: Option<u16>,
    /// The name of a service that does not exist, and that no other sandbox may look up.
    pub mark: String,
}

pub fn needs_scratch(policy: &Policy) -> bool {
    policy.files.with(Access::Scratch).next().is_some()
}

pub fn needs_proxy(policy: &Policy, setup: &Setup) -> bool {
    !policy.waives(Guarantee::Network) && (!policy.network.allow.is_empty() || setup.can_approve)
}

/// The profile as `check --emit seatbelt` prints it, with examples for what each run chooses.
pub fn emit(policy: &Policy) -> Result<String> {
    let setup = Setup::default();
    let surroundings = Surroundings {
        scratch: needs_scratch(policy).then(|| "/private/tmp/stockade-XXXXXX".into()),
        proxy_port: needs_proxy(policy, &setup).then_some(PROXY_PORT),
        mark: "stockade.XXXXXX".into(),
        ..Surroundings::default()
    };
    Ok(profile(policy, &setup, &surroundings)?.to_string())
}

/// Refuses a policy that asks for what macOS cannot give.
pub fn profile(policy: &Policy, setup: &Setup, surroundings: &Surroundings) -> Result<Profile> {
    support::check(policy, setup)?;
    let mut profile = Profile::default();
    profile.line(include_str!("base.sb").trim_end());
    files::add(&mut profile, policy, surroundings)?;
    add_network(&mut profile, policy, surroundings.proxy_port);
    profile.heading("Processes. The supervisor knows the sandbox's by this name.");
    let mark = profile.parameter(&surroundings.mark);
    profile.line(format_args!("(allow mach-lookup (global-name {mark}))"));
    if policy.waives(Guarantee::Processes) {
        profile.line("(allow signal process-info* sysctl-read)");
    }
    profile.check_size()?;
    Ok(profile)
}

fn add_network(profile: &mut Profile, policy: &Policy, proxy_port: Option<u16>) {
    profile.heading("The network.");
    let is_open = policy.waives(Guarantee::Network);
    if is_open {
        profile.line(include_str!("host_network.sb").trim_end());
    }
    if is_open || proxy_port.is_some() {
        // Checks certificates for Apple's TLS, and for Go's.
        profile.line(r#"(allow mach-lookup (global-name "com.apple.trustd.agent"))"#);
    }
    // Outbound rules name the remote end: one for the local end would match every connection.
    let host_ports = policy.network.host_ports.iter().map(|(port, _)| port.get());
    for port in proxy_port.into_iter().chain(host_ports) {
        profile.line(format_args!(r#"(allow network-outbound (remote tcp "localhost:{port}"))"#));
    }
    for (port, _) in &policy.network.publish {
        profile.line(format_args!(
            r#"(allow network-bind network-inbound (local tcp "localhost:{port}"))"#
        ));
    }
}
