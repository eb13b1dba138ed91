use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::thread;

use allhands_core::Cause;
use allhands_core::settings::{Settings, Source};

use super::*;

fn door(phrase: &str, identity: u64, ports: &str) -> Result<Door> {
    let mut source = Source::default();
    source.offer_default("ALLHANDS_PORT_RANGE", ports)?;
    let network = Network::at((Ipv4Addr::LOCALHOST, 0).into(), &Settings::read(&source)?);
    Door::open(&Secret::of_phrase(phrase), identity, &network)
}

fn address(door: &Door) -> SocketAddr {
    door.addresses()[0].address
}

/// Knocks for door 1 of "ours" at all `doors`. Returns how many connections each admitted.
fn admitted(doors: &[&Door]) -> Result<Vec<usize>> {
    let mut knock =
        Knock::new(doors.iter().map(|door| address(door)), &Secret::of_phrase("ours"), 1);
    let (mut counts, mut stream) = (vec![0; doors.len()], None);
    while counts.iter().all(|count| *count == 0) {
        stream = match stream {
            None => knock.poll()?,
            connected => connected,
        };
        for (door, count) in doors.iter().zip(&mut counts) {
            *count += door.admit(Duration::from_millis(1))?.len();
        }
    }
    Ok(counts)
}

#[test]
fn another_job_and_another_rank_are_refused() {
    let [job, rank, right] = [("theirs", 1), ("ours", 2), ("ours", 1)]
        .map(|(phrase, identity)| door(phrase, identity, "").unwrap());
    assert_eq!(admitted(&[&job, &rank, &right]).unwrap(), [0, 0, 1]);
    let error = admitted(&[&job, &rank]).unwrap_err();
    assert_eq!(error.cause(), Some(Cause::WrongSocketInterface));
    assert_eq!(error.to_string().matches("does not share our secret").count(), 2, "{error}");
}

#[test]
fn an_address_that_never_answers_only_loses_the_race() {
    let (mute, right) = (TcpListener::bind("127.0.0.1:0").unwrap(), door("ours", 1, "").unwrap());
    let addresses = [mute.local_addr().unwrap(), address(&right)];
    let guest = thread::spawn(move || {
        Knock::new(addresses, &Secret::of_phrase("ours"), 1).wait(&|| Ok(()))
    });
    while right.admit(Duration::from_secs(1)).unwrap().is_empty() {}
    assert_eq!(guest.join().unwrap().unwrap().peer_addr().unwrap(), addresses[1]);
}

#[test]
fn junk_and_idle_connections_are_dropped_and_keep_nobody_out() {
    let door = door("ours", 1, "").unwrap();
    let junk: [&[u8]; 4] = [b"", b"GET / HTTP/1.1\r\n\r\n", b"allhands", &[b'a'; 5000]];
    let stranger = |junk: &&[u8]| {
        let mut stream = TcpStream::connect(address(&door)).unwrap();
        let _ = stream.write_all(junk);
        assert!(door.admit(Duration::ZERO).unwrap().is_empty());
        stream
    };
    let _strangers: Vec<_> = junk.iter().cycle().take(3 * MOST_STRANGERS).map(stranger).collect();
    assert_eq!(admitted(&[&door]).unwrap(), [1]);
    assert!(lock(&door.guests).len() <= MOST_STRANGERS);
}

#[test]
fn a_recorded_handshake_admits_nobody() {
    let secret = Secret::of_phrase("ours");
    let (mut guest, hello) = Handshake::of_guest(&secret, 1, 10);
    let [mut first, mut second] = [20, 21].map(|nonce| Handshake::of_door(&secret, 1, nonce));
    let Step::Continue(challenge) = first.receive(&hello) else { panic!("no challenge") };
    let Step::Accept(response) = guest.receive(&challenge) else { panic!("no response") };
    assert_eq!(first.receive(&response), Step::Accept(Vec::new()));
    second.receive(&hello);
    assert_eq!(second.receive(&response), Step::Refuse(Vec::new()));
}

#[test]
fn doors_keep_within_the_port_range() {
    let first = door("ours", 1, "").unwrap();
    let port = address(&first).port();
    let ports = port - 2..=port;
    let range = format!("{}-{port}", ports.start());
    let mut doors = Vec::new();
    let error = loop {
        match door("ours", 1, &range) {
            Ok(door) => doors.push(door),
            Err(error) => break error,
        }
    };
    assert!(doors.iter().all(|door| ports.contains(&address(door).port())));
    assert!(error.to_string().contains("widen ALLHANDS_PORT_RANGE"), "{error}");
}
