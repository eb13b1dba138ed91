//! Keeps threads, and so the memory that they touch first, on certain CPUs.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Confines the calling thread until it is dropped. Threads started meanwhile stay confined.
#[must_use]
pub struct Confinement(Option<CpuSet>);

impl Confinement {
    /// With no `cpus`, or none that the kernel allows, nothing changes.
    pub fn to(cpus: &[usize]) -> Self {
        let mut set = CpuSet::new();
        cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| set.set(cpu));
        let before = if cpus.is_empty() { None } else { sched_getaffinity(None).ok() };
        Self(before.filter(|_| sched_setaffinity(None, &set).is_ok()))
    }
}

impl Drop for Confinement {
    fn drop(&mut self) {
        if let Some(before) = &self.0 {
            let _ = sched_setaffinity(None, before);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::allowed_cpus;

    #[test]
    fn threads_started_meanwhile_stay_confined_and_the_caller_does_not() {
        let all = allowed_cpus();
        let confined = Confinement::to(&all[..1]);
        let helper = std::thread::spawn(allowed_cpus);
        drop(confined);
        assert_eq!((helper.join().unwrap(), allowed_cpus()), (all[..1].to_vec(), all));
    }
}
