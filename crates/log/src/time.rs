//! Timestamps in `strftime`'s notation, with `%Nf` for fractions of a second.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::time::{SystemTime, UNIX_EPOCH};

pub(crate) fn now(format: &str) -> String {
    let since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let format = CString::new(with_fraction(format, since.subsec_nanos())).unwrap_or_default();
    let seconds = since.as_secs() as libc::time_t;
    let (mut local, mut text) = (MaybeUninit::zeroed(), [0u8; 256]);
    // SAFETY: each pointer is to a live value of the right type, and `text`'s length is given.
    let length = unsafe {
        libc::localtime_r(&seconds, local.as_mut_ptr());
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), local.as_ptr())
    };
    String::from_utf8_lossy(&text[..length]).into_owned()
}

fn with_fraction(format: &str, nanos: u32) -> String {
    let fraction = format!("{nanos:09}");
    (1..=9).fold(format.to_owned(), |text, digits| {
        text.replace(&format!("%{digits}f"), &fraction[..digits])
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn fractions_have_the_digits_asked_for() {
        assert_eq!(super::with_fraction("%T.%3f %9f", 12_345_678), "%T.012 012345678");
    }
}
