//! One rank's way through all cases and sizes.

use std::io::stdout;

use allhands::cuda::Stream;
use allhands::{Communicator, Device, Result};

use super::crew::Crew;
use super::data::Data;
use super::launch::Ids;
use super::machine::Machine;
use super::memory::Memory;
use super::operation::name_of;
use super::options::{Options, TYPE_NAMES};
use super::report::{self, Report, Row};
use super::table;
use super::trial::{Cycles, Trial};

/// Runs the benchmark as `rank`, calling `on_progress` after each row. Rank 0 prints the table.
pub(super) fn run(
    options: &Options,
    machine: &Machine,
    ids: &Ids,
    rank: usize,
    on_progress: impl Fn(),
) -> Result<Report> {
    let (ranks, device) = (options.ranks(), machine.device(rank));
    let print = |text: String| {
        if rank == 0 && !options.json { report::write(stdout(), &text) } else { Ok(()) }
    };
    let crew = Crew::join(&ids.crew, rank, ranks)?;
    let stream =
        if let Device::Cuda(ordinal) = device { Some(Stream::new(ordinal)?) } else { None };
    let (bytes, registers) = (options.buffer_bytes(), options.local_register > 0);
    let memory = || Memory::new(device, stream.as_ref(), bytes, registers);
    let mut buffers = [memory()?, memory()?];
    let described = crew.lines(&machine.describe(rank)?)?;

    let free_before = machine.free_memory(rank)?;
    crew.barrier()?;
    let communicator = Communicator::new(&ids.timed, rank, ranks, &machine.config(rank))?;
    let mut report = Report {
        start_time: report::now(),
        device: machine.summary(options),
        ranks: described,
        memory: options
            .memory_report
            .is_on()
            .then_some(free_before.saturating_sub(machine.free_memory(rank)?)),
        rows: Vec::new(),
        expected_bandwidth: std::env::var("NCCL_TESTS_MIN_BW")
            .ok()
            .and_then(|text| text.parse().ok()),
    };
    let registered = buffers
        .iter_mut()
        .filter(|_| registers)
        .map(|each| communicator.register_raw(each.address().cast(), bytes));
    let _registrations = registered.collect::<Result<Vec<_>>>()?;
    print(table::header(&report, options))?;

    for case in options.cases() {
        let data = Data { case, ranks };
        let (cycles, element) = (Cycles::new(&data, rank), case.data_type.size());
        // Zeros can be faster than real data.
        buffers
            .iter_mut()
            .try_for_each(|each| each.fill((0, bytes), cycles.input(rank), 0, false))?;
        let repeats = if options.run_cycles == 0 { usize::MAX } else { options.run_cycles };
        for size in (0..repeats).flat_map(|_| options.sizes()) {
            let block_bytes = options.operation.block_bytes(size, element, ranks);
            let (communicator, crew, stream, buffers) =
                (&communicator, &crew, stream.as_ref(), &mut buffers);
            let mut trial = Trial {
                options,
                communicator,
                crew,
                stream,
                buffers,
                data: &data,
                cycles: &cycles,
                block_bytes,
                in_place: false,
            };
            let row = Row {
                size: block_bytes * options.operation.blocks(ranks),
                count: block_bytes / element,
                data_type: TYPE_NAMES[case.data_type as usize],
                redop: case.reduction.map_or("none".into(), name_of),
                root: case.root.map_or(-1, |root| root as isize),
                actual_iterations: options.iters,
                out_of_place: trial.measure()?,
                in_place: Trial { in_place: true, ..trial }.measure()?,
            };
            print(table::row(&row, options))?;
            report.rows.push(row);
            on_progress();
        }
    }
    // Freeing GPU memory waits for the whole GPU, which other ranks may share.
    crew.barrier()?;
    print(table::footer(&report)).map(|()| report)
}
