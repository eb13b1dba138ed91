//! NCCL's topology XML.

mod parse;
mod write;

pub(crate) use parse::find;

/// Makes text safe as an attribute or as content, in any XML.
pub fn escape_xml(text: &str) -> String {
    let text = text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), " ");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
