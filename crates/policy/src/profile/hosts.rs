//! Host names, addresses and ranges. Rules and requests go through the same parser, so a name
//! means the same to the matcher and to the resolver.

use super::values::spelled;
use ipnet::IpNet;
use std::fmt::{self, Display};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

/// A destination: a lower-case name with no final dot, or an address.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Host {
    /// A name, in lower case and with no final dot.
    Name(String),
    /// An IPv4 or IPv6 address.
    Address(IpAddr),
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match unbracketed(text).parse::<IpAddr>() {
            Ok(address) => Ok(Self::Address(address.to_canonical())),
            Err(_) => name(text).map(Self::Name),
        }
    }
}

impl Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V4(address)) => address.fmt(f),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

impl Host {
    /// Whether it is `localhost` or a loopback address.
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Name(name) => name == "localhost",
            Self::Address(address) => address.is_loopback(),
        }
    }

    /// The host and port of an `http` or `https` URL.
    #[doc(hidden)]
    pub fn of_url(url: &str) -> Option<(Self, u16)> {
        let (scheme, rest) = url.trim().split_once("://")?;
        let port =
            [("http", 80), ("https", 443)].iter().find(|it| scheme.eq_ignore_ascii_case(it.0))?.1;
        let authority = rest.split(['/', '?', '#']).next()?;
        Self::with_port(authority.rsplit('@').next()?, port).ok()
    }

    /// Reads `host` or `host:port`.
    pub fn with_port(text: &str, default: u16) -> Result<(Self, u16), String> {
        let (host, port) = split_port(text);
        Ok((host.parse()?, port.map_or(Ok(default), self::port)?))
    }
}

fn unbracketed(text: &str) -> &str {
    text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text)
}

fn name(text: &str) -> Result<String, String> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && !label.starts_with('-')
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    if name.len() > 253 || !name.split('.').all(is_label) {
        return Err(format!(
            "{text:?} is not a host name; write it like api.example.com:443, in ASCII, with no \
             scheme or path"
        ));
    }
    // Resolvers read 2130706433, 0x7f.1 and 0177.0.0.1 as addresses.
    let last = name.rsplit('.').next().unwrap_or_default();
    if last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!("{text:?} is an address in disguise; write four decimal numbers"));
    }
    Ok(name)
}

fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, Some(port)),
        _ => (text, None),
    }
}

fn port(text: &str) -> Result<u16, String> {
    let port = text.parse().ok().filter(|&port| port > 0);
    port.ok_or_else(|| format!("{text:?} is not a port from 1 to 65535"))
}

/// An address range such as `10.0.0.0/8`, or one address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Range(
    /// The network, with its prefix length.
    pub IpNet,
);
spelled!(Range, "an address or a range such as \"10.0.0.0/8\"", "string");

impl FromStr for Range {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bare = unbracketed(text);
        let one = bare.parse::<IpAddr>().map(|address| address.to_canonical().into());
        one.or_else(|_| bare.parse::<IpNet>())
            .map(|range| Self(range.trunc()))
            .map_err(|_| format!("{text:?} is not an address or a range such as 10.0.0.0/8"))
    }
}

impl Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.prefix_len() == self.0.max_prefix_len() {
            self.0.addr().fmt(f)
        } else {
            self.0.fmt(f)
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Hosts {
    Name(String),
    /// Every name below this one, which is kept with its leading dot.
    Below(String),
    Range(Range),
    Any,
}

/// Hosts and ports that may be connected to: `example.com`, `*.example.com:443`,
/// `10.0.0.0/8:5432`, `[2001:db8::/32]:8000-8100`, `example.com:*`, or `*` for any.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostRule {
    hosts: Hosts,
    /// Absent means 80 and 443.
    ports: Option<RangeInclusive<u16>>,
}
spelled!(HostRule, "a host such as \"api.example.com:443\"", "string");

impl HostRule {
    /// Whether some port of `host` is allowed.
    pub fn names(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (Hosts::Name(mine), Host::Name(name)) => mine == name,
            (Hosts::Below(suffix), Host::Name(name)) => name.ends_with(suffix),
            (Hosts::Range(range), Host::Address(address)) => range.0.contains(address),
            (Hosts::Any, _) => true,
            _ => false,
        }
    }

    /// Whether this port of `host` is allowed.
    pub fn allows(&self, host: &Host, port: u16) -> bool {
        self.names(host) && self.has_port(port)
    }

    fn has_port(&self, port: u16) -> bool {
        self.ports.as_ref().map_or(matches!(port, 80 | 443), |ports| ports.contains(&port))
    }

    /// Whether everything that this rule allows is allowed by some of `others`.
    pub fn is_within<'a>(&self, others: impl Iterator<Item = &'a Self>) -> bool {
        let wider: Vec<&Self> = others
            .filter(|other| match (&other.hosts, &self.hosts) {
                (Hosts::Name(theirs), Hosts::Name(mine)) => theirs == mine,
                (Hosts::Below(suffix), Hosts::Name(mine) | Hosts::Below(mine)) => {
                    mine.ends_with(suffix)
                }
                (Hosts::Range(theirs), Hosts::Range(mine)) => theirs.0.contains(&mine.0),
                (Hosts::Any, _) => true,
                _ => false,
            })
            .collect();
        self.ports().all(|port| wider.iter().any(|other| other.has_port(port)))
    }
}

#[doc(hidden)]
impl HostRule {
    pub fn only(host: &Host, port: u16) -> Self {
        let hosts = match host {
            Host::Name(name) => Hosts::Name(name.clone()),
            Host::Address(address) => Hosts::Range(Range((*address).into())),
        };
        Self { hosts, ports: Some(port..=port) }
    }

    /// With only `port`, unless it names its own.
    pub(super) fn or_port(self, port: Option<u16>) -> Self {
        Self { ports: self.ports.or(port.map(|port| port..=port)), ..self }
    }

    pub fn is_any(&self) -> bool {
        self.hosts == Hosts::Any
    }

    /// The name that its hosts are at or below.
    pub fn domain(&self) -> Option<&str> {
        match &self.hosts {
            Hosts::Name(name) | Hosts::Below(name) => Some(name.trim_start_matches('.')),
            _ => None,
        }
    }

    pub fn range(&self) -> Option<IpNet> {
        if let Hosts::Range(range) = &self.hosts { Some(range.0) } else { None }
    }

    pub fn is_loopback(&self) -> bool {
        self.domain() == Some("localhost") || self.range().is_some_and(|it| it.addr().is_loopback())
    }

    pub fn ports(&self) -> impl Iterator<Item = u16> {
        self.ports.clone().unwrap_or(80..=443).filter(|&port| self.has_port(port))
    }

    /// Like [`Self::allows`], but each name of the loopback stands for all.
    pub fn covers(&self, host: &Host, port: u16) -> bool {
        (self.names(host) || host.is_loopback() && self.is_loopback()) && self.has_port(port)
    }

    /// What it means in `network.deny`, where no port is every port.
    pub fn denies(&self, host: &Host, port: Option<u16>) -> bool {
        let has_port = |ports: &RangeInclusive<u16>| port.is_some_and(|it| ports.contains(&it));
        (self.names(host) || host.is_loopback() && self.is_loopback())
            && self.ports.as_ref().is_none_or(has_port)
    }
}

impl FromStr for HostRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some((_, rest)) = text.split_once("://") {
            let host = rest.split('/').next().and_then(|rest| rest.rsplit('@').next());
            return Err(format!("a URL is not a host; write {:?}", host.unwrap_or(rest)));
        }
        let (host, ports) = split_port(text);
        let hosts = match (host.parse(), host.strip_prefix("*.")) {
            _ if host == "*" => Hosts::Any,
            (Ok(range), _) => Hosts::Range(range),
            (_, Some(parent)) => Hosts::Below(format!(".{}", name(parent)?)),
            (_, None) => Hosts::Name(name(host)?),
        };
        let ports = match ports {
            None => None,
            Some("*") => Some(1..=u16::MAX),
            Some(ports) => {
                let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
                Some(port(first)?..=port(last)?)
            }
        };
        if ports.as_ref().is_some_and(RangeInclusive::is_empty) {
            return Err(format!("the ports of {text:?} run backwards"));
        }
        Ok(Self { hosts, ports })
    }
}

impl Display for HostRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Name(name) => f.write_str(name),
            Hosts::Below(suffix) => write!(f, "*{suffix}"),
            Hosts::Range(range) if range.0.addr().is_ipv6() => write!(f, "[{range}]"),
            Hosts::Range(range) => range.fmt(f),
            Hosts::Any => f.write_str("*"),
        }?;
        match &self.ports {
            None => Ok(()),
            Some(ports) if ports.start() == ports.end() => write!(f, ":{}", ports.start()),
            Some(ports) => write!(f, ":{}-{}", ports.start(), ports.end()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(rule: &str, destination: &str) -> bool {
        let (host, port) = Host::with_port(destination, 443).unwrap();
        let rule: HostRule = rule.parse().unwrap();
        assert_eq!(rule.to_string().parse(), Ok(rule.clone()));
        rule.allows(&host, port)
    }

    #[test]
    fn names_match_whatever_their_case_or_final_dot() {
        assert!(allows("API.example.com.", "api.EXAMPLE.com"));
        assert!(allows("api.example.com", "api.example.com.:80"));
        assert!(!allows("api.example.com", "api.example.com:22"));
        assert!(!allows("example.com", "api.example.com"));
    }

    #[test]
    fn wildcards_match_whole_labels_below() {
        assert!(allows("*.example.com", "a.b.example.com"));
        assert!(!allows("*.example.com", "example.com"));
        assert!(!allows("*.example.com", "badexample.com"));
    }

    #[test]
    fn ranges_match_mapped_addresses() {
        assert!(allows("10.0.0.0/8:5000-5432", "[::ffff:10.1.2.3]:5432"));
        assert!(allows("[2001:db8::/32]:*", "[2001:db8::1]:22"));
        assert!(allows("2001:db8::1", "2001:db8::1"));
        assert!(!allows("10.0.0.0/8", "11.0.0.1"));
    }

    #[test]
    fn ambiguous_names_are_refused() {
        let disguised = ["2130706433", "0x7f.1", "0177.0.0.1", "127.1", "127.0.0.1.", "0X7F000001"];
        let malformed = ["", ".", "a..b", "a\0.b", "a b", "a\n", "é.example", "a@b", "fe80::1%lo"];
        for text in disguised.into_iter().chain(malformed) {
            assert!(text.parse::<Host>().is_err(), "{text:?}");
            assert!(text.parse::<HostRule>().is_err(), "{text:?}");
        }
        for text in ["**", "a.*.com", "a:0", "a:9-1", "a:70000", "https://example.com/x"] {
            assert!(text.parse::<HostRule>().is_err(), "{text:?}");
        }
    }
}
