//! The address on which a rendezvous listens.

use std::net::SocketAddr;

use allhands_core::settings::{Family, Settings};
use allhands_core::{Cause, Error, ErrorKind, Result};
use allhands_sys::machine::Interface;

pub(crate) fn choose(interfaces: &[Interface], settings: &Settings) -> Result<Interface> {
    let usable = |interface: &&Interface| {
        let family = match interface.address {
            SocketAddr::V4(_) => Family::V4,
            // Such an address means nothing without a scope, which only this machine knows.
            SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() => return false,
            SocketAddr::V6(_) => Family::V6,
        };
        settings.socket_family.is_none_or(|wanted| wanted == family)
            && settings
                .socket_interfaces
                .as_ref()
                .is_none_or(|filter| filter.allows(&interface.name))
    };
    let best = interfaces
        .iter()
        .filter(usable)
        .min_by_key(|each| (preference(&each.name), each.address.is_ipv6()));
    best.cloned().ok_or_else(|| {
        let present: Vec<_> =
            interfaces.iter().map(|each| format!("{} {}", each.name, each.address.ip())).collect();
        let message = format!("no usable network interface among [{}]", present.join(", "));
        Error::new(ErrorKind::InvalidUsage, message).because(Cause::NoSocketInterface)
    })
}

/// Lower is better: InfiniBand, then the rest, then what seldom leads to another machine.
fn preference(name: &str) -> usize {
    let ranks = [("ib", 0), ("docker", 2), ("lo", 3), ("virbr", 4)];
    ranks.iter().find(|(prefix, _)| name.starts_with(prefix)).map_or(1, |(_, rank)| *rank)
}

#[cfg(test)]
mod tests {
    use allhands_core::settings::Source;

    use super::*;

    fn chosen(settings: &[(&str, &str)]) -> Result<String> {
        let interfaces = [
            ("lo", "127.0.0.1:0"),
            ("docker0", "172.17.0.1:0"),
            ("eth0", "[fe80::1]:0"),
            ("eth0", "[2001:db8::1]:0"),
            ("eth0", "192.0.2.1:0"),
        ];
        let interfaces = interfaces
            .map(|(name, at)| Interface { name: name.into(), address: at.parse().unwrap() });
        let mut source = Source::default();
        settings.iter().for_each(|(name, text)| source.offer_default(name, text).unwrap());
        Ok(choose(&interfaces, &Settings::read(&source)?)?.address.ip().to_string())
    }

    #[test]
    fn bridges_and_loopback_come_last_unless_asked_for() {
        assert_eq!(chosen(&[]).unwrap(), "192.0.2.1");
        assert_eq!(chosen(&[("NCCL_SOCKET_FAMILY", "AF_INET6")]).unwrap(), "2001:db8::1");
        assert_eq!(chosen(&[("NCCL_SOCKET_IFNAME", "lo")]).unwrap(), "127.0.0.1");
        assert_eq!(chosen(&[("NCCL_SOCKET_IFNAME", "^eth")]).unwrap(), "172.17.0.1");
        let error = chosen(&[("NCCL_SOCKET_IFNAME", "ib")]).unwrap_err();
        assert_eq!(error.cause(), Some(Cause::NoSocketInterface));
    }
}
