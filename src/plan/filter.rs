//! What happens to each system call: the allow-list, a profile's changes, and the traps.

use super::syscalls::{ALLOWED, INIT_NEEDS, NARROWED};
use crate::error::{ErrorKind, Result};
use crate::policy::Syscalls;
use crate::profile::Origin;
use crate::text::nearest;
use ::syscalls::{aarch64, x86_64};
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

    pub fn name(self, number: u32) -> Option<&'static str> {
        match self {
            Self::X86_64 => x86_64::Sysno::new(number as usize).map(|call| call.name()),
            Self::Aarch64 => aarch64::Sysno::new(number as usize).map(|call| {
                if call == aarch64::Sysno::fstatat { "newfstatat" } else { call.name() }
            }),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Allow,
    Fail(i32),
    /// Return success without making the call.
    Skip,
    /// Ask the supervisor.
    Notify,
}

/// A comparison of the low 32 bits of an argument. The kernel reads no more of any that is tested.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Test {
    pub argument: u8,
    pub mask: u32,
    pub value: u32,
    pub equal: bool,
}

impl Test {
    pub const fn masked(argument: u8, mask: i32, value: i32) -> Self {
        Self { argument, mask: mask as u32, value: value as u32, equal: true }
    }

    pub const fn is(argument: u8, value: i32) -> Self {
        Self::masked(argument, -1, value)
    }

    pub const fn has_any(argument: u8, bits: i32) -> Self {
        Self::masked(argument, bits, 0).not()
    }

    pub const fn not(self) -> Self {
        Self { equal: !self.equal, ..self }
    }

    fn holds(&self, arguments: &[u64; 6]) -> bool {
        (arguments[usize::from(self.argument)] as u32 & self.mask == self.value) == self.equal
    }
}

/// What to do with some calls when all of some tests hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Clause {
    /// Names, separated by spaces.
    pub calls: &'static str,
    pub when: &'static [Test],
    pub then: Action,
}

pub const UNLISTED: Action = Action::Fail(libc::ENOSYS);
pub const DENIED: Action = Action::Fail(libc::EPERM);
/// Past every number that a kernel has given out.
pub const NUMBERS: u32 = 1024;

#[derive(Debug, Clone)]
pub struct Filter {
    pub arch: Arch,
    /// By number: what happens when no exception applies.
    pub base: Vec<Action>,
    /// By number: the first whose tests hold decides.
    pub exceptions: BTreeMap<u32, Vec<&'static Clause>>,
}

impl Filter {
    fn uniform(arch: Arch, action: Action) -> Self {
        Self { arch, base: vec![action; NUMBERS as usize], exceptions: BTreeMap::new() }
    }

    /// The filter for the whole sandbox, and a further one for the command if it is denied
    /// something that init needs. Without `allow_list`, only `guards` apply.
    pub fn new(
        arch: Arch,
        profile: &Syscalls,
        allow_list: bool,
        guards: impl Iterator<Item = &'static Clause>,
    ) -> Result<(Self, Option<Self>)> {
        let numbers =
            |names: &'static str| names.split(' ').filter_map(move |name| arch.number(name));
        let mut filter = Self::uniform(arch, if allow_list { UNLISTED } else { Action::Allow });
        // Looking the names up is a quarter of the time to plan a sandbox.
        static LISTED: [OnceLock<Vec<u32>>; 2] = [const { OnceLock::new() }; 2];
        let listed = || ALLOWED.iter().flat_map(|(_, names)| numbers(names)).collect();
        for &number in LISTED[arch as usize].get_or_init(listed) {
            filter.base[number as usize] = Action::Allow;
        }
        let mut added = Vec::new();
        for (name, origin) in &profile.allow {
            added.extend(look_up(arch, name, origin)?);
        }
        added.iter().for_each(|&number| filter.base[number as usize] = Action::Allow);

        let narrowed = NARROWED.iter().filter(|_| allow_list).map(|(_, clause)| (clause, true));
        for (clause, can_be_lifted) in narrowed.chain(guards.map(|clause| (clause, false))) {
            for number in numbers(clause.calls).filter(|it| !(can_be_lifted && added.contains(it)))
            {
                let exceptions = filter.exceptions.entry(number).or_default();
                // A refusal comes before any trap.
                let traps = exceptions
                    .iter()
                    .position(|it| it.then == Action::Notify && clause.then != Action::Notify);
                exceptions.insert(traps.unwrap_or(exceptions.len()), clause);
            }
        }

        let mut for_command = None;
        for (name, origin) in profile.deny.iter().filter(|_| allow_list) {
            let Some(number) = look_up(arch, name, origin)? else { continue };
            if numbers(INIT_NEEDS).any(|needed| needed == number) {
                for_command.get_or_insert_with(|| Self::uniform(arch, Action::Allow)).base
                    [number as usize] = DENIED;
            } else {
                filter.base[number as usize] = DENIED;
            }
        }
        filter.exceptions.retain(|&number, _| filter.base[number as usize] == Action::Allow);
        Ok((filter, for_command))
    }

    pub fn decide(&self, number: u32, arguments: &[u64; 6]) -> Action {
        let mut exceptions = self.exceptions.get(&number).into_iter().flatten();
        match exceptions.find(|clause| clause.when.iter().all(|test| test.holds(arguments))) {
            Some(clause) => clause.then,
            None => self.base.get(number as usize).copied().unwrap_or(UNLISTED),
        }
    }
}

/// The number of `name`, or nothing if only the other architecture has that call.
fn look_up(arch: Arch, name: &str, origin: &Origin) -> Result<Option<u32>> {
    if Arch::X86_64.number(name).or(Arch::Aarch64.number(name)).is_none() {
        let meant =
            nearest(name, (0..NUMBERS).filter_map(|number| arch.name(number))).unwrap_or_default();
        return Err(ErrorKind::Profile
            .because(format!("{origin}: no such system call; did you mean `{meant}`?")));
    }
    Ok(arch.number(name))
}
