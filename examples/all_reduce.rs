//! Estimates pi on all processes of a job.
//!
//!     cargo build --release --example all_reduce
//!     mpirun -np 4 target/release/examples/all_reduce    # or srun, torchrun --no-python, or alone

use allhands::{Communicator, Config, Device, Launcher, ReduceOp, UniqueId};

const SLICES: usize = 1_000_000;

fn main() -> allhands::Result<()> {
    let mut launcher = Launcher::detect()?;
    let (id, rank, size) = match &mut launcher {
        Some(job) => (job.share_id()?, job.rank(), job.size()),
        None => (UniqueId::loopback()?, 0, 1),
    };
    let world = Communicator::new(&id, rank, size, &Config::new(Device::Host))?;

    // Each rank takes its share of the area under 4 / (1 + x * x).
    let middles = (rank..SLICES).step_by(size).map(|slice| (slice as f64 + 0.5) / SLICES as f64);
    let mut area = [middles.map(|x| 4.0 / (1.0 + x * x)).sum::<f64>() / SLICES as f64];
    world.all_reduce_in_place(&mut area, ReduceOp::Sum)?;

    if rank == 0 {
        println!("pi is {:.9} on {size} ranks", area[0]);
    }
    Ok(())
}
