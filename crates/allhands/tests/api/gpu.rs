//! What only GPUs have: streams and graphs.

mod departures;
mod ll_plans;
mod machines;

use std::ops::Range;
use std::sync::Barrier;

use allhands::cuda::{DeviceBuffer, Graph, Stream};
use allhands::{
    Call, Cause, Collective, Communicator, Config, DataType, Device, ErrorKind, Group, ReduceOp,
};

use crate::harness::{Rank, World, dawdle, is_alone_or_rerun};
use crate::transfers::{receive, send};

const LARGE: usize = 3 << 20;
/// Where [`out_of_place`] puts its output.
const OUTPUT: usize = 12 << 20;

fn new_stream(rank: &Rank) -> Stream {
    let Device::Cuda(gpu) = rank.communicator.device() else {
        panic!("set ALLHANDS_TEST_DEVICE=cuda")
    };
    Stream::new(gpu).unwrap()
}

/// Bytes that differ by rank and by position.
fn pattern(rank: usize, bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fastrand::Rng::with_seed(rank as u64).fill(&mut data);
    data
}

/// A collective from the start of the rank's memory to its second half.
fn out_of_place(
    rank: &Rank,
    collective: Collective,
    count: usize,
    data_type: DataType,
    root: usize,
) -> Call<'static> {
    // SAFETY: tests keep within their memory.
    unsafe {
        Call::raw_collective(
            collective,
            rank.at(0),
            rank.at(OUTPUT),
            count,
            data_type,
            ReduceOp::Sum,
            root,
        )
    }
}

/// What is left of the patterns of `ranks` after `times` sums in place. Each sum after the first
/// multiplies every byte by the number of ranks, so the result also counts the sums.
fn summed(ranks: Range<usize>, bytes: usize, times: u32) -> Vec<u8> {
    let factor = (ranks.len() as u8).wrapping_pow(times - 1);
    let mut sum = vec![0u8; bytes];
    for rank in ranks {
        for (total, byte) in sum.iter_mut().zip(pattern(rank, bytes)) {
            *total = total.wrapping_add(byte.wrapping_mul(factor));
        }
    }
    sum
}

/// Checks `part` of the memory, which began with each rank's pattern, once all calls have run.
fn assert_summed(rank: &Rank, part: Range<usize>, times: u32) {
    rank.communicator.synchronize().unwrap();
    let expected = summed(0..rank.ranks, part.end, times);
    assert!(rank.read(part.start, part.len()) == expected[part.start..], "bytes {part:?}");
}

#[test]
#[ignore = "needs a GPU: run tests/gpu/run"]
fn calls_stay_in_order_across_streams() {
    World::threads(3).run(|rank| {
        let streams = [(); 3].map(|()| new_stream(rank));
        rank.write(0, &pattern(rank.rank, LARGE));
        for index in 0..30 {
            rank.communicator
                .run(rank.sum(0, [LARGE, 8][index % 2]).on(&streams[index % 3]))
                .unwrap();
        }
        let mut group = Group::new();
        streams.iter().for_each(|stream| {
            group.add(&rank.communicator, rank.sum(0, LARGE).on(stream)).unwrap()
        });
        group.run().unwrap();
        // Any of a group's streams waits for all of it.
        streams[2].synchronize().unwrap();
        assert!(rank.read(8, LARGE - 8) == summed(0..3, LARGE, 18)[8..]);
        assert_summed(rank, 0..8, 33);
    });
}

#[test]
#[ignore = "needs a GPU: run tests/gpu/run"]
fn old_packets_are_not_taken_when_their_flags_come_round_again() {
    const FLAG_PERIOD: usize = 4096;
    const ONE_SHOT: usize = 32 << 10;
    const TWO_SHOT: usize = 300 << 10;
    const SENT: usize = 8 << 10;
    World::processes(4).run(|rank| {
        let sum_and_pass = |rank: &Rank, offset, summed, sent| {
            let mut group = Group::new();
            let (next, previous) = ((rank.rank + 1) % 4, (rank.rank + 3) % 4);
            let (outgoing, incoming) =
                (send(rank, offset, sent, next), receive(rank, offset + summed, sent, previous));
            for call in [rank.on_stream(rank.sum(offset, summed)), outgoing, incoming] {
                group.add(&rank.communicator, call).unwrap();
            }
            group.run().unwrap();
        };
        // Each period has patterns of its own.
        for first in [0, 4, 8, 12] {
            rank.write(0, &pattern(first + rank.rank, LARGE));
            let long = [(0, ONE_SHOT), (1 << 20, TWO_SHOT)];
            long.iter().for_each(|&(offset, bytes)| sum_and_pass(rank, offset, bytes, SENT));
            (long.len()..FLAG_PERIOD).for_each(|_| sum_and_pass(rank, 2 << 20, 8, 8));
            rank.communicator.synchronize().unwrap();
            let expected = summed(first..first + 4, 2 << 20, 1);
            for (offset, bytes) in long {
                assert!(rank.read(offset, bytes) == expected[offset..][..bytes]);
                assert!(rank.read(offset + bytes, SENT) == expected[offset..][..SENT]);
            }
        }
    });
}

fn replay_among_eager_calls(world: World<'_>) {
    let all_captured = Barrier::new(world.ranks / world.processes);
    world.run(|rank| {
        let ([first, second], (next, previous)) =
            ([(); 2].map(|()| new_stream(rank)), ((rank.rank + 1) % 3, (rank.rank + 2) % 3));
        rank.write(0, &pattern(rank.rank, 2 * LARGE));
        let own = rank.stream.as_ref().unwrap();
        // The capture is the communicator's first use.
        let sums = Graph::capture(own, || {
            [8, LARGE, 8]
                .into_iter()
                .try_for_each(|count| rank.communicator.run(rank.sum(0, count).on(own)))
        });
        // Half of what is passed has been summed, and the other half still differs by rank.
        let passes = Graph::capture(own, || {
            let mut group = Group::new();
            for piece in (0..LARGE).step_by(LARGE / 96) {
                group.add(&rank.communicator, send(rank, LARGE / 2 + piece, LARGE / 96, next))?;
                group
                    .add(&rank.communicator, receive(rank, OUTPUT + piece, LARGE / 96, previous))?;
            }
            group.run()
        });
        let (sums, passes) = (sums.unwrap(), passes.unwrap());
        // Instantiating a graph may wait for the kernels of a rank that shares the GPU.
        all_captured.wait();
        for _ in 0..10 {
            // SAFETY: the memory outlives the replays.
            unsafe { sums.launch(&first) }.unwrap();
            rank.communicator.run(rank.sum(0, LARGE).on(&second)).unwrap();
            // SAFETY: as above.
            unsafe { passes.launch(own) }.unwrap();
        }
        assert_summed(rank, 0..8, 40);
        assert_summed(rank, 8..LARGE, 20);
        let held = [&summed(0..3, LARGE, 20), &pattern(previous, 2 * LARGE)[LARGE..]].concat();
        assert!(rank.read(OUTPUT, LARGE) == held[LARGE / 2..][..LARGE]);
    });
}

#[test]
#[ignore = "needs a GPU: run tests/gpu/run"]
fn graphs_of_processes_replay_among_eager_calls_and_each_other() {
    replay_among_eager_calls(World::processes(3));
    replay_among_eager_calls(World { private: !0, ..World::processes(3) });
}

#[test]
#[ignore = "needs a GPU: run tests/gpu/run"]
fn graphs_of_threads_replay_among_eager_calls_and_each_other() {
    // Ranks that share a context can deadlock if their streams share a hardware queue. Which streams
    // do is up to the driver, and this has hung only after other tests had made streams of theirs.
    if is_alone_or_rerun(32) {
        replay_among_eager_calls(World::threads(3));
    }
}

#[test]
#[ignore = "needs a GPU: run tests/gpu/run"]
fn synchronize_follows_replays_with_graph_mixing_off() {
    let all_captured = Barrier::new(3);
    World::threads(3).with(&[("NCCL_GRAPH_MIXING_SUPPORT", "0")]).run(|rank| {
        let stream = new_stream(rank);
        rank.write(0, &pattern(rank.rank, LARGE));
        let graph =
            Graph::capture(&stream, || rank.communicator.run(rank.sum(0, LARGE).on(&stream)));
        let graph = graph.unwrap();
        all_captured.wait();
        if rank.rank == 2 {
            dawdle();
        }
        // SAFETY: the memory outlives the replay.
        unsafe { graph.launch(&stream) }.unwrap();
        // The result is read on another stream than the replay's.
        assert_summed(rank, 0..LARGE, 1);
    });
}

#[test]
#[ignore = "needs a GPU: run tests/gpu/run"]
fn a_communicator_may_go_before_its_graph() {
    let (communicator, stream) = (
        Communicator::new_all(&[Config::new(Device::Cuda(0))]).unwrap().remove(0),
        Stream::new(0).unwrap(),
    );
    let (input, mut output) = (
        DeviceBuffer::from_slice(&pattern(0, 9), &stream).unwrap(),
        DeviceBuffer::new(0, 9).unwrap(),
    );
    let graph = Graph::capture(&stream, || {
        communicator.run(Call::all_reduce(&input, &mut output, ReduceOp::Sum).on(&stream))
    });
    drop(communicator);
    // SAFETY: the buffers outlive the replay.
    unsafe { graph.unwrap().launch(&stream) }.unwrap();
    assert_eq!(output.to_vec(&stream).unwrap(), pattern(0, 9));
}

#[test]
#[ignore = "needs a GPU: run tests/gpu/run"]
fn communicators_on_different_streams_run_side_by_side() {
    World::processes(2).run(|rank| {
        let (other, stream) =
            (rank.communicator.split(Some(0), 0, None).unwrap().unwrap(), new_stream(rank));
        rank.write(0, &pattern(rank.rank, 2 * LARGE));
        let mut calls = [
            (&rank.communicator, rank.on_stream(rank.sum(0, LARGE))),
            (&other, rank.sum(LARGE, LARGE).on(&stream)),
        ];
        // In opposite orders, which works only if a waiting kernel leaves room for the other.
        calls.rotate_left(rank.rank);
        for (communicator, call) in calls {
            communicator.run(call).unwrap();
            dawdle();
        }
        other.synchronize().unwrap();
        assert_summed(rank, 0..2 * LARGE, 1);
    });
}

#[test]
#[ignore = "needs a GPU: run tests/gpu/run"]
fn a_buffer_that_was_freed_while_registered_is_not_used() {
    World::processes(2).run(|rank| {
        let (stream, mut registrations) = (new_stream(rank), Vec::new());
        for round in 1..4 {
            let input = pattern(2 * round + rank.rank, LARGE);
            let mut data = DeviceBuffer::from_slice(&input, &stream).unwrap();
            registrations.extend((round != 2).then(|| rank.communicator.register(&data).unwrap()));
            rank.communicator
                .run(Call::all_reduce_in_place(&mut data, ReduceOp::Sum).on(&stream))
                .unwrap();
            assert!(data.to_vec(&stream).unwrap() == summed(2 * round..2 * round + 2, LARGE, 1));
        }
    });
}

#[test]
#[ignore = "needs a GPU: run tests/gpu/run"]
fn misuse_of_a_gpu_is_refused() {
    let gpu = Config::new(Device::Cuda(0));
    assert_eq!(
        Communicator::new_all(&[gpu.clone(), gpu.clone()]).unwrap_err().cause(),
        Some(Cause::DuplicateGpu)
    );

    let (communicator, [captured, eager]) = (
        Communicator::new_all(&[gpu]).unwrap().remove(0),
        [(); 2].map(|()| Stream::new(0).unwrap()),
    );
    assert_eq!(
        communicator.all_reduce_in_place(&mut [1u8], ReduceOp::Sum).unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
    let mut buffers = [(); 2].map(|()| DeviceBuffer::<u8>::new(0, 1).unwrap());
    let mixed = Graph::capture(&captured, || {
        let mut group = Group::new();
        for (buffer, stream) in buffers.iter_mut().zip([&captured, &eager]) {
            group.add(&communicator, Call::broadcast_in_place(buffer, 0).on(stream))?;
        }
        group.run()
    });
    assert_eq!(mixed.unwrap_err().kind(), ErrorKind::InvalidUsage);
    communicator.check().unwrap();
}

#[test]
#[ignore = "needs a GPU: run tests/gpu/run"]
fn a_new_communicator_can_be_made_while_peers_still_map_a_freed_one() {
    World { processes: 2, ..World::threads(4) }.run(|rank| {
        let mut kept = Vec::new();
        for _ in 0..8 {
            let child = rank.communicator.split(Some(0), 0, None).unwrap().unwrap();
            rank.write(0, &pattern(rank.rank, LARGE));
            child
                .run(rank.on_stream(rank.sum(0, LARGE)))
                .and_then(|()| child.synchronize())
                .unwrap();
            assert_summed(rank, 0..LARGE, 1);
            // Freeing must wait until no rank of this process has a call in flight.
            rank.communicator.split(None, 0, None).unwrap();
            kept.extend((rank.rank % 2 == 1).then_some(child));
        }
    });
}

#[test]
#[ignore = "needs a GPU: run tests/gpu/run"]
fn every_kernel_moves_bytes_between_calls_of_different_types() {
    use DataType::{F32, I32, U8};
    // Zero-copy, staged, and through the proxy.
    let staged = World::threads(2).with(&[("NCCL_P2P_DIRECT_DISABLE", "1")]);
    for world in [World::threads(2), staged, World::spread("ab")] {
        world.run(|rank| {
            for (bytes, types) in [(64, [U8, F32]), (LARGE, [F32, U8]), (64, [I32, F32])] {
                let (data_type, expected) = (types[rank.rank], pattern(0, bytes));
                let count = bytes / data_type.size();
                rank.write(0, &pattern(rank.rank, bytes));
                rank.run(out_of_place(rank, Collective::Broadcast, count, data_type, 0)).unwrap();
                assert!(rank.read(OUTPUT, bytes) == expected);
                // SAFETY: the memory holds the buffer.
                let transfer = unsafe {
                    match rank.rank {
                        0 => Call::raw_send(rank.at(0), count, data_type, 1),
                        _ => Call::raw_receive(rank.at(0), count, data_type, 0),
                    }
                };
                rank.run(transfer).unwrap();
                assert!(rank.read(0, bytes) == expected);
            }
        });
    }
}

/// For each proxy thread of this process, how often it has gone to sleep.
fn sleeps_of_proxy_threads() -> Vec<String> {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let statuses =
        tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("status")).ok());
    let sleeps =
        |status: String| status.lines().filter(|line| line.starts_with("voluntary")).collect();
    statuses.filter(|status| status.contains("allhands-proxy")).map(sleeps).collect()
}

#[test]
#[ignore = "needs a GPU: run tests/gpu/run"]
fn one_proxy_thread_serves_all_ranks_and_sleeps_between_calls() {
    let all_idle = Barrier::new(2);
    World::spread("ab").run(|rank| {
        for _ in 0..2 {
            rank.write(0, &pattern(rank.rank, 8));
            rank.run(rank.sum(0, 8)).unwrap();
            assert_summed(rank, 0..8, 1);
            all_idle.wait();
            let stays_asleep = |_| {
                let before = sleeps_of_proxy_threads();
                dawdle();
                before.len() == 1 && before == sleeps_of_proxy_threads()
            };
            assert!((0..20).any(stays_asleep), "{:?}", sleeps_of_proxy_threads());
            all_idle.wait();
        }
    });
}
