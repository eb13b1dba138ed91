//! The results as nccl-tests' table, which scripts read by column.

use super::operation::name_of;
use super::options::Options;
use super::report::{Measurement, Report, Row, now};

pub(super) fn header(report: &Report, options: &Options) -> String {
    let step = match options.stepfactor {
        0 | 1 => format!("{}(bytes)", options.stepbytes),
        factor => format!("{factor}(factor)"),
    };
    let time = if options.report_cputime.is_on() { "cputime" } else { "time" };
    let (mut names, mut units) =
        (vec![time, "algbw", "busbw", "#wrong"], vec!["(us)", "(GB/s)", "(GB/s)", ""]);
    if options.per_iter_timing.is_on() {
        names.extend(["i_min", "i_max", "i_p99", "i_cv%"]);
        units.extend(["(us)", "(us)", "(us)", ""]);
    }
    let (names, units) = (half(&names), half(&units));
    let stamp = if options.report_timestamps.is_on() { "            timestamp" } else { "" };
    let launcher = options.team.launcher.map(|name| format!(", under {name}"));
    let mut lines = vec![
        format!("allhands {} bench {}", env!("CARGO_PKG_VERSION"), name_of(options.operation())),
        format!(
            "nProcs {} nThread {} nGpus {} minBytes {} maxBytes {} step: {step} \
             warmup iters: {} iters: {} agg iters: {} validation: {} graph: {}",
            options.team.size,
            options.nthreads,
            options.ngpus,
            options.min_bytes(),
            options.max_bytes(),
            options.warmup_iters,
            options.iters,
            options.agg_iters,
            options.check,
            options.cudagraph,
        ),
        String::new(),
        format!("Using {}{}", report.device, launcher.unwrap_or_default()),
    ];
    lines.extend(report.ranks.iter().map(|rank| format!(" {rank}")));
    lines.extend([
        format!(
            "Start-up: {:.3} s for the communicator, {:.3} s in all",
            report.startup.communicator_seconds, report.startup.total_seconds
        ),
        String::new(),
        format!("{:50}{:^width$}{:^width$}", "", "out-of-place", "in-place", width = names.len()),
        format!("{}{names}{names}{stamp}", &lead(["size", "count", "type", "redop", "root"])[2..]),
        format!("{}{units}{units}", &lead(["(B)", "(elements)", "", "", ""])[2..]),
    ]);
    comments(&lines)
}

pub(super) fn row(row: &Row, options: &Options) -> String {
    let [size, count, root] =
        [row.size as isize, row.count as isize, row.root].map(|number| number.to_string());
    let stamp =
        if options.report_timestamps.is_on() { format!("  {}", now()) } else { String::new() };
    let lead = lead([&size, &count, row.data_type, &row.redop, &root]);
    format!("{lead}{}{}{stamp}\n", measurement(&row.out_of_place), measurement(&row.in_place))
}

pub(super) fn footer(report: &Report) -> String {
    let verdict = |is_good| if is_good { "OK" } else { "FAILED" };
    let mut lines = vec![
        format!(
            "Out of bounds values : {} {}",
            report.out_of_bounds(),
            verdict(report.out_of_bounds() == 0)
        ),
        format!(
            "Avg bus bandwidth    : {:.4} {}",
            report.average_bus_bandwidth(),
            report.is_fast_enough().map_or("", verdict)
        ),
    ];
    lines.extend(report.memory.map(|bytes| format!("Initialization memory: {} MiB", bytes >> 20)));
    lines.push(String::new());
    comments(&lines)
}

fn comments(lines: &[String]) -> String {
    lines.iter().map(|line| format!("# {line}").trim_end().to_owned() + "\n").collect()
}

fn lead([size, count, data_type, op, root]: [&str; 5]) -> String {
    format!("{size:>12}  {count:>12}  {data_type:>8}  {op:>6}  {root:>6}")
}

const WIDTHS: [usize; 8] = [7, 6, 6, 6, 7, 7, 7, 7];

fn half(cells: &[impl AsRef<str>]) -> String {
    cells.iter().zip(WIDTHS).map(|(cell, width)| format!("  {:>width$}", cell.as_ref())).collect()
}

fn measurement(measured: &Measurement) -> String {
    let wrong = measured.nwrong.map_or("N/A".into(), |wrong| wrong.to_string());
    let mut cells =
        vec![fit(measured.time, 7), fit(measured.alg_bw, 6), fit(measured.bus_bw, 6), wrong];
    if let Some(spread) = &measured.spread {
        cells.extend(
            [spread.i_min, spread.i_max, spread.i_p99, spread.i_cv].map(|value| fit(value, 7)),
        );
    }
    half(&cells)
}

/// With as many of two decimals as fit in `width`.
fn fit(value: f64, width: usize) -> String {
    let mut forms = [2, 1].into_iter().map(|decimals| format!("{value:.decimals$}"));
    forms.find(|text| text.len() <= width).unwrap_or_else(|| format!("{value:.0}"))
}
