//! What happens to each system call: the allow-list, and a spec's changes and rules.

pub mod allow_list;
pub(crate) mod bpf;

pub use crate::spec::{Action, Rule, Test};
pub use bpf::audit_arch;

use crate::spec::Seccomp;
use ::syscalls::{aarch64, x86_64};
use allow_list::{ALLOWED, INIT_NEEDS, NARROWED};
use std::collections::BTreeMap;
use std::sync::OnceLock;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    pub const NATIVE: Self =
        if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    pub fn number(self, name: &str) -> Option<u32> {
        let number = match self {
            Self::X86_64 => name.parse::<x86_64::Sysno>().ok()?.id(),
            Self::Aarch64 if name == "newfstatat" => aarch64::Sysno::fstatat.id(),
            Self::Aarch64 if name == "sync_file_range" => 84,
            Self::Aarch64 => name.parse::<aarch64::Sysno>().ok()?.id(),
        };
        Some(number as u32)
    }

    /// The numbers of `names`, which are separated by spaces. What this one lacks is skipped.
    pub fn numbers(self, names: &str) -> impl Iterator<Item = u32> {
        names.split(' ').filter_map(move |name| self.number(name))
    }

    pub fn name(self, number: u32) -> Option<&'static str> {
        match self {
            Self::X86_64 => x86_64::Sysno::new(number as usize).map(|call| call.name()),
            Self::Aarch64 => aarch64::Sysno::new(number as usize).map(|call| {
                if call == aarch64::Sysno::fstatat { "newfstatat" } else { call.name() }
            }),
        }
    }
}

/// A rule, for one call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Exception {
    when: &'static [Test],
    then: Action,
}

pub const UNLISTED: Action = Action::Fail(libc::ENOSYS);
pub const DENIED: Action = Action::Fail(libc::EPERM);
/// Past every number that a kernel has given out.
pub const NUMBERS: u32 = 1024;

impl Seccomp {
    pub fn needs_listener(&self) -> bool {
        self.notifies_refusals || self.rules.iter().any(|rule| rule.then == Action::Notify)
    }

    fn denied(&self) -> &[u32] {
        if self.waives_allow_list { &[] } else { &self.deny }
    }
}

#[derive(Debug, Clone)]
pub struct Filter {
    arch: Arch,
    /// By number: what happens when no exception applies.
    base: Vec<Action>,
    /// By number: the first whose tests hold decides.
    exceptions: BTreeMap<u32, Vec<Exception>>,
}

impl Filter {
    fn uniform(arch: Arch, action: Action) -> Self {
        Self { arch, base: vec![action; NUMBERS as usize], exceptions: BTreeMap::new() }
    }

    /// The filter for init and all that it starts.
    pub fn for_sandbox(arch: Arch, spec: &Seccomp) -> Self {
        let default = if spec.waives_allow_list { Action::Allow } else { UNLISTED };
        let mut filter = Self::uniform(arch, default);
        for &number in listed(arch).iter().chain(&spec.allow) {
            filter.base[number as usize] = Action::Allow;
        }
        if !spec.waives_allow_list {
            for (_reason, rule) in NARROWED {
                filter.add(rule, &spec.allow);
            }
        }
        for rule in &spec.rules {
            filter.add(rule, &[]);
        }
        for &number in spec.denied() {
            if !init_needs(arch, number) {
                filter.base[number as usize] = DENIED;
            }
        }
        filter.exceptions.retain(|&number, _| filter.base[number as usize] == Action::Allow);
        filter
    }

    /// A further filter for the commands, if they are denied something that init needs.
    pub fn for_command(arch: Arch, spec: &Seccomp) -> Option<Self> {
        let mut filter = None;
        for &number in spec.denied() {
            if init_needs(arch, number) {
                let filter = filter.get_or_insert_with(|| Self::uniform(arch, Action::Allow));
                filter.base[number as usize] = DENIED;
            }
        }
        filter
    }

    fn add(&mut self, rule: &Rule, except: &[u32]) {
        let exception = Exception { when: rule.when, then: rule.then };
        for number in self.arch.numbers(rule.calls).filter(|number| !except.contains(number)) {
            let exceptions = self.exceptions.entry(number).or_default();
            // What the kernel decides by itself comes before all that goes to the supervisor.
            let first_notify = exceptions.iter().position(|it| it.then == Action::Notify);
            match first_notify {
                Some(at) if rule.then != Action::Notify => exceptions.insert(at, exception),
                _ => exceptions.push(exception),
            }
        }
    }

    pub fn decide(&self, number: u32, arguments: &[u64; 6]) -> Action {
        let mut exceptions = self.exceptions.get(&number).into_iter().flatten();
        match exceptions.find(|it| it.when.iter().all(|test| test.holds(arguments))) {
            Some(exception) => exception.then,
            None => self.base.get(number as usize).copied().unwrap_or(UNLISTED),
        }
    }

    /// Whether the call is refused only because nothing allows it.
    pub fn is_unlisted(&self, number: u32) -> bool {
        self.base.get(number as usize).is_none_or(|&action| action == UNLISTED)
    }
}

/// The numbers of the allow-list. Looking them up is a quarter of the time to plan a sandbox.
fn listed(arch: Arch) -> &'static [u32] {
    static LISTED: [OnceLock<Vec<u32>>; 2] = [const { OnceLock::new() }; 2];
    let look_up = || ALLOWED.iter().flat_map(|(_reason, names)| arch.numbers(names)).collect();
    LISTED[arch as usize].get_or_init(look_up)
}

fn init_needs(arch: Arch, number: u32) -> bool {
    arch.numbers(INIT_NEEDS).any(|needed| needed == number)
}
