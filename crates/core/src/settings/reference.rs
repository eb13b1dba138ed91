//! Generates `docs/settings.md`.

use super::{declared, inert};

const HEAD: &str = "\
# Settings

<!-- Generated from crates/core/src/settings. Run `UPDATE_DOCS=1 cargo test -p allhands-core`. -->

A setting comes from the first of these that has it:

1. the environment;
2. the file that `NCCL_CONF_FILE` names, or else `~/.nccl.conf`;
3. `/etc/nccl.conf`;
4. the program, through `Config::set` or `ncclConfig_t`.

A file holds `NAME=VALUE` lines and `#` comments. Values are not unquoted. An empty value means
unset, words match in any case, and integers take C's syntax (`0x10`, `020`).

Settings are read whenever a unique id or a communicator is made, except that the first reading
fixes the `NCCL_DEBUG*` ones for the process. A bad value fails that call with an error that names
the setting and its choices. An unknown name is ignored, with a warning if it is a near miss of a
known one. `NCCL_ALGO`, `NCCL_PROTO` and `ALLHANDS_DETERMINISTIC` must be the same on all ranks.

## Honoured

| Name | Default | Effect | Values |
| --- | --- | --- | --- |
";

/// The reference page, in Markdown.
pub fn reference_page() -> String {
    let mut page = String::from(HEAD);
    for (setting, choices) in declared::HONOURED {
        let default = match setting.default {
            "" => "unset".to_owned(),
            text => format!("`{text}`"),
        };
        let (name, help) = (setting.name, setting.help.trim());
        page += &format!("| `{name}` | {default} | {help} | {} |\n", choices());
    }
    page += "\n## Accepted and without effect\n\n| Names | Why |\n| --- | --- |\n";
    for group in inert::GROUPS {
        let names: Vec<_> = group.names().map(|name| format!("`{name}`")).collect();
        page += &format!("| {} | {} |\n", names.join(", "), group.reason);
    }
    page
}
