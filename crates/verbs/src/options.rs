//! The `NCCL_IB_*` settings, checked.

use std::fmt::Debug;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use allhands_core::settings::{Family, Settings};
use allhands_core::{Error, Result};

use crate::gid::{RoceVersion, Search, Subnet};

pub(crate) const MOST_QUEUE_PAIRS: usize = 128;

#[derive(Clone)]
pub(crate) struct Options {
    pub(crate) ports: Option<PortFilter>,
    pub(crate) search: Search,
    pub(crate) timeout: u8,
    pub(crate) retries: u8,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: u8,
    pub(crate) partition_key: u16,
    pub(crate) queue_pairs: usize,
    /// `None` is "where it is offered".
    pub(crate) relaxed_ordering: Option<bool>,
    pub(crate) dma_buf: bool,
}

impl Options {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let ordering = settings.ib_relaxed_ordering;
        Ok(Self {
            ports: settings.ib_hca.as_deref().map(PortFilter::parse).transpose()?,
            search: search(settings)?,
            // As in NCCL, a timeout over 31 is endless, which verbs spells 0.
            timeout: match settings.ib_timeout {
                32.. => 0,
                timeout => within("NCCL_IB_TIMEOUT", timeout, 0..=31)?,
            },
            // Scripts often ask for more than the field's three bits hold, meaning "the most".
            retries: within("NCCL_IB_RETRY_CNT", settings.ib_retries.min(7), 0..=7)?,
            // NCCL writes "unset" as -1.
            service_level: within("NCCL_IB_SL", settings.ib_service_level.max(0), 0..=15)?,
            traffic_class: within("NCCL_IB_TC", settings.ib_traffic_class.max(0), 0..=255)?,
            partition_key: within("NCCL_IB_PKEY", settings.ib_partition_key, 0..=u16::MAX)?,
            queue_pairs: within(
                "NCCL_IB_QPS_PER_CONNECTION",
                settings.ib_queue_pairs,
                1..=MOST_QUEUE_PAIRS,
            )?,
            relaxed_ordering: [Some(false), Some(true), None]
                [within::<usize>("NCCL_IB_PCI_RELAXED_ORDERING", ordering, 0..=2)?],
            dma_buf: settings.dma_buf != 0,
        })
    }
}

fn search(settings: &Settings) -> Result<Search> {
    let subnet = settings.ib_address_range.as_deref().map(subnet).transpose()?;
    let family = match settings.ib_address_family.as_deref().map(str::trim) {
        None => None,
        Some(text) if text.eq_ignore_ascii_case("AF_INET") => Some(Family::V4),
        Some(text) if text.eq_ignore_ascii_case("AF_INET6") => Some(Family::V6),
        Some(text) => return Err(invalid("NCCL_IB_ADDR_FAMILY", text, "AF_INET or AF_INET6")),
    };
    let version = match settings.ib_roce_version {
        1 => RoceVersion::V1,
        2 => RoceVersion::V2,
        other => return Err(invalid("NCCL_IB_ROCE_VERSION_NUM", other, "1 or 2")),
    };
    Ok(Search { index: settings.ib_gid_index.try_into().ok(), version, family, subnet })
}

fn subnet(text: &str) -> Result<Subnet> {
    let parse = || {
        let (address, bits) = text.trim().split_once('/')?;
        Subnet::new(address.parse::<IpAddr>().ok()?, bits.parse().ok()?)
    };
    parse().ok_or_else(|| invalid("NCCL_IB_ADDR_RANGE", text, "a range such as 10.0.0.0/8"))
}

fn within<T>(name: &str, value: i64, range: RangeInclusive<T>) -> Result<T>
where
    T: TryFrom<i64> + PartialOrd + Debug,
{
    let fitting = T::try_from(value).ok().filter(|value| range.contains(value));
    fitting
        .ok_or_else(|| invalid(name, value, &format!("{:?} to {:?}", range.start(), range.end())))
}

fn invalid(name: &str, value: impl Debug, expected: &str) -> Error {
    Error::invalid_argument(format!("{name}={value:?} is not valid: expected {expected}"))
}

/// The value of `NCCL_IB_HCA`.
#[derive(Clone)]
pub struct PortFilter {
    entries: Vec<(String, Option<u8>)>,
    pub(crate) excludes: bool,
    is_exact: bool,
}

impl PortFilter {
    /// Fails if `text` is not a list of ports.
    pub fn parse(text: &str) -> Result<Self> {
        let excluded = text.trim().strip_prefix('^');
        let list = excluded.unwrap_or(text.trim());
        let exact = list.strip_prefix('=');
        // NCCL's rail and plane may follow the port; they mean nothing here.
        let entry = |entry: &str| {
            let mut fields = entry.split(':').map(str::trim);
            let name = fields.next().filter(|name| !name.is_empty())?;
            let port = fields.next().filter(|port| !matches!(*port, "" | "-1"));
            Some((name.to_owned(), port.map(str::parse).transpose().ok()?))
        };
        let entries = exact.unwrap_or(list).split(',').filter(|entry| !entry.trim().is_empty());
        let entries = entries.map(entry).collect::<Option<_>>();
        Ok(Self {
            entries: entries
                .ok_or_else(|| invalid("NCCL_IB_HCA", text, "a comma list of name[:port]"))?,
            excludes: excluded.is_some(),
            is_exact: exact.is_some(),
        })
    }

    /// Whether `port` of `device` may be used.
    pub fn allows(&self, device: &str, port: u8) -> bool {
        let fits = |(name, number): &(String, Option<u8>)| {
            let is_named = if self.is_exact { device == name } else { device.starts_with(name) };
            is_named && number.is_none_or(|number| number == port)
        };
        self.entries.is_empty() || self.entries.iter().any(fits) != self.excludes
    }
}
