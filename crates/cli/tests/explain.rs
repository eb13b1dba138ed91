//! `allhands explain`, as a user runs it.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};

const FAULT: &str =
    "a:1:2 [0] misc/shmutils.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-x\n";
const ECHO: &str =
    "b:3:4 [0] misc/socket.cc:49 NCCL WARN Connection closed by remote peer a<40001>\n";

fn explain(arguments: &[&str], input: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allhands"));
    command.arg("explain").args(arguments).env_remove("CLICOLOR_FORCE");
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    child.wait_with_output().unwrap()
}

fn json(output: &Output) -> serde_json::Value {
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn a_finding_shows_its_evidence_and_its_fixes() {
    let output = explain(&["-"], &format!("{ECHO}{FAULT}"));
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(text.starts_with("1. shm-too-small (high confidence)\n"), "{text}");
    for part in
        [&format!("2 | {FAULT}"), "`df -h /dev/shm`", "Docker", "--shm-size=1g", "Kubernetes"]
    {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn a_healthy_log_gives_nothing() {
    let output = explain(&["--json"], "a:1:2 [0] NCCL INFO Init COMPLETE\n");
    assert_eq!(output.status.code(), Some(0));
    assert_eq!(json(&output), serde_json::json!({"findings": [], "unchecked": []}));
}

#[test]
fn input_without_messages_says_so() {
    assert!(String::from_utf8(explain(&[], "").stdout).unwrap().contains("NCCL_DEBUG=INFO"));
}

#[test]
fn a_log_cannot_drive_the_terminal() {
    let output = explain(&[], "NCCL WARN new \x1b]0;title\x07 \u{9b}2J \x08\u{202e}trouble\n");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.starts_with("1. unexplained\n") && text.contains("trouble"), "{text}");
    assert!(
        !text.contains(|it: char| it.is_control() && it != '\n' || it == '\u{202e}'),
        "{text:?}"
    );
}

#[test]
fn a_folder_is_one_job() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("explain-folder");
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(folder.join("more")).unwrap();
    let name = folder.to_str().unwrap();
    assert_eq!(explain(&[name], "").status.code(), Some(2));

    fs::write(folder.join("0.log"), ECHO).unwrap();
    fs::write(folder.join("more/1.log"), FAULT).unwrap();
    fs::write(folder.join("old.zip"), b"PK\x03\x04").unwrap();
    std::os::unix::fs::symlink(&folder, folder.join("loop")).unwrap();
    let report = json(&explain(&["--json", name], ""));
    assert_eq!(report["findings"].as_array().unwrap().len(), 1);
    assert_eq!(report["findings"][0]["cause"], "shm-too-small");
    assert_eq!(report["findings"][0]["evidence"][0]["source"], format!("{name}/more/1.log"));
    assert_eq!(report["unchecked"][0]["what"], format!("{name}/old.zip"));
}

#[test]
fn a_missing_file_is_not_a_finding() {
    let output = explain(&["no-such.log"], "");
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(2), &b""[..]));
    assert!(
        String::from_utf8(output.stderr).unwrap().starts_with("allhands: cannot open no-such.log")
    );
}
