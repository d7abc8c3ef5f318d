//! Which destinations may be reached, and which addresses they may turn out to have.

use super::env::Environment;
use super::inspection::Inspection;
use crate::error::{ErrorKind, Result};
use crate::profile::{Host, HostRule, Layer, Origin, Range};
use crate::verdict::{Flag, Suggestion, Verdict};
use ipnet::{Ipv4Net, Ipv6Net};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU16;
use std::sync::Arc;

#[derive(Debug, Clone, Default)]
pub struct Network {
    pub allow: Vec<(HostRule, Origin)>,
    pub deny: Vec<(HostRule, Origin)>,
    pub private: Vec<(Range, Origin)>,
    pub host_ports: Vec<(NonZeroU16, Origin)>,
    pub publish: Vec<(NonZeroU16, Origin)>,
    /// What the ceiling allows: a person may be asked about these.
    pub approvable: Vec<HostRule>,
}

pub(super) fn listed<'a, T: Clone + ToString>(
    layer: &'a Layer,
    key: &'static str,
    entries: &'a [T],
) -> impl Iterator<Item = (T, Origin)> + 'a {
    let with_origin =
        move |(index, entry): (_, &T)| (entry.clone(), layer.origin(key, index, entry.to_string()));
    entries.iter().enumerate().map(with_origin)
}

impl Network {
    pub(super) fn resolve(
        layers: &[Arc<Layer>],
        env: &Environment,
        inspection: &Inspection,
    ) -> Result<Self> {
        let mut network = Self::default();
        for layer in layers {
            let table = &layer.profile.network;
            network.allow.extend(listed(layer, "network.allow", &table.allow));
            network.deny.extend(listed(layer, "network.deny", &table.deny));
            network.private.extend(listed(layer, "network.private", &table.private));
            network.host_ports.extend(listed(layer, "network.host_ports", &table.host_ports));
            network.publish.extend(listed(layer, "network.publish", &table.publish));
            for (name, origin) in listed(layer, "network.allow_from_env", &table.allow_from_env) {
                let Some(url) = env.get(&name).filter(|url| !url.is_empty()) else { continue };
                let (host, port) = Host::of_url(&url.to_string_lossy()).ok_or_else(|| {
                    ErrorKind::Policy.because(format!("{origin}: it is not an http or https URL"))
                })?;
                network.allow_endpoint(&host, port, &origin);
            }
        }
        for (hosts, origin) in inspection.allowed_hosts() {
            let ports = hosts.ports().filter_map(NonZeroU16::new);
            if hosts.is_loopback() {
                network.host_ports.extend(ports.map(|port| (port, origin.clone())));
            } else if !origin.is_built_in() {
                network.allow.push((hosts.clone(), origin.clone()));
            }
        }
        Ok(network)
    }

    /// Takes each rule that a refusal would suggest.
    fn allow_endpoint(&mut self, host: &Host, port: u16, origin: &Origin) {
        for Suggestion { flag, value } in self.judge(host, port).suggestions {
            let value = value.to_string_lossy();
            match flag {
                Flag::HostPort => {
                    self.host_ports.extend(value.parse().map(|it| (it, origin.clone())))
                }
                Flag::AllowPrivate => {
                    self.private.extend(value.parse().map(|it| (it, origin.clone())))
                }
                _ => self.allow.extend(value.parse().map(|it| (it, origin.clone()))),
            }
        }
    }

    /// Whether some destination outside can be reached.
    pub fn leads_out(&self) -> bool {
        !self.allow.is_empty() || !self.host_ports.is_empty()
    }

    /// Whether some port of `host` is allowed.
    pub fn names(&self, host: &Host) -> bool {
        self.allow.iter().any(|(rule, _)| rule.names(host))
    }

    /// The rule that refuses this port of `host`, or with no port all of them.
    pub fn denial_of(&self, host: &Host, port: Option<u16>) -> Option<&Origin> {
        self.deny.iter().find(|(rule, _)| rule.denies(host, port)).map(|(_, origin)| origin)
    }

    pub fn is_host_port(&self, port: u16) -> bool {
        self.host_ports.iter().any(|(listed, _)| listed.get() == port)
    }

    /// Judges a destination as the command names it.
    pub fn judge(&self, host: &Host, port: u16) -> Verdict {
        let target = format!("{host}:{port}");
        if let Some(origin) = self.denial_of(host, Some(port)) {
            return Verdict::denied(target, origin, None);
        }
        // `allow` does not apply here: the sandbox's loopback is its own, but for the host ports.
        if host.is_loopback() {
            return match self.host_ports.iter().find(|it| it.0.get() == port) {
                Some((_, origin)) => Verdict::allowed(target, origin),
                None => Verdict::denied(target, "default", [Flag::HostPort.with(port.to_string())]),
            };
        }
        let private = match host {
            Host::Address(address) => Some(self.judge_address(&target, *address, false)),
            Host::Name(_) => None,
        };
        let private = private.filter(|verdict| !verdict.allowed);
        match (self.allow.iter().find(|(rule, _)| rule.allows(host, port)), private) {
            (Some((_, origin)), None) => Verdict::allowed(target, origin),
            (Some(_), Some(private)) => private,
            (None, private) => {
                let mut suggestions = vec![Flag::AllowHost.with(&target)];
                suggestions.extend(private.into_iter().flat_map(|it| it.suggestions));
                Verdict::denied(target, "default", suggestions)
            }
        }
    }

    /// Judges an address that an allowed `target` turned out to have.
    pub fn judge_address(&self, target: &str, address: IpAddr, is_the_hosts_own: bool) -> Verdict {
        let address = address.to_canonical();
        let class = match non_public(address) {
            None | Some("private" | "reserved") if is_the_hosts_own => Some("this host's own"),
            class => class,
        };
        match (class, self.private.iter().find(|(range, _)| range.0.contains(&address))) {
            (None, _) => Verdict::allowed(target.into(), "a public address"),
            (_, Some((_, origin))) => Verdict::allowed(target.into(), origin),
            (Some(class), None) => Verdict::denied(
                target.into(),
                format_args!("{address} is {class}"),
                [Flag::AllowPrivate.with(address.to_string())],
            ),
        }
    }
}

const fn v4(a: u8, b: u8, c: u8, d: u8, prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

const fn v6(a: u16, b: u16, prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0), prefix)
}

/// From IANA's registry of special-purpose addresses.
const SPECIAL_V4: [(Ipv4Net, &str); 16] = [
    (v4(0, 0, 0, 0, 8), "unspecified"),
    (v4(10, 0, 0, 0, 8), "private"),
    (v4(100, 64, 0, 0, 10), "private"),
    (v4(127, 0, 0, 0, 8), "loopback"),
    // Azure's platform address: public by its number, yet it serves the machine's secrets.
    (v4(168, 63, 129, 16, 32), "reserved"),
    (v4(169, 254, 0, 0, 16), "link-local"),
    (v4(172, 16, 0, 0, 12), "private"),
    (v4(192, 0, 0, 0, 24), "reserved"),
    (v4(192, 0, 2, 0, 24), "reserved"),
    (v4(192, 88, 99, 0, 24), "reserved"),
    (v4(192, 168, 0, 0, 16), "private"),
    (v4(198, 18, 0, 0, 15), "reserved"),
    (v4(198, 51, 100, 0, 24), "reserved"),
    (v4(203, 0, 113, 0, 24), "reserved"),
    (v4(224, 0, 0, 0, 4), "multicast"),
    (v4(240, 0, 0, 0, 4), "reserved"),
];

/// Inside global unicast: protocol assignments (Teredo among them), documentation, and 6to4.
const RESERVED_V6: [Ipv6Net; 4] =
    [v6(0x2001, 0, 23), v6(0x2001, 0xdb8, 32), v6(0x2002, 0, 16), v6(0x3fff, 0, 20)];

/// What kind of address this is, unless it is an ordinary public one.
fn non_public(address: IpAddr) -> Option<&'static str> {
    match address.to_canonical() {
        IpAddr::V4(address) => {
            SPECIAL_V4.iter().find(|(range, _)| range.contains(&address)).map(|it| it.1)
        }
        // NAT64 carries an IPv4 address in its last 32 bits.
        IpAddr::V6(address) if v6(0x64, 0xff9b, 96).contains(&address) => {
            non_public(Ipv4Addr::from_bits(address.to_bits() as u32).into())
        }
        IpAddr::V6(address) if address.is_loopback() => Some("loopback"),
        IpAddr::V6(address) if address.is_unspecified() => Some("unspecified"),
        IpAddr::V6(address) if address.is_unique_local() => Some("private"),
        IpAddr::V6(address) if address.is_unicast_link_local() => Some("link-local"),
        IpAddr::V6(address) if address.is_multicast() => Some("multicast"),
        IpAddr::V6(address) => {
            let is_global = v6(0x2000, 0, 3).contains(&address);
            (!is_global || RESERVED_V6.iter().any(|range| range.contains(&address)))
                .then_some("reserved")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_classified_in_any_spelling() {
        for (class, addresses) in [
            (
                Some("loopback"),
                "127.0.0.1 127.255.0.9 ::1 ::ffff:127.0.0.1 ::ffff:7f00:1 64:ff9b::7f00:1",
            ),
            (Some("unspecified"), "0.0.0.0 0.1.2.3 :: ::ffff:0.0.0.0"),
            (Some("private"), "10.0.0.1 172.31.255.255 192.168.1.1 100.100.100.200 fd00:ec2::254"),
            (Some("link-local"), "169.254.169.254 ::ffff:a9fe:a9fe 64:ff9b::a9fe:a9fe fe80::1"),
            (Some("multicast"), "224.0.0.1 239.255.255.250 ff02::1"),
            (Some("reserved"), "255.255.255.255 192.0.2.1 198.19.0.1 168.63.129.16 ::127.0.0.1"),
            (Some("reserved"), "2002:7f00:1:: 2001::1 2001:db8::1 fec0::1 64:ff9b:1::1 100::1"),
            (None, "1.1.1.1 172.15.255.255 172.32.0.0 100.128.0.0 2606:4700::1 64:ff9b::101:101"),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(non_public(address.parse().unwrap()), class, "{address}");
            }
        }
    }

    #[test]
    fn private_opens_only_the_range_it_names() {
        let private = vec![("10.1.0.0/16".parse().unwrap(), Origin::implied("test"))];
        let network = Network { private, ..Network::default() };
        let allowed =
            |address: &str, own| network.judge_address("", address.parse().unwrap(), own).allowed;
        assert!(allowed("10.1.2.3", false) && allowed("::ffff:10.1.2.3", true));
        assert!(!allowed("10.2.0.1", false));
        assert!(allowed("1.1.1.1", false) && !allowed("1.1.1.1", true));
    }
}
