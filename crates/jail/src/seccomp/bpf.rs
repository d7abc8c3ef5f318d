//! Compiling a [`Filter`] to classic BPF. A filter's length is launch time, so this is a binary
//! search over spans of numbers that are treated alike, and branches share their returns.

use super::{Action, Arch, Exception, Filter, NUMBERS, UNLISTED};
use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W,
    sock_filter,
};

const LOAD: u32 = BPF_LD | BPF_W | BPF_ABS;
/// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: u32 = 16;

fn op(code: u32, k: u32) -> sock_filter {
    jump(code, k, 0, 0)
}

fn jump(code: u32, k: u32, if_true: u8, if_false: u8) -> sock_filter {
    sock_filter { code: code as u16, jt: if_true, jf: if_false, k }
}

pub fn audit_arch(arch: Arch) -> u32 {
    match arch {
        Arch::X86_64 => 0xc000_003e,
        Arch::Aarch64 => 0xc000_00b7,
    }
}

/// Numbers from `first` up to the next span's.
struct Span<'a> {
    first: u32,
    exceptions: &'a [Exception],
    base: Action,
}

/// Where a branch leads.
#[derive(Clone, Copy)]
enum Target {
    Return(u32),
    /// An index into [`Compiler::reversed`].
    At(usize),
}

/// A branch can skip 255 instructions, and its other target may need one more in between.
const REACH: usize = 254;

struct Compiler {
    /// Send refusals to the supervisor, which notes and then gives them.
    notifies_refusals: bool,
    /// The program is written from its end, so that each target exists before the branch to it.
    reversed: Vec<sock_filter>,
    /// Each return's value and index.
    returns: Vec<(u32, usize)>,
}

pub fn compile(filter: &Filter, notifies_refusals: bool) -> Vec<sock_filter> {
    let mut spans = Vec::<Span>::new();
    let mut listed = filter.exceptions.iter().peekable();
    // The last span is unlisted and has no end, which takes in x32's numbers.
    for (first, &base) in (0..=NUMBERS).zip(filter.base.iter().chain([&UNLISTED])) {
        let exceptions = listed.next_if(|it| *it.0 == first).map_or(&[][..], |it| it.1);
        if spans.last().is_none_or(|last| last.base != base || last.exceptions != exceptions) {
            spans.push(Span { first, exceptions, base });
        }
    }
    let mut compiler = Compiler { notifies_refusals, reversed: Vec::new(), returns: Vec::new() };
    // There are at least two spans, so the search begins with what was written last.
    compiler.search(&spans);
    let native = compiler.write(op(LOAD, NUMBER));
    // The supervisor refuses another architecture's calls too, and says why the program has died.
    let has_listener = filter.exceptions.values().flatten().any(|it| it.then == Action::Notify);
    let foreign =
        Target::Return(return_value(if has_listener { Action::Notify } else { UNLISTED }));
    compiler.branch(BPF_JEQ, audit_arch(filter.arch), [native, foreign]);
    compiler.write(op(LOAD, ARCH));
    compiler.reversed.into_iter().rev().collect()
}

/// `program` as the kernel reads it.
pub fn bytes(program: &[sock_filter]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size_of_val(program));
    for instruction in program {
        bytes.extend(instruction.code.to_ne_bytes());
        bytes.extend([instruction.jt, instruction.jf]);
        bytes.extend(instruction.k.to_ne_bytes());
    }
    bytes
}

fn return_value(action: Action) -> u32 {
    match action {
        Action::Allow => libc::SECCOMP_RET_ALLOW,
        Action::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
        Action::Skip => libc::SECCOMP_RET_ERRNO,
        Action::Notify => libc::SECCOMP_RET_USER_NOTIF,
    }
}

impl Compiler {
    fn search(&mut self, spans: &[Span]) -> Target {
        if let [span] = spans {
            let base = self.outcome(span.base);
            return span
                .exceptions
                .iter()
                .rfold(base, |next, exception| self.exception(exception, next));
        }
        let (lower, upper) = spans.split_at(spans.len() / 2);
        let targets = [self.search(upper), self.search(lower)];
        self.branch(BPF_JGE, upper[0].first, targets)
    }

    fn exception(&mut self, exception: &Exception, otherwise: Target) -> Target {
        let mut next = self.outcome(exception.then);
        for tests in
            exception.when.chunk_by(|a, b| (a.argument, a.mask) == (b.argument, b.mask)).rev()
        {
            for test in tests.iter().rev() {
                let targets = if test.equal { [next, otherwise] } else { [otherwise, next] };
                next = self.branch(BPF_JEQ, test.value, targets);
            }
            if tests[0].mask != u32::MAX {
                self.write(op(BPF_ALU | BPF_AND, tests[0].mask));
            }
            next = self.write(op(LOAD, ARGUMENTS + 8 * u32::from(tests[0].argument)));
        }
        next
    }

    fn outcome(&self, action: Action) -> Target {
        let action = if self.notifies_refusals && matches!(action, Action::Fail(_)) {
            Action::Notify
        } else {
            action
        };
        Target::Return(return_value(action))
    }

    fn write(&mut self, instruction: sock_filter) -> Target {
        self.reversed.push(instruction);
        Target::At(self.reversed.len() - 1)
    }

    /// `targets` are for when the comparison holds, and for when it does not.
    fn branch(&mut self, comparison: u32, value: u32, targets: [Target; 2]) -> Target {
        let near = targets.map(|target| self.bring_near(target));
        let [if_true, if_false] = near.map(|at| self.skipped_to(at) as u8);
        self.write(jump(BPF_JMP | comparison, value, if_true, if_false))
    }

    /// How many instructions lie between the next one to be written and the one at `at`.
    fn skipped_to(&self, at: usize) -> usize {
        self.reversed.len() - 1 - at
    }

    /// The index of an instruction that is within reach and does what `target` does.
    fn bring_near(&mut self, target: Target) -> usize {
        let (known, stand_in) = match target {
            Target::At(at) => (Some(at), op(BPF_JMP | BPF_JA, self.skipped_to(at) as u32)),
            Target::Return(value) => {
                (self.returns.iter().rfind(|it| it.0 == value).map(|it| it.1), op(BPF_RET, value))
            }
        };
        known.filter(|&at| self.skipped_to(at) <= REACH).unwrap_or_else(|| {
            if let Target::Return(value) = target {
                self.returns.push((value, self.reversed.len()));
            }
            self.reversed.push(stand_in);
            self.reversed.len() - 1
        })
    }
}

#[cfg(test)]
mod tests;
