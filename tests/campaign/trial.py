"""One trial: a job, a fault, and what must follow. All are drawn from the site and the seed."""

import os
import re
import signal
import time
from contextlib import ExitStack
from random import Random

from calls import LENGTH, MISTAKES, draw_calls, draw_mistake
from job import Failure, Job
from sites import SITES, ip

SYSTEM_ERROR, INVALID_USAGE, REMOTE_ERROR = 2, 5, 6
START_UP = -1
ACCUSATION = re.compile(
    r"rank (\d+) \(process (\d+) on ([^)]+)\)(?:, which made the unique id,)? "
    r"(died|left|ended|was silent)"
)
CLAIM = re.compile(r"ranks? ([-\d, ]+) called ([^;.]+?)(?: \(over [^)]*\))?(?=[;.])")
TRANSFER = re.compile(r"rank (\d+) sent (\d+ \w+), but rank (\d+) receives (\d+ \w+)")

# Seeds take these in turn, so that a short run meets them all.
ON_ONE_MACHINE = ["kill", "mismatch", "freeze", "kill in start-up", "mismatch", "kill"]
RARE = ["freeze in start-up", "suspend", "mismatch of settings"]
LINKS = ["rail down", "cut off"]
FAULTS = {
    "shm": [*ON_ONE_MACHINE, *ON_ONE_MACHINE, *RARE],
    "tcp": [*LINKS, *ON_ONE_MACHINE, *LINKS, *ON_ONE_MACHINE, *RARE, "rail down at once"],
    "roce": ["kill", "rail down", "mismatch", "freeze", "cut off"],
}


def expand(numbers):
    """The ranks in a text like "0-2, 4"."""
    spans = [[int(end) for end in span.split("-")] for span in numbers.split(",")]
    return {rank for span in spans for rank in range(span[0], span[-1] + 1)}


def claims_in(text):
    """Each rank that `text` says made a call, with that call's words."""
    claims = [(rank, call) for ranks, call in CLAIM.findall(text) for rank in expand(ranks)]
    for sender, sent, receiver, expected in TRANSFER.findall(text):
        claims.append((int(sender), f"send of {sent} to rank {receiver}"))
        claims.append((int(receiver), f"receive of {expected} from rank {sender}"))
    return claims


class Trial:
    def __init__(self, program, transport, seed):
        self.program, self.site = program, SITES[transport]
        self.fault = FAULTS[transport][seed % len(FAULTS[transport])]
        self.random = random = Random(f"{transport} {seed}")
        self.size = random.randint(2, self.site.most_ranks)
        self.hosts = self.site.place(random, self.size)
        self.culprit = random.randrange(self.size)
        self.step = random.randrange(LENGTH - 2)
        self.calls = draw_calls(random, self.size, self.site.most_bits)
        self.job = Job(self.site.dead_after + self.site.patience)
        self.undo = ExitStack()

    def run(self):
        """Returns the seconds from the fault to its last report, if one was due."""
        with self.undo:
            self.undo.callback(self.job.close)
            return getattr(self, re.sub("[ -]", "_", self.fault))()

    def start(self, sends=0, calls=None, settings=None):
        """The arguments are what sets the culprit apart: a signal, its calls, its settings."""
        site, random = self.site, self.random
        microseconds = int(10 ** random.uniform(*(3, 5) if self.step == START_UP else (0, 3.5)))
        memory = random.choice(["plain", "shared"])
        self.job.note(
            f"{self.fault}: rank {self.culprit} of hosts {''.join(self.hosts)}, step {self.step}, "
            f"{memory} memory, {self.calls[self.step]}"
        )
        for number, host in enumerate(self.hosts):
            is_culprit = number == self.culprit
            environment = {
                **{name: os.environ[name] for name in ["PATH", "HOME", "TMPDIR"]},
                **site.settings(host),
                **(is_culprit and settings or {}),
                "ALLHANDS_DEVICE": "cpu",
                "ALLHANDS_DEAD_AFTER": str(site.dead_after),
                "NCCL_HOSTID": site.name(host),
            }
            if self.step == START_UP:
                # A rank that never reached the rendezvous is only missing, and is waited for.
                environment["ALLHANDS_TIMEOUT"] = str(2 * site.dead_after)
                environment["NCCL_SOCKET_RETRY_CNT"] = "10"
            ending = random.choice(["abort", "destroy", "exit"])
            fault = f"{int(sends) if is_culprit else 0},{self.step},{microseconds}"
            arguments = [str(number), str(self.size), memory, ending, fault]
            arguments += [call.argument() for call in is_culprit and calls or self.calls]
            self.job.add([*site.command(host), self.program, *arguments], environment)
        self.victim = self.job.ranks[self.culprit]
        self.others = [rank for rank in self.job.ranks if rank is not self.victim]
        self.job.join(last=self.victim)
        self.job.reach(self.victim, self.step)

    def await_start_up(self):
        for rank in self.job.ranks:
            self.job.reach(rank, 0)
        self.job.expect_no_error()

    def signal_time(self):
        if "armed" not in self.victim.events:
            raise Failure("wrong blame", "the job failed before its fault")
        seconds, microseconds = self.victim.events["armed"]
        return seconds + int(microseconds) / 1e6

    def message(self, rank, *codes):
        code, _, text = rank.events.get("error", (0, "0"))[1].partition(" ")
        if int(code) not in codes:
            raise Failure("wrong blame", f"rank {rank.number} got result {code}, not {codes}")
        return text

    def accused(self, text):
        """The ranks that `text` says are gone, each with how. It must have their details right."""
        found = {}
        for number, process, host, how in ACCUSATION.findall(text):
            rank = self.job.ranks[int(number)]
            if (int(process), host) != (rank.process.pid, self.site.name(self.hosts[rank.number])):
                raise Failure("wrong blame", f"rank {number} is not process {process} on {host}")
            found[rank.number] = how
        return found

    def is_named_as_missing(self, text):
        """Start-up cannot know the process of a rank that never came, nor the rank of its host."""
        known = r"( \(.*\))?" if self.fault.startswith("freeze") else ""
        if re.search(rf"during start-up for rank {self.culprit}{known}[.,]", text):
            return True
        host = rf"(process {self.victim.process.pid} on \S+|process of the rendezvous), which made"
        return self.culprit == 0 and bool(re.search(f"{host}|the rendezvous is out of reach", text))

    def expect_blame(self, *verbs):
        """Every other rank must say that the culprit, and no one else, did one of these."""
        self.job.await_end(self.others)
        is_early = self.step == START_UP
        for rank in self.others:
            text = self.message(rank, REMOTE_ERROR, *[SYSTEM_ERROR] * is_early)
            accused = self.accused(text)
            is_named = accused.get(self.culprit) in verbs
            if set(accused) - {self.culprit} or not (
                is_named or is_early and self.is_named_as_missing(text)
            ):
                raise Failure("wrong blame", f"rank {rank.number} said: {text}")
        if any("ALLHANDS_TIMEOUT" in rank.events["error"][1] for rank in self.others):
            self.fault = self.fault.replace("in start-up", "before joining")
        elif 0 in self.victim.steps:
            self.fault = self.fault.removesuffix(" in start-up")
        return self.last_error(self.others) - self.signal_time()

    def last_error(self, ranks):
        return max(rank.events["error"][0] for rank in ranks)

    def kill(self):
        self.start(sends=signal.SIGKILL)
        seconds = self.expect_blame("died", "ended")
        self.job.await_end([self.victim], -signal.SIGKILL)
        return seconds

    def kill_in_start_up(self):
        self.step = START_UP
        return self.kill()

    def freeze(self):
        self.start(sends=signal.SIGSTOP)
        seconds = self.expect_blame("was silent")
        self.job.note("the frozen rank wakes")
        self.victim.process.send_signal(signal.SIGCONT)
        self.job.await_end([self.victim])
        text = self.message(self.victim, REMOTE_ERROR, *[SYSTEM_ERROR] * (self.step == START_UP))
        # The others have ended by now, and in start-up that is all that it may be able to learn.
        if self.step != START_UP and (
            set(self.accused(text)) - {self.culprit} or f"rank {self.culprit} (" not in text
        ):
            raise Failure("wrong blame", f"the woken rank said: {text}")
        return seconds

    def freeze_in_start_up(self):
        self.step = START_UP
        return self.freeze()

    def suspend(self):
        self.start()
        for sent, pause in [(signal.SIGSTOP, 1.5 * self.site.dead_after), (signal.SIGCONT, 1)]:
            for rank in self.job.ranks:
                rank.process.send_signal(sent)
            self.job.sleep(pause)
        self.job.finish()

    def mismatch(self):
        mistake = self.random.choice(MISTAKES)
        right, wrong = draw_mistake(self.random, self.size, self.site.most_bits, mistake)
        before, after = self.calls[: self.step], self.calls[self.step :]
        self.calls = before + right + after
        self.job.note(f"{mistake}: {wrong}")
        self.start(calls=before + wrong + after)
        self.job.await_end(self.job.ranks)
        for rank in self.job.ranks:
            text = self.message(rank, INVALID_USAGE)
            claims = claims_in(text)
            if mistake == "send for collective":
                is_true = re.search(rf"rank {self.culprit} [^;]*(send|receive) of", text)
            else:
                made = [wrong if number == self.culprit else right for number in range(self.size)]
                named = {number for number, _ in claims}
                is_true = named > {self.culprit} and all(
                    any(words in call.words(number, self.size) for call in made[number])
                    for number, words in claims
                )
            if not is_true:
                raise Failure("wrong blame", f"rank {rank.number} said: {text}")
        first = min(rank.steps[self.step] for rank in self.others if self.step in rank.steps)
        return self.last_error(self.job.ranks) - max(first, self.victim.steps[self.step])

    def mismatch_of_settings(self):
        self.step = START_UP
        self.start(settings={"ALLHANDS_DETERMINISTIC": "1"})
        self.job.await_end(self.job.ranks)
        for rank in self.job.ranks:
            text = self.message(rank, INVALID_USAGE)
            found = re.search(
                r"ranks? ([-\d, ]+) and rank 0 differ in ALLHANDS_DETERMINISTIC", text
            )
            unlike_first = {self.culprit} if self.culprit else set(range(1, self.size))
            if not found or expand(found[1]) != unlike_first:
                raise Failure("wrong blame", f"rank {rank.number} said: {text}")
        return self.last_error(self.job.ranks) - self.victim.steps[START_UP]

    def cut(self, rail):
        """Cuts the culprit's host from a rail until the trial ends, and returns how to mend it."""
        cut, mend = self.random.choice(self.site.cuts(self.hosts[self.culprit], rail))
        self.undo.callback(ip, mend)
        ip(cut)
        self.job.note(f"ip {cut}")
        return mend

    def await_traffic(self, rail):
        def sent():
            return self.site.bytes_sent(self.hosts[self.culprit], rail)

        enough = sent() + (128 << 10)
        self.job.wait(f"traffic on rail {rail}", lambda: sent() > enough, may_fail=False)

    def await_pass(self):
        self.job.reach(self.victim, max(self.victim.steps) + LENGTH)
        self.job.expect_no_error()

    def rail_down(self):
        rail = self.random.randrange(2)
        self.start()
        self.await_traffic(rail)
        self.job.sleep(self.random.random() / 2)
        mend, start = self.cut(rail), time.monotonic()
        # A link may cross rails, and a rank cannot tell which of its two ends has failed.
        port = self.site.port(rail)
        warning = re.compile(rf"warning: ({port} failed between|\S+ failed .* \(to {port}\))")

        def most_warnings():
            return max(sum(map(bool, map(warning.search, r.warnings))) for r in self.job.ranks)

        self.job.wait("a warning", most_warnings, may_fail=False)
        seconds = time.monotonic() - start
        self.await_pass()
        ip(mend)
        self.await_traffic(rail)
        self.job.finish()
        for rank in self.job.ranks:
            if len(rank.warnings) > 1 or not all(map(warning.search, rank.warnings)):
                raise Failure("wrong blame", f"rank {rank.number} warned: {rank.warnings}")
        return seconds

    def rail_down_at_once(self):
        """Links are made on first use, so some meet a rail that is down, and need not warn."""
        self.step = 0
        self.start()
        self.await_start_up()
        self.cut(self.random.randrange(2))
        self.await_pass()
        self.job.finish()

    def cut_off(self):
        """Each side must name a rank of the other, and accuse none of its own."""
        self.start()
        self.await_start_up()
        for rail in self.random.sample(range(2), 2):
            self.cut(rail)
        start = time.monotonic()
        self.job.await_end(self.job.ranks)
        sides = [host == self.hosts[self.culprit] for host in self.hosts]
        for rank in self.job.ranks:
            text = self.message(rank, REMOTE_ERROR, SYSTEM_ERROR)
            across = {number for number, side in enumerate(sides) if side != sides[rank.number]}
            named = {int(number) for number in re.findall(r"rank (\d+)", text)}
            if not named & across or set(self.accused(text)) - across:
                raise Failure("wrong blame", f"rank {rank.number} said: {text}")
        return self.last_error(self.job.ranks) - start
