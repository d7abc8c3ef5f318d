//! The descriptors that the command line, or the build tool that started stockade, means to pass.

use crate::Command;
use crate::supervise::Intent;
use crate::sys::duplicate_given;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use stockade_policy::error::{Context, ErrorKind, Result};

/// What a shell puts in the place of `<(command)`.
const DIRECTORIES: [&str; 2] = ["/dev/fd/", "/proc/self/fd/"];
const JOBSERVER_VARIABLES: [&str; 2] = ["MAKEFLAGS", "CARGO_MAKEFLAGS"];
const JOBSERVER_OPTIONS: [&str; 2] = ["--jobserver-auth=", "--jobserver-fds="];

pub fn keep(command: &mut Command, numbers: &[i32]) -> Result<()> {
    for &number in numbers {
        let fd = duplicate_given(number).map_err(std::io::Error::from);
        command
            .keep_fd(number, fd.or_refuse(ErrorKind::Usage, format_args!("--keep-fd {number}"))?);
    }
    Ok(())
}

/// Passes those that an argument names, alone or as an option's value.
pub fn keep_named(command: &mut Command, arguments: &[OsString]) {
    for argument in arguments.iter().filter_map(|it| it.to_str()) {
        let Some((before, number)) = DIRECTORIES.iter().find_map(|dir| argument.rsplit_once(dir))
        else {
            continue;
        };
        if !before.contains([' ', '/'])
            && let Ok(number @ 3..) = number.parse()
            && let Ok(fd) = duplicate_given(number)
        {
            command.pass(number, fd, Intent::Named);
        }
    }
}

/// Passes make's options and its jobserver. The variables of its command line are not passed.
pub fn keep_jobserver(command: &mut Command) {
    for name in JOBSERVER_VARIABLES {
        let Ok(flags) = std::env::var(name) else { continue };
        let mut words = Vec::new();
        for word in flags.split(' ').take_while(|word| *word != "--") {
            match JOBSERVER_OPTIONS
                .iter()
                .find_map(|option| Some((option, word.strip_prefix(option)?)))
            {
                Some((option, value)) => {
                    words.extend(
                        pass_jobserver(command, value).map(|ends| format!("{option}{ends}")),
                    );
                }
                None if !word.contains('=')
                    || word.starts_with('-') && !word.starts_with("--eval") =>
                {
                    words.push(word.into());
                }
                None => {}
            }
        }
        command.env(name, words.join(" "));
    }
    if let Ok(level) = std::env::var("MAKELEVEL") {
        command.env("MAKELEVEL", level);
    }
}

/// `value` is `READ,WRITE` or `fifo:PATH`. Returns the former, for the command.
fn pass_jobserver(command: &mut Command, value: &str) -> Option<String> {
    let ends: [(i32, OwnedFd); 2] = match value.strip_prefix("fifo:") {
        Some(path) => {
            std::fs::metadata(path).ok().filter(|meta| meta.file_type().is_fifo())?;
            let fifo = std::fs::File::options().read(true).write(true).open(path).ok()?;
            let end = || Some((command.unused_number(), fifo.try_clone().ok()?.into()));
            let [read, write] = [end()?, end()?];
            [read, (write.0 + 1, write.1)]
        }
        None => {
            let end = |text: &str| {
                let number = text.parse().ok().filter(|&number| number > 2)?;
                Some((number, duplicate_given(number).ok()?))
            };
            let (read, write) = value.split_once(',')?;
            [end(read)?, end(write)?]
        }
    };
    // make leaves the numbers in the variable for commands that it does not give the pipe.
    let [read, write] = ends.each_ref().map(|(_, fd)| rustix::fs::fstat(fd).ok());
    let is_one_pipe = read.zip(write).is_some_and(|(read, write)| {
        rustix::fs::FileType::from_raw_mode(read.st_mode).is_fifo() && read.st_ino == write.st_ino
    });
    let numbers = format!("{},{}", ends[0].0, ends[1].0);
    for (number, fd) in ends.into_iter().filter(|_| is_one_pipe) {
        command.pass(number, fd, Intent::Jobserver);
    }
    is_one_pipe.then_some(numbers)
}
