//! A training loop that loses a rank and finishes: `cargo run --example survive`.
//!
//! Four processes fit a line by gradient descent. Rank 0 dies half-way.

use std::error::Error;
use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::{env, process};

use allhands::{Communicator, Config, Device, ErrorKind, Recovered, ReduceOp, UniqueId};

const RANKS: usize = 4;
const STEPS: u32 = 400;
const SAMPLES: usize = 120;

#[derive(Default)]
struct Model {
    steps: u32,
    /// Slope and intercept.
    weights: [f64; 2],
}

impl Model {
    /// It changes nothing unless it succeeds.
    fn step(&mut self, communicator: &Communicator) -> allhands::Result<()> {
        let ([slope, intercept], mut gradient) = (self.weights, [0.0; 2]);
        for sample in (communicator.rank()..SAMPLES).step_by(communicator.size()) {
            let x = sample as f64 / SAMPLES as f64;
            let miss = slope * x + intercept - (3.0 * x + 1.0);
            gradient = [gradient[0] + miss * x, gradient[1] + miss];
        }
        communicator.all_reduce_in_place(&mut gradient, ReduceOp::Sum)?;
        self.weights = [0, 1].map(|index| self.weights[index] - gradient[index] / SAMPLES as f64);
        self.steps += 1;
        Ok(())
    }

    /// A failed step may have finished on some ranks only, so all take the first one's state.
    fn align(&mut self, communicator: &Communicator) -> allhands::Result<()> {
        let mut state = [self.steps.into(), self.weights[0], self.weights[1]];
        communicator.broadcast_in_place(&mut state, 0)?;
        *self = Self { steps: state[0] as u32, weights: [state[1], state[2]] };
        Ok(())
    }
}

fn train(id: &UniqueId, rank: usize) -> allhands::Result<()> {
    let mut communicator = Communicator::new(id, rank, RANKS, &Config::new(Device::Host))?;
    let mut model = Model::default();
    loop {
        let outcome = model.align(&communicator).and_then(|()| {
            while model.steps < STEPS {
                if rank == 0 && model.steps == STEPS / 2 {
                    process::exit(9);
                }
                model.step(&communicator)?;
            }
            Ok(())
        });
        match outcome {
            Ok(()) => break,
            Err(error) if error.kind() == ErrorKind::Remote => {
                let Recovered { communicator: survivors, lost, .. } = communicator.recover()?;
                communicator = survivors;
                if communicator.rank() == 0 {
                    println!("{error}\nCarrying on from step {} without {lost:?}.", model.steps);
                }
            }
            Err(error) => return Err(error),
        }
    }
    if communicator.rank() == 0 {
        let ([slope, intercept], size) = (model.weights, communicator.size());
        println!("{size} ranks found y = {slope:.3} x + {intercept:.3}.");
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    if let Some(rank) = env::args().nth(1) {
        let mut id = [0; UniqueId::BYTES];
        io::stdin().read_exact(&mut id)?;
        return Ok(train(&UniqueId::from_bytes(&id)?, rank.parse()?)?);
    }
    let (id, mut children) = (UniqueId::loopback()?, Vec::new());
    for rank in 0..RANKS {
        let mut child = Command::new(env::current_exe()?)
            .arg(rank.to_string())
            .stdin(Stdio::piped())
            .spawn()?;
        child.stdin.take().ok_or("no pipe")?.write_all(&id.to_bytes())?;
        children.push(child);
    }
    for (rank, child) in children.iter_mut().enumerate() {
        if !child.wait()?.success() && rank != 0 {
            return Err(format!("rank {rank} failed").into());
        }
    }
    Ok(())
}
