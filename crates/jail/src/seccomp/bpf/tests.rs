use super::*;
use crate::seccomp::allow_list::{ALLOWED, INIT_NEEDS, METADATA, NARROWED};
use crate::seccomp::{Rule, Test};
use crate::spec::Seccomp;
use seccompiler::{SeccompAction, SeccompFilter, TargetArch};

const ARCHES: [Arch; 2] = [Arch::X86_64, Arch::Aarch64];
/// Every shape of rule: with no test, with tests of one argument and of several, and overlapping.
const RULES: &[Rule] = &[
    Rule { calls: METADATA, when: &[], then: Action::Notify },
    Rule { calls: "socket", when: &[Test::is(0, 1).not()], then: Action::Notify },
    Rule { calls: "open openat", when: &[Test::has_any(1, 0o1103)], then: Action::Notify },
    Rule { calls: "prctl", when: &[Test::is(0, 4)], then: Action::Skip },
    Rule::deny("socket socketpair", &[Test::is(0, 2), Test::masked(1, 15, 1).not()], libc::EACCES),
    Rule::deny("ioctl", &[Test::masked(1, 1 << 30, 1 << 30), Test::masked(1, 0xff00, 0x6600)], 1),
    Rule::deny("chmod fchmod open", &[Test::has_any(2, 0o4000), Test::has_any(1, 0o100)], 1),
    Rule::deny("io_uring_setup openat2", &[], libc::ENOSYS),
];

/// Runs `program` as the kernel would.
fn run(program: &[sock_filter], arch: u32, number: u32, arguments: &[u64; 6]) -> u32 {
    let mut data = vec![number, arch, 0, 0];
    data.extend(arguments.iter().flat_map(|&it| [it as u32, (it >> 32) as u32]));
    let (mut at, mut register) = (0, 0);
    loop {
        let sock_filter { code, jt, jf, k } = program[at];
        let branch = |taken| usize::from(if taken { jt } else { jf });
        at += 1;
        match u32::from(code) {
            LOAD => register = data[k as usize / 4],
            BPF_RET => return k,
            code if code == BPF_ALU | BPF_AND => register &= k,
            code if code == BPF_JMP | BPF_JA => at += k as usize,
            code if code == BPF_JMP | BPF_JEQ => at += branch(register == k),
            code if code == BPF_JMP | BPF_JGE => at += branch(register >= k),
            code => panic!("unknown instruction {code:#x}"),
        }
    }
}

fn filter(arch: Arch, rules: &[Rule]) -> Filter {
    Filter::for_sandbox(arch, &Seccomp { rules: rules.into(), ..Seccomp::default() })
}

#[test]
fn the_program_agrees_with_the_table_for_every_number() {
    let mut random = fastrand::Rng::with_seed(1);
    for (arch, rules) in ARCHES.into_iter().flat_map(|it| [(it, &[][..]), (it, RULES)]) {
        let filter = filter(arch, rules);
        let program = compile(&filter, false);
        for number in 0..2 * NUMBERS {
            let exceptions = filter.exceptions.get(&number).into_iter().flatten();
            let mut telling = vec![0];
            telling.extend(exceptions.flat_map(|it| it.when).flat_map(|it| [it.value, it.mask]));
            for _ in 0..if telling.len() > 1 { 2000 } else { 1 } {
                // The high half is noise: a filter that read it could be fooled by it.
                let arguments = [(); 6]
                    .map(|()| u64::from(*random.choice(&telling).unwrap()) | random.u64(..) << 32);
                let expected = return_value(filter.decide(number, &arguments));
                assert_eq!(
                    run(&program, audit_arch(arch), number, &arguments),
                    expected,
                    "{arch:?} {number}"
                );
            }
        }
    }
}

#[test]
fn branches_reach_their_targets_in_a_long_program() {
    let mut random = fastrand::Rng::with_seed(2);
    let actions = [Action::Allow, Action::Notify, UNLISTED, Action::Fail(1), Action::Fail(2)];
    for changed in (300..NUMBERS as usize).step_by(13) {
        let mut filter = filter(Arch::NATIVE, RULES);
        filter.base[..changed].fill_with(|| random.choice(actions).unwrap());
        let program = compile(&filter, false);
        assert!(program.len() > 255);
        for number in 0..=NUMBERS {
            let got = run(&program, audit_arch(Arch::NATIVE), number, &[0; 6]);
            assert_eq!(got, return_value(filter.decide(number, &[0; 6])), "{changed} {number}");
        }
    }
}

#[test]
fn foreign_abis_get_nothing_even_with_the_allow_list_waived() {
    const X32: u32 = 0x4000_0000;
    const I386_AND_ARM: [u32; 2] = [0x4000_0003, 0x4000_0028];
    for (arch, allow_list) in ARCHES.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let spec = Seccomp { waives_allow_list: !allow_list, ..Seccomp::default() };
        let filter = Filter::for_sandbox(arch, &spec);
        let program = compile(&filter, false);
        for number in 0..NUMBERS {
            let other = ARCHES.into_iter().filter(|&it| it != arch).map(audit_arch);
            let foreign = other.chain(I386_AND_ARM).map(|abi| (abi, number));
            for (abi, number) in
                foreign.chain([X32 | number, !number].map(|it| (audit_arch(arch), it)))
            {
                assert_eq!(run(&program, abi, number, &[0; 6]), return_value(UNLISTED));
            }
        }
    }
}

#[test]
fn seccompiler_allows_the_same_numbers() {
    for (arch, target) in ARCHES.into_iter().zip([TargetArch::x86_64, TargetArch::aarch64]) {
        let names = ALLOWED.iter().flat_map(|(_, names)| names.split(' '));
        let rules =
            names.filter_map(|name| arch.number(name)).map(|it| (it.into(), vec![])).collect();
        let oracle =
            SeccompFilter::new(rules, SeccompAction::Errno(38), SeccompAction::Allow, target);
        let oracle: seccompiler::BpfProgram = oracle.unwrap().try_into().unwrap();
        let oracle: Vec<_> =
            oracle.iter().map(|it| jump(it.code.into(), it.k, it.jt, it.jf)).collect();
        let ours = compile(&filter(arch, &[][..]), false);
        assert!(ours.len() * 5 < oracle.len());
        let harmless = [libc::AF_UNIX as u64, 0, 0, 0, 0, 0];
        for number in 0..NUMBERS {
            let abi = audit_arch(arch);
            assert_eq!(
                run(&ours, abi, number, &harmless),
                run(&oracle, abi, number, &harmless),
                "{number}"
            );
        }
    }
}

#[test]
fn every_name_in_the_tables_is_a_system_call() {
    let exceptions = NARROWED.iter().map(|it| &it.1);
    let lists =
        ALLOWED.iter().map(|it| it.1).chain(exceptions.map(|it| it.calls)).chain([INIT_NEEDS]);
    for name in lists.flat_map(|names| names.split(' ')) {
        assert!(Arch::X86_64.number(name).is_some(), "{name:?}");
    }
    for name in "newfstatat sync_file_range renameat fadvise64 getrlimit fstat".split(' ') {
        assert!(Arch::Aarch64.number(name).is_some(), "{name:?}");
    }
}

#[test]
fn allowing_a_call_does_not_lift_a_rule() {
    let allow = Arch::X86_64.numbers("io_uring_setup socket").collect();
    let spec = Seccomp { allow, rules: RULES.into(), ..Seccomp::default() };
    let filter = Filter::for_sandbox(Arch::X86_64, &spec);
    let decide = |name, arguments| filter.decide(Arch::X86_64.number(name).unwrap(), &arguments);
    assert_eq!(decide("io_uring_setup", [0; 6]), UNLISTED);
    assert_eq!(decide("socket", [2, 2, 0, 0, 0, 0]), Action::Fail(libc::EACCES));
}
