//! The run's certificate authority. Its key exists only in this process.

use crate::Error;
use crate::process::CRYPTO;
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DnType, ExtendedKeyUsagePurpose,
    GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose, NameConstraints,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Mutex;
use stockade_jail::sys::lock;
use stockade_policy::Policy;
use time::{Duration, OffsetDateTime};

const MAX_REMEMBERED: usize = 256;
/// Chromium takes no certificate that is valid for much longer.
const VALIDITY: Duration = Duration::days(365);

pub struct Authority {
    /// In DER.
    pub certificate: Vec<u8>,
    issuer: Issuer<'static, KeyPair>,
    servers: Mutex<HashMap<String, ServerConfig>>,
}

/// A subject that is `name` as an organisation. As a common name, it could be taken for a host's.
fn params(name: &str, hosts: Vec<String>) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = rcgen::DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, name);
    params.not_before = OffsetDateTime::now_utc() - Duration::days(1);
    params.not_after = params.not_before + VALIDITY;
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}

fn subnet(address: impl Into<IpAddr>, prefix: u8) -> GeneralSubtree {
    GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(address.into(), prefix))
}

fn constraints(policy: &Policy) -> NameConstraints {
    let (mut names, mut addresses) = (Vec::new(), Vec::new());
    for hosts in policy.inspection.hosts() {
        names.extend(hosts.domain().map(|name| GeneralSubtree::DnsName(name.into())));
        addresses.extend(hosts.range().map(|range| subnet(range.addr(), range.prefix_len())));
        if hosts.is_loopback() {
            names.push(GeneralSubtree::DnsName("localhost".into()));
            addresses.extend([subnet(Ipv4Addr::LOCALHOST, 8), subnet(Ipv6Addr::LOCALHOST, 128)]);
        }
    }
    // A kind of name that is not mentioned is not constrained.
    if names.is_empty() {
        names.push(GeneralSubtree::DnsName("invalid".into()));
    }
    let mut excluded_subtrees = Vec::new();
    if addresses.is_empty() {
        excluded_subtrees =
            vec![subnet(Ipv4Addr::UNSPECIFIED, 0), subnet(Ipv6Addr::UNSPECIFIED, 0)];
    }
    NameConstraints { permitted_subtrees: [names, addresses].concat(), excluded_subtrees }
}

impl Authority {
    pub fn new(policy: &Policy) -> Result<Self, Error> {
        let key = KeyPair::generate()?;
        let mut params = params("stockade run CA", Vec::new())?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        params.name_constraints = Some(constraints(policy));
        let certificate = params.self_signed(&key)?.der().to_vec();
        Ok(Self { certificate, issuer: Issuer::new(params, key), servers: Mutex::default() })
    }

    /// How to pass for `host`, which is a name or an address with no brackets.
    pub fn server_config(&self, host: &str) -> Result<ServerConfig, Error> {
        let mut servers = lock(&self.servers);
        if let Some(known) = servers.get(host) {
            return Ok(known.clone());
        }
        let key = KeyPair::generate()?;
        let mut params = params("stockade", vec![host.into()])?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![params.signed_by(&key, &self.issuer)?.into()];
        let mut config = ServerConfig::builder_with_provider(CRYPTO.clone())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        // A client that closes with one of these unread resets the connection.
        config.send_tls13_tickets = 0;
        if servers.len() >= MAX_REMEMBERED {
            servers.clear();
        }
        servers.insert(host.into(), config.clone());
        Ok(config)
    }
}
