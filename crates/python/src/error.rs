//! Errors as the exceptions of `allhands._errors`.

use allhands::{Cause, Error, ErrorKind};
use pyo3::prelude::*;

pyo3::import_exception!(allhands._errors, ArgumentError);

pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for allhands::Result<T> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| Python::attach(|py| exception(py, &error).unwrap_or_else(|own| own)))
    }
}

#[cold]
fn exception(py: Python<'_>, error: &Error) -> PyResult<PyErr> {
    let class = match error.kind() {
        _ if error.cause() == Some(Cause::RankLateOrStuck) => "Timeout",
        ErrorKind::InvalidArgument => "ArgumentError",
        ErrorKind::InvalidUsage => "UsageError",
        ErrorKind::Remote => "PeerError",
        _ => "Error",
    };
    let exception = py.import("allhands._errors")?.getattr(class)?.call1((error.to_string(),))?;
    exception.setattr("cause", error.cause().map(Cause::id))?;
    exception.setattr("rank", error.rank())?;
    exception.setattr("peer", error.peer())?;
    exception.setattr("link", error.link())?;
    exception.setattr("advice", error.advice())?;
    Ok(PyErr::from_value(exception))
}
