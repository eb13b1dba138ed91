//! Runs `c/contract.c` against the shared library. It is compiled with our header, or with the one
//! in the folder that `NCCL_INCLUDE` names.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

/// A folder with the program, and the library under its SONAME.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("from-c-{}", std::process::id()));
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    let library = env::current_exe().unwrap().with_file_name("libnccl.so");
    std::os::unix::fs::symlink(&library, folder.join("libnccl.so.2")).unwrap();
    let headers = env::var("NCCL_INCLUDE").unwrap_or(format!("{CRATE}/include"));
    let mut compile = Command::new(env::var("CC").unwrap_or("cc".into()));
    compile.current_dir(CRATE).args([
        "-std=c11",
        "-Wall",
        "-Werror",
        "-I",
        &headers,
        "-Itests/c/no-cuda",
    ]);
    compile
        .arg("tests/c/contract.c")
        .arg(library)
        .args(["-pthread", "-ldl", "-o"])
        .arg(folder.join("contract"));
    assert!(compile.status().unwrap().success());
    folder
});

/// The standard output and the standard error of a case that passes.
fn run(case: &str, settings: &[(&str, &str)]) -> (String, String) {
    let mut command = Command::new(FOLDER.join("contract"));
    command.arg(case).env_clear().env("LD_LIBRARY_PATH", &*FOLDER).env("HOME", &*FOLDER);
    command
        .envs([("ALLHANDS_DEVICE", "cpu"), ("NCCL_SOCKET_IFNAME", "lo")])
        .envs(settings.iter().copied());
    let output = command
        .stdin(fs::File::open(format!("{CRATE}/tests/names.txt")).unwrap())
        .output()
        .unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{}: {err}", output.status);
    (out, err)
}

macro_rules! silent_cases {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            assert_eq!(run(stringify!($name), &[]), Default::default());
        }
    )*};
}

silent_cases! {
    basics collectives premultiplied_sums bad_arguments init_and_split_in_groups non_blocking
    abort_from_another_thread processes a_thousand_cycles symbols shrink_and_grow revoke_then_split
    death_beside_a_data_loader
}

#[test]
fn the_docs_account_for_all_97_names() {
    let docs = fs::read_to_string(format!("{CRATE}/../../docs/compatibility.md")).unwrap();
    let names = include_str!("names.txt").lines();
    assert_eq!(names.clone().count(), 97);
    assert_eq!(
        names.filter(|name| !docs.contains(&format!("`{name}`"))).collect::<Vec<_>>(),
        [""; 0]
    );
}

#[test]
fn memory_from_nccl_mem_alloc_is_not_staged() {
    let (log, _) = run("processes", &[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", "TUNING")]);
    assert_eq!(log.matches("all_reduce of 1048576 float32 needs no staging").count(), 2, "{log}");
}

#[test]
fn the_log_has_nccls_format() {
    let (log, _) = run("report", &[("NCCL_DEBUG", "info")]);
    let line = log.lines().find(|line| line.ends_with("Init COMPLETE")).unwrap();
    let (origin, _) = line.split_once(" [0] NCCL INFO ").unwrap();
    assert_eq!(
        origin.split(':').skip(1).filter(|id| id.parse::<u32>().is_ok()).count(),
        2,
        "{line}"
    );
    assert!(
        log.contains("NCCL_DEBUG set by environment to info") && !log.contains("all_reduce of"),
        "{log}"
    );

    let (log, _) = run("report", &[("NCCL_DEBUG", "WARN"), ("NCCL_ALGO", "NVLS")]);
    let lines: Vec<_> = log.lines().collect();
    assert!(lines[0].starts_with("NCCL version 2.30.7+allhands") && lines[1].is_empty(), "{log}");
    assert!(
        lines[2].starts_with("[20") && lines[2].contains("(ncclAllReduce) NCCL WARN NCCL_ALGO"),
        "{log}"
    );
    assert!(log.contains("result 5: "), "{log}");
}

#[test]
fn a_conf_file_yields_to_the_environment_and_can_send_the_log_to_a_file() {
    let (conf, log) = (FOLDER.join("nccl.conf"), FOLDER.join("log-%"));
    let lines =
        format!("NCCL_DEBUG=INFO\nNCCL_DEBUG_SUBSYS=INIT\nNCCL_DEBUG_FILE={}%\n", log.display());
    fs::write(&conf, lines).unwrap();
    let (out, _) =
        run("report", &[("NCCL_CONF_FILE", conf.to_str().unwrap()), ("NCCL_DEBUG_SUBSYS", "coll")]);
    let log = fs::read_to_string(log).unwrap();
    assert_eq!(out, "result 0: \n");
    assert!(log.contains("all_reduce of 1 float32") && !log.contains("Init COMPLETE"), "{log}");
}

#[test]
fn bad_settings_are_named_even_with_logging_off() {
    let (out, err) = run("report", &[("NCCL_PROTO", "fast")]);
    assert!(
        out.starts_with("result 4: ncclCommInitAll: NCCL_PROTO=\"fast\" is not valid"),
        "{out}"
    );
    assert!(err.contains("LL, LL128, Simple"), "{err}");
    let (out, err) = run("report", &[("NCCL_P2P_DISABEL", "1")]);
    assert!(out.starts_with("result 0"), "{out}");
    assert_eq!(
        err,
        "allhands: warning: NCCL_P2P_DISABEL is not a setting; did you mean NCCL_P2P_DISABLE?\n"
    );
}

#[test]
fn a_broken_driver_is_an_error_not_a_move_to_the_host() {
    let broken = FOLDER.join("broken");
    fs::create_dir(&broken).unwrap();
    fs::write(broken.join("libcuda.so.1"), "not a library").unwrap();
    let path = format!("{}:{}", broken.display(), FOLDER.display());
    let (out, _) = run("report", &[("ALLHANDS_DEVICE", "auto"), ("LD_LIBRARY_PATH", &path)]);
    assert!(out.starts_with("result 1: ncclCommInitAll: cannot load the CUDA driver"), "{out}");
}
