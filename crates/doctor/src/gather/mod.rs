//! Looks at this machine, without root and without changing it.

mod driver;
mod libraries;

use std::collections::BTreeMap;
use std::fs::File;
use std::net::IpAddr;
use std::time::Duration;

use allhands_control::Network;
use allhands_core::settings::{Source, misspellings};
use allhands_core::{Error, Result};
use allhands_sys::machine::{self, Interface};
use allhands_verbs::Survey;
use rustix::fs::{Access, access, statvfs};
use rustix::process::{Resource, getrlimit};

use crate::settings::{is_known, lenient};
use crate::snapshot::{Machine, Setting, Shm};

/// The driver gets `patience` to describe the GPUs, while the rest is read.
pub(crate) fn this_machine(source: &Source, patience: Duration) -> Result<Machine> {
    let inquiry = driver::Inquiry::start(patience)?;
    let settings = lenient(source.entries().map(|(name, text, _)| (name, text)));
    let mut interfaces = machine::interfaces()?;
    interfaces.retain(|each| !is_link_local_v6(each));
    let (rdma, libraries) = (Survey::of_this_machine(), libraries::find());
    let (driver, topology) = inquiry.finish();
    let mut setting_warnings = warnings(source);
    if let Some(path) = &settings.topo_file
        && let Err(error) = File::open(path)
    {
        setting_warnings
            .push(Error::system(format!("read NCCL_TOPO_FILE={path}"), error).to_string());
    }
    Ok(Machine {
        name: settings.host_id.clone().unwrap_or_else(machine::host_name),
        allhands: env!("CARGO_PKG_VERSION").into(),
        kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
        shm: shm(),
        open_files: getrlimit(Resource::Nofile).current,
        settings: without_secrets(source),
        setting_warnings,
        interfaces,
        chosen_interfaces: Network::new(&settings).map_or(Vec::new(), |it| it.interfaces().into()),
        libraries,
        driver,
        rdma,
        topology,
    })
}

fn is_link_local_v6(interface: &Interface) -> bool {
    matches!(interface.address.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local())
}

fn shm() -> Option<Shm> {
    let facts = statvfs("/dev/shm").ok()?;
    let refusal = access("/dev/shm", Access::WRITE_OK | Access::EXEC_OK).err();
    Some(Shm {
        size: facts.f_blocks.saturating_mul(facts.f_frsize),
        free: facts.f_bavail.saturating_mul(facts.f_frsize),
        write_error: refusal.map(|error| error.to_string()),
    })
}

fn without_secrets(source: &Source) -> BTreeMap<String, Setting> {
    let setting = |(name, text, origin): (&str, &str, &str)| {
        let text = is_public(name, text).then(|| text.into());
        (name.into(), Setting { text, origin: origin.into() })
    };
    source.entries().map(setting).collect()
}

/// An unknown name may be a misspelt secret or a site's token, so it keeps only a short number.
fn is_public(name: &str, text: &str) -> bool {
    const SECRET_WORDS: [&str; 6] = ["ALLHANDS", "TOKEN", "SECRET", "KEY", "PASS", "AUTH"];
    if is_known(name) {
        return name != "ALLHANDS_SECRET";
    }
    let is_number = text.len() <= 12 && text.chars().all(|c| matches!(c, '0'..='9' | '.' | '-'));
    is_number && !SECRET_WORDS.iter().any(|word| name.to_ascii_uppercase().contains(word))
}

/// A line that was skipped may hold a secret, so its quotation is cut out.
fn warnings(source: &Source) -> Vec<String> {
    let skipped = source.skipped().iter().map(|text| match text.split_once('"') {
        Some((before, rest)) => {
            format!("{before}this line{}", rest.rsplit_once('"').map_or("", |(_, after)| after))
        }
        None => text.clone(),
    });
    misspellings(source).into_iter().chain(skipped).collect()
}
