//! `stockade init` and `stockade trust`.

use super::policy_flags::project_around;
use super::print::{self, GOOD, confirm, plain, tell};
use crate::caller::make_own_directory;
use std::io::{IsTerminal, Write};
use std::path::Path;
use stockade_policy::Caller;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::profile::project::{PROJECT_PROFILE, approval_file, approval_of};
use stockade_policy::text::quoted;

#[derive(clap::Args)]
pub struct Init {
    /// Write it without asking. It asks only on a terminal
    #[arg(short, long)]
    yes: bool,
    /// Only print it
    #[arg(long, conflicts_with = "yes")]
    print: bool,
}

impl Init {
    pub fn main(self) -> Result<u8> {
        let caller = crate::caller::current(None)?;
        let root = project_around(&caller, None).root;
        // It refuses a home, and any other directory that no run would be given.
        let _ = crate::Sandbox::new().current_dir(&root).check()?;
        let file = root.join(PROJECT_PROFILE);
        if file.symlink_metadata().is_ok() && !self.print {
            return Err(ErrorKind::Usage.because(format!(
                "{} exists; read it and run `stockade trust`, or see what would be written with --print",
                quoted(&file)
            )));
        }
        let text = crate::init::propose(&caller, &root);
        print::line(plain(text.trim_end()));
        if self.print {
            return Ok(0);
        }
        if !self.yes
            && std::io::stdin().is_terminal()
            && !confirm(format_args!("write and trust {}?", quoted(&file)), None)
        {
            return Ok(1);
        }
        let written =
            std::fs::File::create_new(&file).and_then(|mut it| it.write_all(text.as_bytes()));
        written.or_refuse(ErrorKind::Usage, format_args!("cannot write {}", quoted(&file)))?;
        approve(&caller, &file)
    }
}

fn approve(caller: &Caller, file: &Path) -> Result<u8> {
    #[cfg(target_os = "linux")]
    if crate::sys::is_inside_stockade() {
        return Err(ErrorKind::Usage
            .because("a run cannot approve a profile")
            .with_fix("run `stockade trust` outside the sandbox"));
    }
    let (approval, _) = approval_of(file)?;
    let record = approval_file(&caller.state, file);
    let written = make_own_directory(record.parent().unwrap_or(&record))
        .and_then(|()| std::fs::write(&record, approval));
    written.or_refuse(ErrorKind::Setup, format_args!("cannot write {}", quoted(&record)))?;
    tell(GOOD, format_args!("{} is trusted, for as long as it stays as it is", quoted(file)));
    Ok(0)
}

pub fn trust(revokes: bool) -> Result<u8> {
    let caller = Caller::current(None)?;
    let project = project_around(&caller, None);
    let approved = project.profile.is_some().then(|| project.root.join(PROJECT_PROFILE));
    let nearest = project.ignored.first().cloned();
    let file = if revokes { approved.or(nearest) } else { nearest.or(approved) };
    let file = file.ok_or_else(|| {
        ErrorKind::Usage
            .because(format!("this project has no {PROJECT_PROFILE}; `stockade init` proposes one"))
    })?;
    if !revokes {
        for (index, (path, text)) in approval_of(&file)?.1.files().enumerate() {
            if index > 0 {
                print::line(format_args!("\n# It extends {}:", quoted(path)));
            }
            print::line(plain(text.replace("\r\n", "\n").trim_end()));
        }
        return approve(&caller, &file);
    }
    match std::fs::remove_file(approval_file(&caller.state, &file)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
        removed => removed.or_refuse(ErrorKind::Setup, "cannot remove the approval")?,
    }
    tell(GOOD, format_args!("{} is not trusted", quoted(file)));
    Ok(0)
}
