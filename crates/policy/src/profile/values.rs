//! The scalar values of a profile, spelled the same way in files and flags.

use serde::de::{self, Visitor};
use serde::{Deserialize, Serialize};
use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

/// Reads a string or a number through `FromStr`.
pub(super) struct Spelled<T>(pub &'static str, pub PhantomData<T>);

impl<T: FromStr<Err = String>> Visitor<'_> for Spelled<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.trim().parse().map_err(E::custom)
    }
    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

/// Gives serde a type's `FromStr` and `Display`.
macro_rules! spelled {
    ($type:ident, $expected:literal, $json:tt) => {
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                from.deserialize_any(super::values::Spelled($expected, std::marker::PhantomData))
            }
        }

        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        #[cfg(feature = "schema")]
        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }
            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({ "type": $json, "description": $expected })
            }
        }
    };
}
pub(super) use spelled;

/// A length of time: `500ms`, `30s`, `1h30m`, or a number of seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span(
    /// The length of time.
    pub Duration,
);
spelled!(Span, "a time such as \"30s\"", ["string", "number"]);

impl Span {
    const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

    #[doc(hidden)]
    pub fn millis(self) -> u64 {
        self.0.min(Self::LONGEST).as_millis() as u64
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let span = match text.parse::<f64>() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            // humantime reads a capital M as months, which nobody means here.
            Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
        };
        match span {
            Some(span) if span >= Duration::from_millis(1) => Ok(Self(span)),
            _ => Err(format!("{text:?} is not a time of 1ms or more; write it like \"30s\"")),
        }
    }
}

impl Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

/// Which home a run has.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum HomeName {
    /// An empty one, which is gone after the run.
    Fresh,
    /// One that is kept for the project.
    Project,
    /// One that is kept under this name.
    Named(String),
}
spelled!(HomeName, "\"fresh\", \"project\", or a name for a kept home", "string");

impl FromStr for HomeName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = text.len() <= 64
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        // Some filesystems ignore case.
        match &*text.to_ascii_lowercase() {
            "fresh" => Ok(Self::Fresh),
            "project" => Ok(Self::Project),
            name if is_name => Ok(Self::Named(name.into())),
            _ => Err(format!(
                "{text:?} is not a home; write \"fresh\", \"project\", or a name of up to 64 letters, digits and ._- that starts with a letter or digit"
            )),
        }
    }
}

impl Display for HomeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fresh => "fresh",
            Self::Project => "project",
            Self::Named(name) => name,
        })
    }
}

/// An amount of data: `10K`, `512M`, `2G` (powers of 1024), or a share of the host's memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Size {
    /// A number of bytes.
    Bytes(u64),
    /// A share of the host's physical memory, from 1 to 100.
    PercentOfMemory(u8),
}
spelled!(Size, "a size such as \"512M\"", ["string", "integer"]);

impl Size {
    pub(crate) fn bytes(self, memory: u64) -> u64 {
        match self {
            // Keeps later sums from overflowing.
            Self::Bytes(bytes) => bytes.min(1 << 60),
            Self::PercentOfMemory(percent) => (memory / 100 * u64::from(percent)) >> 20 << 20,
        }
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = match text.strip_suffix('%') {
            Some(percent) => {
                percent.parse().ok().filter(|n| (1..=100).contains(n)).map(Self::PercentOfMemory)
            }
            // With no unit it is in bytes, so a fraction shows that a unit was meant.
            None if text.parse::<f64>().is_ok_and(|bytes| bytes.fract() != 0.0) => None,
            None => parse_size::Config::new().with_binary().parse_size(text).ok().map(Self::Bytes),
        };
        size.ok_or_else(|| format!("{text:?} is not a size; write it like \"512M\" or \"25%\""))
    }
}

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::PercentOfMemory(percent) => write!(f, "{percent}%"),
            Self::Bytes(0) => f.write_str("0"),
            Self::Bytes(bytes) => {
                let steps = (bytes.trailing_zeros() / 10).min(4);
                write!(f, "{}{}", bytes >> (10 * steps), ["", "K", "M", "G", "T"][steps as usize])
            }
        }
    }
}

/// A number of things, one or more.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Count(
    /// The number.
    pub u64,
);
spelled!(Count, "a whole number of 1 or more", ["integer", "string"]);

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let count = text.parse::<u32>().ok().filter(|&count| count > 0);
        count.map(|n| Self(n.into())).ok_or_else(|| format!("{text:?} is not a count of 1 or more"))
    }
}

impl Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A SHA-256 digest: 64 hexadecimal digits, with or without `sha256:` before them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Digest(
    /// The digest's bytes.
    pub [u8; 32],
);
spelled!(Digest, "a digest such as \"sha256:\" and 64 hexadecimal digits", "string");

impl FromStr for Digest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = text.strip_prefix("sha256:").unwrap_or(text);
        hex::FromHex::from_hex(digits).map(Self).map_err(|_| {
            format!("{text:?} is not 64 hexadecimal digits; `stockade pin PROGRAM` prints them")
        })
    }
}

impl Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", hex::encode(self.0))
    }
}

/// Declares an enum whose variants are shown and read by their snake-case names.
macro_rules! names {
    (
        $(#[$doc:meta])*
        $type:ident { $($(#[$variant_doc:meta])* $variant:ident = $name:literal),* $(,)? }
    ) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        pub enum $type { $($(#[$variant_doc])* #[serde(rename = $name)] $variant),* }

        impl $type {
            /// Every variant, in order.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its name in profiles, flags and reports.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }
        }

        impl Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for $type {
            type Err = de::value::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                Self::deserialize(de::value::StrDeserializer::new(text))
            }
        }
    };
}

names! {
    /// Something that a command and all its descendants cannot do.
    #[non_exhaustive]
    Guarantee {
        /// Read, write or execute a file outside its grants.
        Files = "files",
        /// Change the mode, owner, times or xattrs of a file outside its writable grants.
        Metadata = "metadata",
        /// Read a denied path, or change a protected one, inside a grant.
        Protect = "protect",
        /// Reach a destination that is not allowed.
        Network = "network",
        /// Connect to a unix socket of the host's that is not granted.
        Sockets = "sockets",
        /// Inspect, signal or trace a process outside the sandbox, or outlive the run.
        Processes = "processes",
        /// Make a system call that is not on the allow-list.
        Syscalls = "syscalls",
        /// Go on after exceeding a limit.
        Limits = "limits",
    }
}

names! {
    /// A key of `[limits]`.
    #[non_exhaustive]
    Limit {
        /// Wall-clock time.
        Timeout = "timeout",
        /// Processor time.
        Cpu = "cpu",
        /// Memory, with shared mappings and scratch.
        Memory = "memory",
        /// Processes and threads at one time.
        Processes = "processes",
        /// The size of any one file written.
        FileSize = "file_size",
        /// Open descriptors in each process.
        OpenFiles = "open_files",
        /// Standard output and standard error together.
        Output = "output",
        /// All scratch paths together.
        ScratchSize = "scratch_size",
        /// Connections out of the sandbox.
        Connections = "connections",
        /// HTTP requests to inspected hosts.
        Requests = "requests",
    }
}

impl Limit {
    /// The dotted key that sets this limit.
    pub(crate) fn key(self) -> &'static str {
        [
            "limits.timeout",
            "limits.cpu",
            "limits.memory",
            "limits.processes",
            "limits.file_size",
            "limits.open_files",
            "limits.output",
            "limits.scratch_size",
            "limits.connections",
            "limits.requests",
        ][self as usize]
    }

    /// `value`, in milliseconds, bytes or units, as a profile would spell it.
    pub fn spell(self, value: u64) -> String {
        match self {
            Self::Timeout | Self::Cpu => Span(Duration::from_millis(value)).to_string(),
            Self::Processes | Self::OpenFiles | Self::Connections | Self::Requests => {
                value.to_string()
            }
            _ => Size::Bytes(value).to_string(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_and_round_trip() {
        for (text, bytes) in [("10K", 10240), ("512M", 512 << 20), ("1000", 1000), ("0", 0)] {
            assert_eq!(text.parse(), Ok(Size::Bytes(bytes)));
            assert_eq!(Size::Bytes(bytes).to_string(), text);
        }
        assert_eq!("1.5 GiB".parse(), Ok(Size::Bytes(3 << 29)));
        for bad in ["", "-1", "5X", "0%", "101%", "1,5G", "1.5"] {
            assert!(bad.parse::<Size>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_bare_time_is_seconds() {
        for (text, millis) in [("30", 30_000), ("0.5", 500), ("1m30s", 90_000), ("2M", 120_000)] {
            assert_eq!(text.parse::<Span>().unwrap().millis(), millis);
        }
        for bad in ["", "0", "-1s", "soon", "nan"] {
            assert!(bad.parse::<Span>().is_err(), "{bad}");
        }
    }
}
