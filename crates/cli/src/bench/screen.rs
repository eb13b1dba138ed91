//! What rank 0 shows while it runs: the table, and beneath it on a terminal the progress.
//!
//! It draws between rows only, and has no thread, so it cannot disturb a timing.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use allhands::Result;
use rustix::fs::FileType;

use super::options::Options;
use super::report::{Report, Row};
use super::table;
use crate::output;

/// A shorter sweep shows no progress.
const LONG: Duration = Duration::from_secs(1);
const BAR_WIDTH: usize = 25;
const ERASE_LINE: &str = "\r\x1b[K";

pub(super) struct Screen<'a> {
    options: &'a Options,
    shows_table: bool,
    has_lost_reader: bool,
    progress: Option<Progress>,
}

struct Progress {
    start: Instant,
    rows_done: usize,
    /// None for a sweep without end.
    rows: Option<usize>,
    is_drawn: bool,
}

impl<'a> Screen<'a> {
    pub(super) fn new(options: &'a Options, rank: usize) -> Self {
        // What reads a pipe, such as `tee`, may write into the middle of our line.
        let is_piped = rustix::fs::fstat(io::stdout())
            .is_ok_and(|status| FileType::from_raw_mode(status.st_mode) == FileType::Fifo);
        let can_draw = io::stderr().is_terminal()
            && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
            && (options.json || !is_piped);
        let progress = (rank == 0 && can_draw).then(|| {
            let rows = options.cases().len() * options.sizes().count();
            let rows = rows.checked_mul(options.run_cycles).filter(|rows| *rows > 0);
            Progress { start: Instant::now(), rows_done: 0, rows, is_drawn: false }
        });
        Self { options, shows_table: rank == 0 && !options.json, has_lost_reader: false, progress }
    }

    fn print(&mut self, text: impl FnOnce(&Options) -> String) -> Result<()> {
        self.progress.iter_mut().for_each(Progress::erase);
        if self.shows_table && !self.has_lost_reader {
            self.has_lost_reader = !output::print_if_read(text(self.options))?;
        }
        Ok(())
    }

    pub(super) fn header(&mut self, report: &Report) -> Result<()> {
        self.print(|options| table::header(report, options))
    }

    pub(super) fn row(&mut self, row: &Row) -> Result<()> {
        self.print(|options| table::row(row, options))?;
        self.progress.iter_mut().for_each(Progress::advance);
        Ok(())
    }

    pub(super) fn footer(&mut self, report: &Report) -> Result<()> {
        self.print(|_| table::footer(report))
    }

    /// Whether further rows would go nowhere.
    pub(super) fn is_pointless(&self) -> bool {
        self.has_lost_reader && self.options.output_file.is_none() && self.options.plot.is_none()
    }
}

impl Progress {
    fn advance(&mut self) {
        self.rows_done += 1;
        let (done, elapsed) = (self.rows_done, self.start.elapsed());
        if elapsed < LONG {
            return;
        }
        let state = self.rows.map_or(format!("{done} rows"), |rows| {
            let bar = "=".repeat(BAR_WIDTH * done / rows);
            format!("[{bar:BAR_WIDTH$}] {done} of {rows} rows")
        });
        let (minutes, seconds) = (elapsed.as_secs() / 60, elapsed.as_secs() % 60);
        let _ = io::stderr().write_all(format!("{state} in {minutes}:{seconds:02} ").as_bytes());
        self.is_drawn = true;
    }

    fn erase(&mut self) {
        if std::mem::take(&mut self.is_drawn) {
            let _ = io::stderr().write_all(ERASE_LINE.as_bytes());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.erase();
    }
}
