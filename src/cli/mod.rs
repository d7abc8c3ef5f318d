//! The command line: arguments and printing, and nothing else.

mod changes;
mod descriptors;
mod git;
mod inspect;
mod kept;
mod learn;
mod policy_flags;
mod print;
mod project;
mod run;
mod suites;

use crate::platform::Prefork;
use clap::{CommandFactory, Parser};
use std::ffi::OsString;
use std::process::ExitCode;
use stockade_policy::error::Result;
use stockade_policy::{installed, names};

const EXAMPLES: &str = "\
Examples:
  stockade init                          set up this project, once
  stockade run -- python3 script.py      the directory is writable; no network, no home
  stockade run --explain -- make         say what was refused, and how to allow it
  stockade check -p strict               show what a policy comes to
  stockade verify                        watch the walls deny, on this host";

/// Run a command that you do not trust behind walls that the kernel enforces
#[derive(Parser)]
#[command(name = "stockade", version, after_help = EXAMPLES, max_term_width = 100, defer = true)]
enum Cli {
    /// Run a program in a sandbox
    Run(run::RunArgs),
    /// Look at the project, propose a stockade.toml, and write and trust it
    Init(project::Init),
    /// Approve this project's stockade.toml, as it is now
    Trust {
        /// Take the approval back
        #[arg(long)]
        revoke: bool,
    },
    /// List, find or clear the homes that are kept between runs
    #[command(subcommand)]
    Home(kept::Home),
    /// List the files that runs have left in scratch, which are kept for a week
    Leftovers {
        /// Delete them all
        #[arg(long)]
        clear: bool,
    },
    /// Validate a policy and print what it resolves to
    Check(inspect::Check),
    /// Say whether a policy allows something, and by which rule
    Why(inspect::Why),
    /// Run a program confined, and write the profile that it needs
    Learn(learn::Learn),
    /// Watch a policy deny, on this host
    Verify(suites::Verify),
    /// Run your own suites of cases that must be denied or must work
    Test(suites::Test),
    /// Review what a staged run wrote, then apply or discard it
    #[command(subcommand)]
    Changes(changes::Changes),
    /// Get back the history that a run has rewritten or deleted
    #[command(subcommand)]
    Git(git::Git),
    /// Run commands for a broker, over JSON-RPC on standard input and output
    Serve(crate::serve::Options),
    /// Find out what this host can enforce, and how to fix each gap
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a profile fragment that pins programs to their digests
    Pin {
        #[arg(value_name = "PROGRAM", required = true)]
        programs: Vec<OsString>,
    },
    /// List the profiles that can be named, or print one
    Profiles {
        name: Option<String>,
        /// Print the built-in lists: what is masked, held, shown of the host's tools, and taken for a cache
        #[arg(long, conflicts_with = "name")]
        names: bool,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, in roff
    Man,
    /// Try one action and print how it ended, as `verify` and `test` do inside a sandbox
    #[command(hide = true)]
    Probe {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        words: Vec<String>,
    },
}

impl Cli {
    fn main(self, prefork: Option<Prefork>) -> Result<u8> {
        match self {
            Self::Run(run) => run.main(prefork),
            Self::Init(init) => init.main(),
            Self::Trust { revoke } => project::trust(revoke),
            Self::Home(home) => home.main(),
            Self::Leftovers { clear } => kept::leftovers(clear),
            Self::Check(check) => check.main(),
            Self::Why(why) => why.main(),
            Self::Learn(learn) => learn.main(),
            Self::Verify(verify) => verify.main(),
            Self::Test(test) => test.main(),
            Self::Changes(changes) => changes.main(),
            Self::Git(git) => git.main(),
            Self::Serve(options) => crate::serve::serve(options).map(|()| 0),
            Self::Doctor { json } => inspect::doctor(json),
            Self::Probe { words } => Ok((!crate::suite::probe::main(&words)).into()),
            Self::Pin { programs } => inspect::pin(&programs),
            Self::Profiles { names: true, .. } => {
                let lists =
                    [names::TEXT, installed::TEXT, installed::public::TEXT, names::SCRATCH_TEXT];
                generated(|text| text.extend(lists.join("\n").bytes()))
            }
            Self::Profiles { name, .. } => inspect::profiles(name.as_deref()),
            Self::Completions { shell } => generated(|text| {
                clap_complete::generate(shell, &mut Self::command(), "stockade", text)
            }),
            Self::Man => generated(|text| {
                let _ = manual(text);
            }),
        }
    }
}

fn generated(generate: impl FnOnce(&mut Vec<u8>)) -> Result<u8> {
    let mut text = Vec::new();
    generate(&mut text);
    print::line(String::from_utf8_lossy(&text).trim_end());
    Ok(0)
}

/// One page, with a section for each subcommand.
fn manual(text: &mut Vec<u8>) -> std::io::Result<()> {
    let mut all = Cli::command().disable_help_subcommand(true);
    all.build();
    let page = clap_mangen::Man::new(all.clone());
    page.render_title(text)?;
    page.render_name_section(text)?;
    page.render_synopsis_section(text)?;
    for command in all.get_subcommands_mut().filter(|command| !command.is_hide_set()) {
        let help = command.render_long_help().to_string().replace('\\', "\\e").replace('-', "\\-");
        let lines: Vec<_> = help.lines().map(|line| format!("\\&{line}")).collect();
        text.extend(
            format!(".SH {}\n.nf\n{}\n.fi\n", command.get_name().to_uppercase(), lines.join("\n"))
                .bytes(),
        );
    }
    Ok(())
}

pub fn main() -> ExitCode {
    // Before all else: there is least to copy now, and most to do meanwhile.
    let prefork = std::env::args_os()
        .nth(1)
        .filter(|it| it == "run")
        .map(|_| Prefork::one(&crate::sys::variables_in_memory()));
    let status = match Cli::try_parse() {
        Ok(cli) => cli.main(prefork).unwrap_or_else(|error| {
            print::tell(print::BAD, &error);
            error.kind.exit_status()
        }),
        Err(usage) => {
            let _ = usage.print();
            if usage.use_stderr() { 125 } else { 0 }
        }
    };
    status.into()
}
