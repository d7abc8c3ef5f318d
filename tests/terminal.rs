//! Interactive programs behave as they do outside, driven through a real pty from a real shell.
#![cfg(target_os = "linux")]

mod common;

use common::{Host, STOCKADE, TIERS, World, eventually};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Child;

const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
const CTRL_Z: &str = "\x1a";
const PROMPT: &str = "outer> ";

/// A person at an interactive bash, in which `$RUN` is `stockade run`.
struct User {
    world: World,
    keyboard: File,
    shell: Child,
    unread: String,
}

impl User {
    fn on(host: Host) -> Self {
        let world = World::on(host);
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&keyboard).unwrap();
        let tty = || pty::ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        let mut bash = world.bare("bash");
        // Without line editing, the shell leaves the terminal's modes as it finds them.
        bash.args(["--norc", "--noediting", "-i"]).stdin(tty()).stdout(tty()).stderr(tty());
        bash.env("PS1", PROMPT).env("TERM", "xterm").env("RUN", format!("{STOCKADE} run"));
        common::locks::pretend(host, &mut bash);
        let take_terminal = || {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
        };
        #[allow(unsafe_code)]
        // SAFETY: two system calls, and no allocation.
        let shell = unsafe { bash.pre_exec(take_terminal) }.spawn().unwrap();
        let mut user = Self { world, keyboard, shell, unread: String::new() };
        user.resize(24, 80).sees(PROMPT);
        user
    }

    fn types(&mut self, keys: &str) -> &mut Self {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    fn enters(&mut self, line: &str) -> &mut Self {
        self.types(&format!("{line}\n"))
    }

    /// Waits for `text`, and returns what came before it.
    #[track_caller]
    fn reads_to(&mut self, text: &str) -> String {
        while !self.unread.contains(text) {
            let mut fds = [PollFd::new(&self.keyboard, PollFlags::IN)];
            let ready = poll(&mut fds, Some(&Timespec { tv_sec: 30, tv_nsec: 0 })).unwrap();
            assert!(ready > 0, "{:?}: no {text:?} in {:?}", self.world.host, self.unread);
            let mut bytes = [0; 4096];
            let length = self.keyboard.read(&mut bytes).unwrap();
            self.unread += &String::from_utf8_lossy(&bytes[..length]);
        }
        let (before, after) = self.unread.split_once(text).unwrap();
        let before = before.to_owned();
        self.unread = after.to_owned();
        before
    }

    #[track_caller]
    fn sees(&mut self, text: &str) -> &mut Self {
        self.reads_to(text);
        self
    }

    /// Runs a command line to its end, and returns its output.
    #[track_caller]
    fn runs(&mut self, line: &str) -> String {
        self.enters(line).sees("\r\n").reads_to(PROMPT)
    }

    #[track_caller]
    fn gets_status(&mut self, status: u8) {
        assert_eq!(self.sees(PROMPT).runs("echo $?"), format!("{status}\r\n"));
    }

    fn resize(&mut self, ws_row: u16, ws_col: u16) -> &mut Self {
        let size = Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
        termios::tcsetwinsize(&self.keyboard, size).unwrap();
        self
    }

    fn is_raw(&self) -> bool {
        !termios::tcgetattr(&self.keyboard).unwrap().local_modes.contains(LocalModes::ICANON)
    }
}

impl Drop for User {
    fn drop(&mut self) {
        // The shell's jobs are hung up when the terminal closes.
        let _ = self.shell.kill().and_then(|()| self.shell.wait());
    }
}

/// Says `ready`, and then answers each line. What it says differs from the echo of what is typed.
const PARROT: &str = "echo ready; while read line; do echo \"<$line>\"; done";

fn users() -> impl Iterator<Item = User> {
    TIERS.into_iter().map(User::on).inspect(|user| _ = user.world.file("parrot", PARROT))
}

#[test]
fn an_interactive_shell_has_job_control() {
    needs!("bash");
    for mut user in users() {
        let greeting = user.enters("$RUN --env PS1='inner''> ' -- bash --norc").reads_to("inner> ");
        assert!(!greeting.contains("bash:"), "{greeting}");
        user.enters("sh parrot").sees("ready").types(CTRL_Z).sees("Stopped").sees("inner> ");
        user.enters("fg").sees("sh parrot").enters("again").sees("<again>");
        user.types(CTRL_C).sees("inner> ").enters("echo status $?").sees("status 130");
        user.enters("exit 7").gets_status(7);
    }
}

#[test]
fn ctrl_c_arrives_once() {
    needs!("bash", "python3");
    // Signals are taken lowest first, so a second SIGINT would be counted before the SIGQUIT.
    let program = "from signal import *\n\
                   pthread_sigmask(SIG_BLOCK, [SIGINT, SIGQUIT]); print('ready', flush=True); count = 0\n\
                   while sigwait([SIGINT, SIGQUIT]) == SIGINT: count += 1; print('caught', flush=True)\n\
                   print(f'total {count}.')";
    for mut user in users() {
        user.world.file("count.py", program);
        for redirection in ["", "< /dev/null", "| (trap '' INT QUIT; cat)"] {
            user.enters(&format!("$RUN -- python3 count.py {redirection}")).sees("ready");
            user.types(CTRL_C).sees("caught").types("\x1c").sees("total ");
            assert_eq!(user.reads_to("."), "1");
            user.gets_status(0);
        }
    }
}

#[test]
fn ctrl_c_ends_the_command_and_the_loop_around_it() {
    needs!("bash");
    for mut user in users() {
        user.enters("$RUN -- sh parrot").sees("ready").types(CTRL_C).gets_status(130);
        for redirection in ["", "< /dev/null"] {
            let run = format!("$RUN -- sh -c 'echo ready; exec sleep 60' {redirection}");
            user.world.file("loop", format!("for n in 1 2; do {run}; echo went on; done"));
            let said = user.enters("bash loop").sees("ready").types(CTRL_C).reads_to(PROMPT);
            assert!(!said.contains("went on"), "{said}");
        }
    }
}

#[test]
fn ctrl_c_stops_a_script_while_stockade_waits_for_what_the_command_left() {
    needs!("bash");
    for mut user in users() {
        user.world.file("leave", "(while kill -0 $$; do :; done 2>&-; echo left; sleep 30) &");
        user.world.file("script", "$RUN -- sh leave; echo went on");
        user.enters("bash script").sees("left\r\n");
        eventually("stockade to give the keys back", || !user.is_raw());
        let said = user.types(CTRL_C).reads_to(PROMPT);
        assert!(!said.contains("went on"), "{said}");
    }
}

#[test]
fn ctrl_z_stops_the_run_and_fg_resumes_it() {
    needs!("bash");
    for mut user in users() {
        for line in
            ["$RUN -- sh parrot", "$RUN --timeout 10m -- sh parrot", "$RUN -- sh parrot | cat"]
        {
            user.enters(line).sees("ready").enters("before").sees("<before>");
            user.types(CTRL_Z).sees("Stopped").sees(PROMPT);
            assert_eq!(user.runs("echo outside"), "outside\r\n");
            user.enters("fg").sees("sh parrot");
            eventually("stockade to take the terminal", || user.is_raw());
            user.enters("after").sees("<after>").types(CTRL_D).gets_status(0);
        }
    }
}

#[test]
fn what_is_typed_ahead_is_left_for_the_shell() {
    needs!("bash");
    for mut user in users() {
        user.world.file("build", "echo ready; until [ -e done ]; do sleep 0.01; done; rm done");
        user.enters("$RUN -- sh build").sees("ready").types("echo $((6 * 7))\r");
        eventually("stockade to leave the keys", || !user.is_raw());
        user.types("echo $((7 * 8))\r").world.file("done", "");
        user.sees("42\r\n").sees("56\r\n");
    }
}

#[test]
fn what_is_typed_ahead_reaches_a_command_that_wants_it_later() {
    needs!("bash", "python3");
    for waiting in [
        "pass",
        "select.select([0], [], [])",
        "while not select.select([0], [], [], 0)[0]: time.sleep(0.01)",
        "while fcntl.ioctl(0, termios.FIONREAD, b'1234') == bytes(4): time.sleep(0.01)",
        "termios.tcsetattr(0, termios.TCSANOW, termios.tcgetattr(0))",
    ] {
        let program = format!(
            "import fcntl, os, select, sys, termios, time\nprint('ready')\n\
             while not os.path.exists('go'): time.sleep(0.01)\n{waiting}\n\
             print(sys.stdin.read().upper().encode())"
        );
        for mut user in users() {
            user.world.file("late.py", &program);
            user.enters("$RUN -- python3 late.py").sees("ready").types("one\r");
            eventually("stockade to leave the keys", || !user.is_raw());
            user.types("two\r").types(CTRL_D).sees("two").world.file("go", "");
            user.sees("b'ONE\\nTWO\\n'").gets_status(0);
        }
    }
}

#[test]
fn the_first_key_reaches_a_raw_program_as_it_was_typed() {
    needs!("bash", "python3");
    for (key, shown) in [("\r", "[13]"), (CTRL_C, "[3]"), (CTRL_Z, "[26]"), (CTRL_D, "[4]")] {
        for mut user in users() {
            let program =
                "import os, tty; tty.setraw(0); print('ready'); print(list(os.read(0, 9)))";
            user.world.file("raw.py", program);
            user.enters("$RUN -- python3 raw.py")
                .sees("ready")
                .types(key)
                .sees(shown)
                .gets_status(0);
        }
    }
}

#[test]
fn escape_sequences_draw_and_do_nothing_else() {
    needs!("bash");
    for mut user in users() {
        user.world.file("say", r"printf '\033[1ma\033]52;c;aGk=\007b\033[21tc'");
        for flags in ["", "--scrub"] {
            assert_eq!(user.runs(&format!("$RUN {flags} -- sh say")), "\x1b[1mabc");
        }
        assert_eq!(user.runs("$RUN --without processes -- sh say"), user.runs("sh say"));
        assert!(user.runs("sh say").contains("]52;"));
    }
}

#[test]
fn a_background_run_leaves_the_keys_to_the_shell() {
    needs!("bash");
    for mut user in users() {
        user.enters("set -b; $RUN -- sh parrot &").sees("Stopped");
        user.enters("echo $((6 * 7))").sees("42").enters("fg").sees("sh parrot");
        eventually("stockade to take the terminal", || user.is_raw());
        user.enters("mine").sees("<mine>").types(CTRL_D).gets_status(0);
    }
}

#[test]
fn the_size_follows_the_callers() {
    needs!("bash");
    for mut user in users() {
        user.world.file("size", "trap 'stty size; exit' WINCH; sleep 60 & stty size; wait");
        user.enters("$RUN -- sh size").sees("24 80").resize(50, 132).sees("50 132").sees(PROMPT);
    }
}

#[test]
fn the_python_repl_works() {
    needs!("bash", "python3");
    for mut user in users() {
        user.enters("$RUN -- python3 -q").sees(">>> ").enters("6 * 7").sees("42").sees(">>> ");
        user.enters("print('wait' + 'ing'); [__import__('time').sleep(0.1) for _ in range(600)]");
        user.sees("waiting").types(CTRL_C).sees("KeyboardInterrupt").sees(">>> ");
        user.enters("import getpass; print(getpass.getpass('pass' + 'word: ').upper())");
        let shown = user.sees("password: ").enters("hidden").reads_to("HIDDEN");
        assert!(!shown.contains("hidden") && !shown.contains("Warning"), "{shown}");
        user.sees(">>> ").enters("exit(3)").gets_status(3);
    }
}

#[test]
fn vim_edits_suspends_and_saves() {
    needs!("bash", "vim");
    for mut user in users() {
        user.world.file("note", "first\n");
        user.enters("$RUN -- vim note")
            .sees("first")
            .types("osecond\x1b:echo 6 * 7000\r")
            .sees("42000");
        user.types(CTRL_Z).sees("Stopped").sees(PROMPT).enters("fg").sees("second");
        user.types(":wq\r").gets_status(0);
        assert_eq!(user.world.read("note"), "first\nsecond\n");
    }
}

#[test]
fn pipelines_keep_the_terminal_for_the_streams_that_have_it() {
    needs!("bash");
    for mut user in users() {
        user.world
            .file("which", "for n in 0 1 2; do [ -t $n ] && printf t || printf p; done; echo");
        assert_eq!(user.runs("$RUN -- sh which"), "ttt\r\n");
        assert_eq!(user.runs("echo | $RUN -- sh which"), "ptt\r\n");
        assert_eq!(user.runs("$RUN -- sh which | $RUN -- cat"), "tpt\r\n");
        assert_eq!(user.runs("$RUN -- sh which 2> /dev/null"), "ttp\r\n");
    }
}

#[test]
fn a_pager_after_the_run_gets_the_keys() {
    needs!("bash");
    for mut user in users() {
        user.enters("$RUN -- yes | (read first; sh parrot < /dev/tty)").sees("ready");
        user.enters("mine").sees("<mine>").types(CTRL_D).gets_status(0);
    }
}

#[test]
fn the_callers_modes_come_back() {
    needs!("bash");
    for mut user in users() {
        // An interactive shell would put them back itself after some of these.
        let script = r#"stty erase ^H; before=$(stty -g)
            same() { [ "$(stty -g)" = "$before" ] && echo same; }
            [ "$($RUN -- stty -g)" = "$before" ] && echo same
            $RUN -- stty raw -echo; same
            $RUN -- sh -c 'stty raw; kill -KILL $$'; same
            $RUN --timeout 100ms -- sh -c 'stty raw; sleep 60' 2> /dev/null; same
            $RUN -- ./parrot 2> /dev/null; same"#;
        user.world.file("modes", script);
        assert_eq!(user.runs("sh modes"), "same\r\n".repeat(5));
    }
}

#[test]
fn no_output_is_lost_when_the_command_exits() {
    needs!("bash");
    for mut user in users() {
        let expected: String = (1..=20000).map(|number| format!("{number}\r\n")).collect();
        assert!(user.runs("$RUN -- seq 20000") == expected);
    }
}

#[test]
fn output_to_a_terminal_is_cut_at_the_limit() {
    needs!("bash");
    for mut user in users() {
        let shown =
            user.runs("$RUN --max-output 100 -- sh -c 'printf %0999d 0 | tr 0 @; sleep 20'");
        assert!(shown.matches('@').count() == 100 && shown.contains("output limit"), "{shown}");
    }
}

#[test]
fn the_command_cannot_reach_or_type_into_the_callers_terminal() {
    needs!("bash", "python3");
    for mut user in users() {
        let identity = "stat -L -c %d:%i /dev/stdin";
        assert_ne!(user.runs(&format!("$RUN -- {identity}")), user.runs(identity));
        let open = "sh -c 'echo reached > $0' $(tty)";
        // With namespaces that name is absent, or else is the private terminal's.
        let said = user.runs(&format!("$RUN -- {open} < /dev/null 2>&1 | cat"));
        assert!(said.contains("cannot create") || said.contains("/dev/pts/"), "{said}");
        assert_eq!(user.runs(open), "reached\r\n");
        user.world.file("push.py", "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSTI, b'#')");
        assert!(user.runs("$RUN -- python3 push.py").contains("Operation not permitted"));
        // Even where the call is allowed, it reaches only the private terminal.
        let lifted = user.runs("$RUN --allow-syscall ioctl -- python3 push.py");
        assert!(!lifted.contains("Operation not permitted"), "{lifted}");
        assert_eq!(user.runs("echo clean"), "clean\r\n");
    }
}

#[test]
fn closing_the_terminal_ends_the_run() {
    needs!("bash");
    for mut user in users() {
        let report = user.world.root.join("report");
        user.enters(&format!("$RUN --report {report:?} -- sh -c 'sh parrot; sleep 90'"))
            .sees("ready");
        user.keyboard = File::open("/dev/null").unwrap();
        eventually("the report", || user.world.read(&report).contains("signaled"));
    }
}
