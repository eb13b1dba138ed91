use super::*;
use crate::{Collective, ErrorKind};

fn source(lines: &str) -> Source {
    let mut source = Source::default();
    source.offer_lines(lines, "nccl.conf");
    source
}

fn read(lines: &str) -> Result<Settings> {
    Settings::read(&source(lines))
}

#[test]
fn integers_take_c_syntax() {
    for (text, value) in [("16", 16), ("0x10", 16), ("020", 16), ("0", 0), (" 7 ", 7)] {
        assert_eq!(read(&format!("NCCL_MAX_CTAS={text}")).unwrap().max_ctas, Some(value));
    }
    assert!(read("NCCL_IB_GID_INDEX=-1").is_ok());
}

#[test]
fn a_bad_value_names_the_setting_and_its_choices() {
    for (line, choices) in [
        ("NCCL_DEBUG=loud", "VERSION, WARN, INFO"),
        ("NCCL_ALGO=rings", "Ring, Tree"),
        ("NCCL_ALGO=allreduce:ring;tree", "Ring, Tree"),
        ("NCCL_PROTO=allreduction:LL", "LL, LL128, Simple"),
        ("NCCL_P2P_DISABLE=yes", "0 or 1"),
        ("NCCL_MAX_CTAS=-3", "from 0 up"),
        ("NCCL_IB_TIMEOUT=soon", "an integer"),
    ] {
        let error = read(line).unwrap_err();
        let (name, message) = (line.split('=').next().unwrap(), error.to_string());
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(message.contains(name) && message.contains(choices), "{message}");
    }
}

#[test]
fn algorithm_lists_apply_per_collective() {
    let algorithms = read("NCCL_ALGO=ring,TREE;allreduce:^tree").unwrap().algorithms;
    let allows = |collective, name| algorithms.allowed(collective).contains(name);
    assert!(allows(Collective::Broadcast, AlgorithmName::Tree));
    assert!(!allows(Collective::Broadcast, AlgorithmName::Nvls));
    assert!(!allows(Collective::AllReduce, AlgorithmName::Tree));
    assert!(allows(Collective::AllReduce, AlgorithmName::Nvls));
}

#[test]
fn interface_filters_match_prefixes_unless_exact() {
    for (text, expected) in [
        ("eth", [true, true, false]),
        ("=eth1", [true, false, false]),
        ("^eth1", [false, false, true]),
        ("^=eth1", [false, true, true]),
        ("lo:1,eth10", [false, true, true]),
    ] {
        let filter =
            read(&format!("NCCL_SOCKET_IFNAME={text}")).unwrap().socket_interfaces.unwrap();
        assert_eq!(["eth1", "eth10", "lo"].map(|name| filter.allows(name)), expected, "{text}");
    }
}

#[test]
fn files_are_read_as_editors_save_them() {
    let text = "# note\r\nNCCL_DEBUG=info\r\n\r\nNCCL_HOSTID=a=b\r\nNCCL_DEBUG=warn";
    let marked = format!("\u{feff}{text}");
    let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), marked.as_bytes(), &utf16] {
        let settings = read(&source::decode(bytes)).unwrap();
        assert_eq!((settings.debug, settings.host_id.as_deref()), (Level::Info, Some("a=b")));
    }
}

#[test]
fn a_line_that_is_not_understood_is_reported() {
    let source = source("NCCL_DEBUG=INFO\nexport NCCL_ALGO=Ring\nNCCL_PROTO = LL");
    assert_eq!(source.entries().count(), 1);
    assert!(source.skipped()[0].starts_with("nccl.conf:2: ignoring"));
    assert!(source.skipped()[1].starts_with("nccl.conf:3: ignoring"));
}

#[test]
fn only_near_misses_get_a_suggestion() {
    let lines = "NCCL_DEBGU=1\nnccl_algo=ring\nNCCL_SOCKET_IF_NAME=lo\nNCCL_VERSION=2\n\
                 NCCL_HOME=/\nNCCL_TESTS_DEVICE=0\nNCCL_DEBUG=WARN";
    assert_eq!(
        misspellings(&source(lines)),
        [
            "NCCL_DEBGU is not a setting; did you mean NCCL_DEBUG?",
            "NCCL_SOCKET_IF_NAME is not a setting; did you mean NCCL_SOCKET_IFNAME?",
            "nccl_algo is not a setting; did you mean NCCL_ALGO?",
        ]
    );
}

#[test]
fn real_settings_of_nccl_are_no_misspellings_of_their_neighbours() {
    let lines =
        "NCCL_NVB_DISABLE=1\nNCCL_PAT_ENABLE=0\nNCCL_ENV_PLUGIN=none\nNCCL_P2P_NVL_CHUNKSIZE=1";
    assert!(misspellings(&source(lines)).is_empty());
}

#[test]
fn the_program_only_fills_gaps() {
    let mut source = source("NCCL_MAX_CTAS=4");
    source.offer_default("NCCL_MAX_CTAS", "8").unwrap();
    source.offer_default("NCCL_MAX_NCHANNELS", "6").unwrap();
    assert_eq!(Settings::read(&source).unwrap().most_blocks(), Some(4));
    assert!(source.offer_default("NCCL_MAX_CTA", "1").is_err());
}

#[test]
fn the_reference_page_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, reference_page()).unwrap();
    }
    assert_eq!(std::fs::read_to_string(path).unwrap(), reference_page(), "set UPDATE_DOCS=1");
}
