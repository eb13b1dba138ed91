//! Runs one function on every rank, as threads or as processes, on either kind of device.

use std::cell::Cell;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, process, thread};

use allhands::cuda::{self, DeviceBuffer, Stream};
use allhands::{Buffer, Call, Communicator, Config, Device, Result, SharedBuffer, UniqueId};

pub(crate) type Settings<'a> = &'a [(&'a str, &'a str)];

pub(crate) fn on_gpu() -> bool {
    env::var("ALLHANDS_TEST_DEVICE").is_ok_and(|device| device == "cuda")
}

pub(crate) fn config(rank: usize, settings: Settings<'_>) -> Config {
    let device =
        if on_gpu() { Device::Cuda(rank % cuda::device_count().unwrap()) } else { Device::Host };
    let shared = Config::new(device).set("NCCL_MULTI_RANK_GPU_ENABLE", 1);
    settings.iter().fold(shared, |config, (name, value)| config.set(name, value))
}

/// Bytes on a rank's device.
pub(crate) enum Memory {
    Host(SharedBuffer<u8>),
    Private(Vec<u8>),
    Gpu(DeviceBuffer<u8>),
}

pub(crate) struct Rank {
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    pub(crate) communicator: Communicator,
    pub(crate) stream: Option<Stream>,
    /// Outlives the communicator, because freeing GPU memory waits for other ranks' kernels.
    pub(crate) memory: Memory,
}

impl Rank {
    pub(crate) fn new(communicator: Communicator, bytes: usize, private: bool) -> Self {
        let (stream, memory) = match communicator.device() {
            Device::Cuda(gpu) => (
                Some(Stream::new(gpu).unwrap()),
                Memory::Gpu(DeviceBuffer::new(gpu, bytes).unwrap()),
            ),
            _ if private => (None, Memory::Private(vec![0; bytes])),
            _ => (None, Memory::Host(SharedBuffer::zeroed(bytes).unwrap())),
        };
        Self { rank: communicator.rank(), ranks: communicator.size(), communicator, stream, memory }
    }

    pub(crate) fn at(&self, offset: usize) -> *mut std::ffi::c_void {
        let (start, _) = match &self.memory {
            Memory::Host(bytes) => bytes.as_raw(),
            Memory::Private(bytes) => (bytes.as_ptr(), 0),
            Memory::Gpu(bytes) => bytes.as_raw(),
        };
        start.wrapping_add(offset).cast_mut().cast()
    }

    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) {
        match &mut self.memory {
            Memory::Host(memory) => memory[offset..][..bytes.len()].copy_from_slice(bytes),
            Memory::Private(memory) => memory[offset..][..bytes.len()].copy_from_slice(bytes),
            Memory::Gpu(memory) => {
                memory.write(offset, bytes, self.stream.as_ref().unwrap()).unwrap()
            }
        }
    }

    pub(crate) fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        match &self.memory {
            Memory::Host(memory) => memory[offset..][..len].to_vec(),
            Memory::Private(memory) => memory[offset..][..len].to_vec(),
            Memory::Gpu(memory) => {
                let mut bytes = vec![0; len];
                memory.read(offset, &mut bytes, self.stream.as_ref().unwrap()).unwrap();
                bytes
            }
        }
    }

    pub(crate) fn on_stream<'a>(&'a self, call: Call<'a>) -> Call<'a> {
        match &self.stream {
            Some(stream) => call.on(stream),
            None => call,
        }
    }

    /// Runs `call` to its end.
    pub(crate) fn run(&self, call: Call<'_>) -> Result<()> {
        self.communicator.run(self.on_stream(call)).and_then(|()| self.communicator.synchronize())
    }

    /// An in-place sum of `count` bytes at `offset`.
    pub(crate) fn sum(&self, offset: usize, count: usize) -> Call<'static> {
        let (data, op) = (self.at(offset), allhands::ReduceOp::Sum);
        // SAFETY: tests keep within their memory.
        unsafe {
            Call::raw_collective(
                allhands::Collective::AllReduce,
                data,
                data,
                count,
                allhands::DataType::U8,
                op,
                0,
            )
        }
    }
}

/// How to start a test's ranks.
#[derive(Clone, Copy)]
pub(crate) struct World<'a> {
    pub(crate) ranks: usize,
    /// The ranks are dealt out to this many processes; with 1, they are threads of this one.
    pub(crate) processes: usize,
    pub(crate) settings: Settings<'a>,
    pub(crate) bytes: usize,
    /// The ranks, as bits, whose memory other processes cannot map.
    pub(crate) private: u32,
    /// For each rank a letter that names its pretend machine; or nothing, for one machine.
    pub(crate) machines: &'a str,
}

impl<'a> World<'a> {
    pub(crate) fn threads(ranks: usize) -> Self {
        Self { ranks, processes: 1, settings: &[], bytes: 24 << 20, private: 0, machines: "" }
    }

    pub(crate) fn processes(ranks: usize) -> Self {
        Self { processes: ranks, ..Self::threads(ranks) }
    }

    /// Threads on pretend machines, which talk over TCP.
    pub(crate) fn spread(machines: &'a str) -> Self {
        Self::threads(machines.len()).on(machines)
    }

    pub(crate) fn on(self, machines: &'a str) -> Self {
        Self { machines, ..self }
    }

    pub(crate) fn with(self, settings: Settings<'a>) -> Self {
        Self { settings, ..self }
    }

    pub(crate) fn run(self, test: impl Fn(&mut Rank) + Sync) {
        assert!(self.run_for_status(test).iter().all(ExitStatus::success));
    }

    /// Other processes are copies of this test, which skip to the same world and exit after it.
    pub(crate) fn run_for_status(self, test: impl Fn(&mut Rank) + Sync) -> Vec<ExitStatus> {
        thread_local!(static WORLDS: Cell<usize> = const { Cell::new(0) });
        let world = WORLDS.replace(WORLDS.get() + 1);
        if let Ok(role) = env::var("ALLHANDS_TEST_ROLE") {
            let numbers: Vec<usize> =
                role.split(',').map(|number| number.parse().unwrap()).collect();
            if numbers[0] == world {
                let id: Vec<_> = numbers[2..].iter().map(|&byte| byte as u8).collect();
                self.run_share(
                    &UniqueId::from_bytes(&id.try_into().unwrap()).unwrap(),
                    numbers[1],
                    &test,
                );
                process::exit(0);
            }
            return Vec::new();
        }
        let id = UniqueId::loopback().unwrap();
        if self.processes == 1 {
            self.run_share(&id, 0, &test);
            return Vec::new();
        }
        let id = id.to_bytes().map(|byte| byte.to_string()).join(",");
        let spawn = |index| {
            this_test().env("ALLHANDS_TEST_ROLE", format!("{world},{index},{id}")).spawn().unwrap()
        };
        let children: Vec<_> = (0..self.processes).map(spawn).collect();
        children.into_iter().map(|mut child| child.wait().unwrap()).collect()
    }

    fn run_share(self, id: &UniqueId, process: usize, test: &(impl Fn(&mut Rank) + Sync)) {
        let rank = |rank: usize| {
            let host = self.machines.get(rank..=rank).map(|name| ("NCCL_HOSTID", name));
            let config = config(rank, &[self.settings, host.as_slice()].concat());
            let communicator = Communicator::new(id, rank, self.ranks, &config).unwrap();
            let private = self.private.unbounded_shr(rank as u32) & 1 == 1;
            let mut rank = Rank::new(communicator, self.bytes, private);
            let _registration =
                (!private).then(|| rank.communicator.register_raw(rank.at(0), self.bytes));
            test(&mut rank);
            rank.memory
        };
        thread::scope(|scope| {
            let own = (process..self.ranks).step_by(self.processes);
            let threads: Vec<_> = own.map(|index| scope.spawn(move || rank(index))).collect();
            let _memory: Vec<_> =
                threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        });
    }
}

/// The command that runs only the calling test.
pub(crate) fn this_test() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([
        thread::current().name().unwrap(),
        "--exact",
        "--include-ignored",
        "--nocapture",
    ]);
    // Under MPS, only four processes can have as many hardware queues as the suite gives this one.
    command.stdout(process::Stdio::null()).env("CUDA_DEVICE_MAX_CONNECTIONS", "8");
    command
}

/// Whether the calling test has a process of its own. If not, this runs it in one, with so many
/// hardware `queues`, and the caller has only to return.
pub(crate) fn is_alone_or_rerun(queues: usize) -> bool {
    const ALONE: &str = "ALLHANDS_TEST_ALONE";
    if env::var_os(ALONE).is_some() {
        return true;
    }
    let mut test = this_test();
    test.env(ALONE, "1").env("CUDA_DEVICE_MAX_CONNECTIONS", queues.to_string());
    assert!(test.status().unwrap().success());
    false
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(40);
    while !holds() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Long enough that the other ranks are usually waiting by then. No test depends on it to pass.
pub(crate) fn dawdle() {
    thread::sleep(Duration::from_millis(100));
}
