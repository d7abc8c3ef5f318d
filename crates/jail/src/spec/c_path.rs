//! A path as the kernel takes it, which init can read out of a message without allocating.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::borrow::Cow;
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CPath<'a>(Cow<'a, CStr>);

pub fn c_path(path: impl AsRef<Path>) -> CPath<'static> {
    let bytes = path.as_ref().as_os_str().as_bytes();
    CPath(CString::new(bytes).expect("a resolved path has no NUL").into())
}

impl std::ops::Deref for CPath<'_> {
    type Target = CStr;

    fn deref(&self) -> &CStr {
        &self.0
    }
}

impl Serialize for CPath<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(self.to_bytes_with_nul())
    }
}

impl<'a, 'de: 'a> Deserialize<'de> for CPath<'a> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let bytes = Deserialize::deserialize(from)?;
        Ok(Self(CStr::from_bytes_with_nul(bytes).map_err(de::Error::custom)?.into()))
    }
}
