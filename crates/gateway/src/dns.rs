//! A sandbox's name server. It asks nobody: an allowed name is given an address of its own on the
//! sandbox's loopback, and any other does not exist.

use super::Gateway;
use simple_dns::rdata::{A, RData};
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::Mutex;
use stockade_jail::GATEWAY;
use stockade_jail::sys::lock;
use stockade_policy::profile::Host;
use stockade_policy::{Flag, Verdict};

const MAX_NAMES: usize = 16_384;

/// The names that have been given addresses, which follow the gateway's own.
#[derive(Default)]
pub struct Names(Mutex<Table>);

#[derive(Default)]
struct Table {
    names: Vec<Host>,
    numbers: HashMap<Host, u32>,
}

impl Names {
    fn address_of(&self, host: &Host) -> Option<Ipv4Addr> {
        let Table { names, numbers } = &mut *lock(&self.0);
        if !numbers.contains_key(host) && names.len() < MAX_NAMES {
            names.push(host.clone());
            numbers.insert(host.clone(), names.len() as u32);
        }
        numbers.get(host).map(|number| Ipv4Addr::from_bits(GATEWAY.to_bits() + number))
    }

    pub fn host_at(&self, address: Ipv4Addr) -> Option<Host> {
        let index = address.to_bits().checked_sub(GATEWAY.to_bits() + 1)?;
        lock(&self.0).names.get(index as usize).cloned()
    }
}

/// Programs look that up to learn its domain, and not to connect.
fn is_this_machine(host: &Host) -> bool {
    rustix::system::uname().nodename().to_bytes().eq_ignore_ascii_case(host.to_string().as_bytes())
}

impl Gateway {
    /// Answers the next query on a TCP connection.
    pub(crate) fn answer_on(&self, mut stream: &TcpStream) -> Option<()> {
        let mut length = [0; 2];
        stream.read_exact(&mut length).ok()?;
        let mut query = vec![0; u16::from_be_bytes(length).into()];
        stream.read_exact(&mut query).ok()?;
        let reply = self.answer(&query)?;
        let length = u16::try_from(reply.len()).ok()?.to_be_bytes();
        stream.write_all(&[&length, &reply[..]].concat()).ok()
    }

    /// The answer to one datagram, if it is a query.
    pub fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok().filter(|it| !it.has_flags(PacketFlag::RESPONSE))?;
        let [question] = &query.questions[..] else { return None };
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(
            PacketFlag::RECURSION_DESIRED
                | PacketFlag::RECURSION_AVAILABLE
                | PacketFlag::AUTHORITATIVE_ANSWER,
        );
        reply.questions.push(question.clone());
        let host =
            question.qname.to_string().parse().ok().filter(|host| matches!(host, Host::Name(_)));
        let network = &self.policy.network;
        let is_named = |host: &Host| {
            (network.names(host) || self.approvable().iter().any(|it| it.names(host)))
                && network.denial_of(host, None).is_none()
        };
        match (host, question.qtype) {
            (Some(host), QTYPE::TYPE(TYPE::A)) if is_named(&host) => {
                match self.names.address_of(&host) {
                    Some(address) => {
                        let data = RData::A(A::from(address));
                        reply.answers.push(ResourceRecord::new(
                            question.qname.clone(),
                            CLASS::IN,
                            60,
                            data,
                        ));
                    }
                    None => *reply.rcode_mut() = RCODE::ServerFailure,
                }
            }
            (Some(host), _) if is_named(&host) => {}
            (host, kind) => {
                let host = host.filter(|it| !is_this_machine(it));
                if let (Some(host), QTYPE::TYPE(TYPE::A | TYPE::AAAA)) = (host, kind) {
                    let hint = Flag::AllowHost.with(host.to_string());
                    self.deny(match network.denial_of(&host, None) {
                        Some(rule) => Verdict::denied(host.to_string(), rule, None),
                        None => Verdict::denied(host.to_string(), "default", Some(hint)),
                    });
                }
                *reply.rcode_mut() = RCODE::NameError;
            }
        }
        reply.build_bytes_vec_compressed().ok()
    }
}
