//! One rule of a seccomp filter.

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

    pub(crate) fn holds(&self, arguments: &[u64; 6]) -> bool {
        (arguments[usize::from(self.argument)] as u32 & self.mask == self.value) == self.equal
    }
}

/// What to do with some calls when all of some tests hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rule {
    /// Names, separated by spaces.
    pub calls: &'static str,
    pub when: &'static [Test],
    pub then: Action,
}

impl Rule {
    pub const fn deny(calls: &'static str, when: &'static [Test], errno: i32) -> Self {
        Self { calls, when, then: Action::Fail(errno) }
    }
}
