//! A file of the caller's, outside the grants, that a command is given to write.

use rustix::fs::{self, Stat, XattrFlags};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

/// The most that the kernel lets a list of attributes, or one value, hold.
const MAX_ATTRIBUTE: usize = 64 << 10;

/// A file's metadata from before the run. The command holds the file on the host's own mount, where
/// only a notify rule for every such call could keep it from changing them.
pub struct SavedMetadata {
    file: File,
    stat: Stat,
    modified: SystemTime,
    attributes: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl SavedMetadata {
    pub fn of(file: File) -> io::Result<Self> {
        let modified = file.metadata()?.modified()?;
        Ok(Self { stat: fs::fstat(&file)?, modified, attributes: attributes(&file), file })
    }

    /// Undoes every change but those that writing makes. Returns whether there was any.
    pub fn restore(&self) -> io::Result<bool> {
        let file = &self.file;
        let attributes = attributes(file);
        let now = fs::fstat(file)?;
        let has_false_time = !(self.modified..=SystemTime::now().max(self.modified))
            .contains(&file.metadata()?.modified()?);
        let is_same = (now.st_mode, now.st_gid) == (self.stat.st_mode, self.stat.st_gid)
            && attributes == self.attributes;
        if !is_same {
            let mode = fs::Mode::from_raw_mode(self.stat.st_mode);
            fs::fchown(file, None, Some(fs::Gid::from_raw(self.stat.st_gid)))?;
            fs::fchmod(file, mode | fs::Mode::WUSR)?;
            for name in attributes.keys().filter(|name| !self.attributes.contains_key(*name)) {
                fs::fremovexattr(file, &name[..])?;
            }
            for (name, value) in &self.attributes {
                if attributes.get(name) != Some(value) {
                    fs::fsetxattr(file, &name[..], value, XattrFlags::empty())?;
                }
            }
            fs::fchmod(file, mode)?;
        }
        // A file server's clock need not agree with ours, so this alone is not reported.
        if has_false_time {
            let now = SystemTime::now();
            let _ = file.set_times(std::fs::FileTimes::new().set_accessed(now).set_modified(now));
        }
        Ok(!is_same)
    }
}

fn attributes(file: &File) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let mut found = BTreeMap::new();
    if !fs::flistxattr(file, &mut [0u8; 0]).is_ok_and(|length| length > 0) {
        return found;
    }
    let mut names = vec![0; MAX_ATTRIBUTE];
    let length = fs::flistxattr(file, &mut names[..]).unwrap_or(0);
    for name in names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        let mut value = vec![0; MAX_ATTRIBUTE];
        let length = fs::fgetxattr(file, name, &mut value[..]).unwrap_or(0);
        found.insert(name.to_vec(), value[..length].to_vec());
    }
    found
}

/// Holds `limits.file_size` for a file that stockade writes on the command's behalf.
pub struct SizeLimited {
    pub file: File,
    pub limit: u64,
}

impl Write for SizeLimited {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let allowed = self.limit.saturating_sub(self.file.metadata()?.size());
        if allowed == 0 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.file.write(&bytes[..allowed.min(bytes.len() as u64) as usize])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
