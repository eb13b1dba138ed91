//! CUDA and the links between GPUs.

use allhands_core::Cause::*;

use super::machine::is_garbled;
use crate::Confidence::*;
use crate::codes::cuda_number;
use crate::event::Event;
use crate::signs::Sign;
use crate::verdict::{Found, Verdict};
use crate::{Finding, Log};

const OUT_OF_MEMORY: &[&str] = &["out of memory"];

/// CUDA errors that any later call reports, wherever they arose.
const STICKY: &[&str] =
    &["illegal", "launch failure", "device-side assert", "uncorrectable", "misaligned"];

pub(super) fn duplicate(log: &Log) -> Option<Verdict<'_>> {
    Some(log.find(Sign::DuplicateGpu)?.blame(DuplicateGpu, High, DuplicateGpu.meaning()))
}

pub(super) fn old_driver(log: &Log) -> Option<Verdict<'_>> {
    let phrases = [
        "is insufficient",
        "InsufficientDriver",
        "unsupported toolchain",
        "in the installed CUDA driver",
        "unsupported display driver",
        "forward compatibility",
    ];
    let stated = log.saying(Sign::CudaError, &phrases).or(log.find(Sign::OldDriver));
    let driver = log.find(Sign::DriverVersion);
    let build = log.saying(Sign::Version, &["+cuda"]);
    let supported =
        driver.as_ref().and_then(|it| it.first().number(regex!(r"DriverVersion (\d+)")));
    let needed = build.as_ref().and_then(|it| it.first().number(regex!(r"\+cuda(\d+)")));
    let is_behind = supported.zip(needed).is_some_and(|(has, needs)| has / 1000 < needs);
    let confidence = if stated.is_some() { High } else { Low };
    let errors = stated.or_else(|| cuda_errors(log).filter(|_| is_behind))?;
    let summary = "The program was built for a newer CUDA than the driver supports.";
    Some(errors.blame(CudaDriverTooOld, confidence, summary).citing(driver).citing(build))
}

pub(super) fn architecture(log: &Log) -> Option<Verdict<'_>> {
    let phrases =
        ["invalid device function", "no kernel image", "named symbol not found", "NO_BINARY"];
    let errors = log.saying(Sign::CudaError, &phrases)?;
    let summary = "The binary holds no kernels for this GPU's architecture.";
    Some(errors.blame(GpuArchNotBuilt, High, summary).citing(log.find(Sign::Version)))
}

pub(super) fn host_buffers(log: &Log) -> Option<Verdict<'_>> {
    let verdict =
        if let Some(errors) = log.select(|it| it.sign == Sign::ShmSegment && is_garbled(it)) {
            let summary =
                "cuMem host buffers work on some ranks only, and the others misread their handles.";
            let cause = log.saying(Sign::Fallout, &["Call to open"]);
            errors.blame(CumemHostAllocBroken, High, summary).citing(cause)
        } else if let Some(errors) = log.select(|event| is_from_host_buffer(log, event)) {
            errors.blame(
                CumemHostAllocBroken,
                High,
                "CUDA failed to allocate or share a host buffer through cuMem.",
            )
        } else {
            let frames = log.find(Sign::CumemFrame)?;
            let summary = "NCCL crashed while it allocated a host buffer through cuMem.";
            log.find(Sign::Crashed)?.blame(CumemHostAllocBroken, High, summary).citing(frames)
        };
    Some(verdict.amend(Finding::nvidia_nccl_only))
}

/// From 2.23 the first function of alloc.h allocates these buffers, and shm.cc shares them. Only
/// those two call the driver API on that path, whose errors have numbers.
fn is_from_host_buffer(log: &Log, event: &Event) -> bool {
    if event.sign != Sign::CudaError || cuda_number(event).is_none() || event.says(STICKY) {
        return false;
    }
    let version = log.version();
    let first_function = if version.is_some() { 30..95 } else { 50..80 };
    version.is_none_or(|version| version >= (2, 23, 0))
        && (event.line_in("shm.cc").is_some()
            || event.line_in("alloc.h").is_some_and(|line| first_function.contains(&line)))
}

pub(super) fn memory(log: &Log) -> Option<Verdict<'_>> {
    let errors = log.find_any(&[Sign::CudaError, Sign::PeerAccess]).and_then(|all| {
        // PyTorch repeats the error without its origin.
        let is_host_memory = all.iter().any(|event| is_from_host_buffer(log, event));
        all.that(|it| it.says(OUT_OF_MEMORY) && !it.says(&["1EB"]) && !is_host_memory)
    });
    if let Some(errors) = errors {
        let verdict = errors.blame(GpuOutOfMemory, High, "A GPU ran out of memory.");
        return Some(verdict.citing(log.find(Sign::GpuAllocation)));
    }
    let errors = log.find(Sign::GpuAllocation).filter(|_| !log.has(Sign::CudaError))?;
    Some(errors.blame(GpuOutOfMemory, Medium, "NCCL could not allocate GPU memory."))
}

/// NVSwitch within a machine, and IMEX between machines.
pub(super) fn fabric(log: &Log) -> Option<Verdict<'_>> {
    let no_channel = "NVLink joins the machines, but the process cannot use an IMEX channel.";
    if let Some(errors) = log.find(Sign::NoImex) {
        let refusal = log.saying(Sign::CudaError, &["not permitted", "not supported"]);
        return Some(errors.blame(ImexNotConfigured, High, no_channel).citing(refusal));
    }
    let not_ready =
        log.saying(Sign::CudaError, &["not yet initialized", "SYSTEM_NOT_READY", "SystemNotReady"]);
    if let Some(errors) = not_ready.or(log.find(Sign::FabricManager)) {
        return Some(errors.blame(
            FabricManagerFault,
            High,
            "The NVSwitch fabric is not in working order.",
        ));
    }
    let errors = cuda_errors(log)?;
    let clique = log.find(Sign::Mnnvl);
    let crosses_machines = clique.is_some() && log.spans_machines();
    let is_refusal = |event: &Event| {
        cuda_number(event) == Some(800)
            || crosses_machines
                && cuda_number(event) != Some(101)
                && log.passes_through(event, "p2p.cc")
    };
    if let Some(errors) = errors.that(is_refusal) {
        return Some(errors.blame(ImexNotConfigured, Medium, no_channel).citing(clique));
    }
    let errors = errors.that(|event| event.line_in("nvls.cc").is_some())?;
    let summary = "NVLink multicast (NVLS) could not be set up, as happens after the Fabric Manager is restarted.";
    Some(errors.blame(FabricManagerFault, Medium, summary))
}

pub(super) fn peer_access(log: &Log) -> Option<Verdict<'_>> {
    let summary = "NCCL chose direct access between two GPUs, and CUDA refused it.";
    let stated = log.select(|event| match event.sign {
        Sign::PeerAccess => !event.says(OUT_OF_MEMORY) && !event.says(STICKY),
        Sign::CudaError => event.says(&["peer access", "peer mapping"]),
        _ => false,
    });
    if let Some(errors) = stated {
        return Some(errors.blame(P2pBroken, High, summary));
    }
    let errors = cuda_errors(log)?;
    if let Some(errors) = errors.that(|event| event.line_in("p2p.cc").is_some()) {
        return Some(errors.blame(P2pBroken, Medium, summary));
    }
    // This is where the first copy to a peer's buffer is waited for.
    Some(
        errors
            .that(|event| event.line_in("transport.cc").is_some())?
            .blame(P2pBroken, Low, summary),
    )
}

/// The CUDA errors that are about the call that reports them, and are not for lack of memory.
fn cuda_errors(log: &Log) -> Option<Found<'_>> {
    log.find(Sign::CudaError)?.that(|event| !event.says(OUT_OF_MEMORY) && !event.says(STICKY))
}

/// Every rank made the first call, and still it timed out: the data did not move.
pub(super) fn stalled_peer_access(log: &Log) -> Option<Verdict<'_>> {
    let timeouts = log.find(Sign::Watchdog)?;
    let links = log.saying(Sign::Transport, &["via P2P"]);
    let blocked = log.find_any(&[Sign::AcsOn, Sign::IommuFault]);
    let first = timeouts.that(|event| event.says(&["SeqNum=1,"]));
    let waiting = first.map_or(0, |first| first.distinct(Event::rank).len() as u64);
    let all_came = waiting >= log.rank_count().unwrap_or(2).max(2);
    let is_stalled = all_came && links.is_some() && !log.spans_machines();
    if !is_stalled && blocked.is_none() || log.has_full_nvlink() {
        return None;
    }
    let summary =
        "A collective stalled, as it does when ACS or the IOMMU drops writes between GPUs.";
    let confirm = "Run again with `NCCL_P2P_DISABLE=1`, which should work; `sudo lspci -vvv | grep ACSCtl` shows SrcValid+ where ACS is on.";
    let verdict =
        timeouts.blame(AcsBreaksGpudirect, Medium, summary).amend(|it| it.confirm(confirm));
    Some(verdict.citing(links).citing(blocked))
}

pub(super) fn no_nvls(log: &Log) -> Option<Verdict<'_>> {
    let summary = "NVLink multicast (NVLS) could not be set up, so NCCL runs without it.";
    Some(log.find(Sign::NvlsSkipped)?.blame(FabricManagerFault, Medium, summary))
}
