//! The element types of arrays, and which of ours carries each.

use std::fmt;

use allhands::{DataType, ReduceOp};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

/// A type as DLPack describes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Element {
    pub(crate) code: u8,
    pub(crate) bits: usize,
}

pub(crate) const INT: u8 = 0;
pub(crate) const UINT: u8 = 1;
pub(crate) const FLOAT: u8 = 2;
const BFLOAT: u8 = 4;
pub(crate) const COMPLEX: u8 = 5;
pub(crate) const BOOL: u8 = 6;
const FLOAT8_E4M3FN: u8 = 10;
const FLOAT8_E5M2: u8 = 12;

impl Element {
    pub(crate) fn bytes(self) -> usize {
        self.bits / 8
    }

    fn native(self) -> Option<DataType> {
        Some(match (self.code, self.bits) {
            (INT, 8) => DataType::I8,
            (INT, 32) => DataType::I32,
            (INT, 64) => DataType::I64,
            (UINT, 8) => DataType::U8,
            (UINT, 32) => DataType::U32,
            (UINT, 64) => DataType::U64,
            (FLOAT, 16) => DataType::F16,
            (FLOAT, 32) => DataType::F32,
            (FLOAT, 64) => DataType::F64,
            (BFLOAT, 16) => DataType::BF16,
            (FLOAT8_E4M3FN, 8) => DataType::F8E4M3,
            (FLOAT8_E5M2, 8) => DataType::F8E5M2,
            _ => return None,
        })
    }

    /// The type as which it is moved.
    pub(crate) fn carrier(self) -> DataType {
        self.native().unwrap_or(DataType::U8)
    }

    /// The type and the operation that compute `op`.
    pub(crate) fn reduction(self, op: ReduceOp) -> PyResult<(DataType, ReduceOp)> {
        use ReduceOp::*;
        let found = match (self.code, op) {
            (BOOL, Sum | Max) => Some((DataType::U8, Max)),
            (BOOL, Product | Min) => Some((DataType::U8, Min)),
            (COMPLEX, Sum | Average) => {
                Self { code: FLOAT, bits: self.bits / 2 }.native().zip(Some(op))
            }
            _ => self.native().zip(Some(op)),
        };
        found.ok_or_else(|| {
            let op = format!("{op:?}").to_lowercase();
            PyTypeError::new_err(format!("cannot take the {op} of {self} arrays"))
        })
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { code, bits } = *self;
        match (self.native(), code) {
            (Some(native), _) => native.fmt(f),
            (_, BOOL) => f.write_str("bool"),
            (_, INT) => write!(f, "int{bits}"),
            (_, UINT) => write!(f, "uint{bits}"),
            (_, FLOAT) => write!(f, "float{bits}"),
            (_, COMPLEX) => write!(f, "complex{bits}"),
            _ => write!(f, "{bits}-bit DLPack type {code}"),
        }
    }
}
