//! `stockade home` and `stockade leftovers`.

use super::policy_flags::project_around;
use super::print::{self, plain};
use crate::disk_usage::DiskMeter;
use crate::leftovers::store;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::home::KeptHome;
use stockade_policy::profile::{self, HomeName};
use stockade_policy::text::quoted;
use stockade_policy::{Caller, leftovers_directory};

#[derive(clap::Subcommand)]
pub enum Home {
    /// List the kept homes
    List,
    /// Print where a home is kept
    Path {
        /// `project`, or a name [default: that of this project's profile, or else `project`]
        name: Option<HomeName>,
    },
    /// Delete a kept home, with its caches and logins
    Clear {
        /// `project`, or a name [default: that of this project's profile, or else `project`]
        name: Option<HomeName>,
    },
}

impl Home {
    pub fn main(self) -> Result<u8> {
        let caller = Caller::current(None)?;
        match self {
            Self::List => list(&caller),
            Self::Path { name } => print::line(plain(find(&caller, name)?.files().display())),
            Self::Clear { name } => clear(&find(&caller, name)?)?,
        }
        Ok(0)
    }
}

fn find(caller: &Caller, name: Option<HomeName>) -> Result<KeptHome> {
    let project = project_around(caller, None);
    let layers = profile::stack(project.profile.as_slice())?;
    let own = layers.iter().rev().find_map(|layer| layer.profile.filesystem.home.clone());
    let name = name.or(own.filter(|it| *it != HomeName::Fresh)).unwrap_or(HomeName::Project);
    let kept = KeptHome::of(&name, &caller.state, &project.root)
        .or_refuse(ErrorKind::Usage, quoted(&caller.state))?;
    kept.ok_or_else(|| ErrorKind::Usage.because("a fresh home is not kept"))
}

fn size(bytes: u64) -> String {
    format!("{:8.1} MiB", bytes as f64 / f64::from(1 << 20))
}

fn list(caller: &Caller) {
    let entries = KeptHome::parent(&caller.state).read_dir().into_iter().flatten().flatten();
    let mut dirs = Vec::from_iter(entries.map(|entry| entry.path()));
    dirs.sort();
    for dir in dirs {
        let bytes = DiskMeter::default().measure(&dir, u64::MAX).unwrap_or(0);
        let project = std::fs::read(dir.join(crate::home::PROJECT_FILE)).ok();
        let project = project.map(|path| quoted(OsStr::from_bytes(&path))).unwrap_or_default();
        let name = quoted(dir.file_name().unwrap_or_default());
        print::line(format!("{name:24} {}  {project}", size(bytes)).trim_end());
    }
}

fn clear(kept: &KeptHome) -> Result<()> {
    let name = quoted(kept.dir.file_name().unwrap_or_default());
    if !kept.dir.exists() {
        return match kept.project {
            Some(_) => Ok(()),
            None => Err(ErrorKind::Usage
                .because(format!("no home is called {name}; `stockade home list` has them"))),
        };
    }
    let cannot = format!("cannot clear the home {name}");
    let (_changing, _using, is_alone) =
        crate::home::lock(kept).or_refuse(ErrorKind::Usage, &cannot)?;
    if !is_alone {
        return Err(ErrorKind::Usage.because(format!("{cannot}: a run is using it")));
    }
    crate::tree::remove(&kept.dir).or_refuse(ErrorKind::Usage, cannot)
}

pub fn leftovers(clears: bool) -> Result<u8> {
    const MOST_NAMED: usize = 3;
    let state = Caller::current(None)?.state;
    if clears {
        let dir = leftovers_directory(&state);
        // It stays, since a run that is going on has it covered.
        for entry in dir.read_dir().into_iter().flatten().flatten() {
            crate::tree::remove(&entry.path()).or_refuse(ErrorKind::Usage, quoted(entry.path()))?;
        }
        return Ok(0);
    }
    for entry in store::prune(&state, 0) {
        print::line(format_args!("{} {}", quoted(&entry.dir), size(entry.bytes)));
        let mut files = Vec::new();
        first_files(&entry.dir, MOST_NAMED + 1, &mut files);
        for (index, file) in files.iter().enumerate() {
            let path = Path::new("/").join(file.strip_prefix(&entry.dir).unwrap_or(file));
            print::line(format_args!(
                "    {}",
                if index < MOST_NAMED { quoted(path) } else { "and more".into() }
            ));
        }
    }
    Ok(0)
}

fn first_files(dir: &Path, most: usize, files: &mut Vec<std::path::PathBuf>) {
    for entry in dir.read_dir().into_iter().flatten().flatten() {
        match entry.file_type() {
            _ if files.len() == most => return,
            Ok(kind) if kind.is_dir() => first_files(&entry.path(), most, files),
            _ => files.push(entry.path()),
        }
    }
}
