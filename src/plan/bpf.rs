//! Compiling a [`Filter`] to classic BPF. A filter's length is launch time, so this is a binary
//! search over runs of numbers that are treated alike.

use super::filter::{Action, Arch, Clause, Filter, NUMBERS, UNLISTED};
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

/// Numbers from `first` up to the next run's.
struct Run<'a> {
    first: u32,
    exceptions: &'a [&'static Clause],
    base: Action,
}

struct Compiler {
    /// Send refusals to the supervisor, which notes and then gives them.
    explain: bool,
    program: Vec<sock_filter>,
}

pub fn compile(filter: &Filter, explain: bool) -> Vec<sock_filter> {
    let mut runs: Vec<Run> = Vec::new();
    // The last run is unlisted and has no end, which takes in x32's numbers.
    for (first, &base) in (0..=NUMBERS).zip(filter.base.iter().chain([&UNLISTED])) {
        let exceptions = filter.exceptions.get(&first).map_or(&[][..], Vec::as_slice);
        if runs.last().is_none_or(|last| last.base != base || last.exceptions != exceptions) {
            runs.push(Run { first, exceptions, base });
        }
    }
    let program = vec![
        op(LOAD, ARCH),
        jump(BPF_JMP | BPF_JEQ, audit_arch(filter.arch), 1, 0),
        op(BPF_RET, return_value(UNLISTED)),
        op(LOAD, NUMBER),
    ];
    let mut compiler = Compiler { explain, program };
    compiler.search(&runs);
    compiler.program
}

/// `program` as the kernel reads it.
pub fn bytes(program: &[sock_filter]) -> Vec<u8> {
    let encode = |&sock_filter { code, jt, jf, k }| {
        let ([a, b], [c, d, e, f]) = (u16::to_ne_bytes(code), u32::to_ne_bytes(k));
        [a, b, jt, jf, c, d, e, f]
    };
    program.iter().map(encode).collect::<Vec<_>>().into_flattened()
}

fn return_value(action: Action) -> u32 {
    match action {
        Action::Allow => libc::SECCOMP_RET_ALLOW,
        Action::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
        Action::Notify => libc::SECCOMP_RET_USER_NOTIF,
    }
}

impl Compiler {
    fn search(&mut self, runs: &[Run]) {
        if let [run] = runs {
            run.exceptions.iter().for_each(|clause| self.clause(clause));
            return self.finish(run.base);
        }
        let (lower, upper) = runs.split_at(runs.len() / 2);
        let at = self.program.len();
        self.program.push(jump(BPF_JMP | BPF_JGE, upper[0].first, 0, 0));
        self.search(lower);
        let distance = self.program.len() - at - 1;
        match u8::try_from(distance) {
            Ok(near) => self.program[at].jt = near,
            Err(_) => {
                self.program[at].jf = 1;
                self.program.insert(at + 1, op(BPF_JMP | BPF_JA, distance as u32));
            }
        }
        self.search(upper);
    }

    fn clause(&mut self, clause: &Clause) {
        let mut exits = Vec::new();
        let mut loaded = None;
        for test in clause.when {
            if loaded.replace((test.argument, test.mask)) != Some((test.argument, test.mask)) {
                self.program.push(op(LOAD, ARGUMENTS + 8 * u32::from(test.argument)));
                if test.mask != u32::MAX {
                    self.program.push(op(BPF_ALU | BPF_AND, test.mask));
                }
            }
            exits.push((self.program.len(), test.equal));
            self.program.push(op(BPF_JMP | BPF_JEQ, test.value));
        }
        self.finish(clause.then);
        for (at, equal) in exits {
            let past = (self.program.len() - at - 1) as u8;
            *if equal { &mut self.program[at].jf } else { &mut self.program[at].jt } = past;
        }
    }

    fn finish(&mut self, action: Action) {
        let action = if self.explain && action != Action::Allow { Action::Notify } else { action };
        self.program.push(op(BPF_RET, return_value(action)));
    }
}

#[cfg(test)]
mod tests;
