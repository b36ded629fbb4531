"""The native code of the thread pool: it interprets plans, and hands their jobs to the threads.

A plan is a sequence of phases, a phase is a set of jobs that run at the same time, and a job is a list of kernel calls.
All are stored as int64 words, and the `int` arguments here that name them are their addresses. A zero word ends
each list of calls, phases or frames.

A phase's words are its COUNT of jobs, its THREADS, and then the addresses of its JOBS. Each thread starts with one job.
The others are *extra*, and go to whichever thread is free.

The calling thread is the leader, and the others are workers. Each has a mailbox, which a worker polls for its next
job. The leader takes back any job that is still in a mailbox when its own is done, so a worker that sleeps, or has no
core, delays nothing.
"""

from __future__ import annotations

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import (
    Words,
    atomic_add,
    atomic_exchange,
    atomic_load,
    call_address,
    flush_denormals,
    inline,
    pause,
    restore_float_mode,
    words_at,
)
from netapix.backends.cpu.runtime.plan import COUNT, JOBS, SCRATCH, THREADS
from netapix.backends.cpu.runtime.sizes import WORD_BYTES

# The words of a mailbox. Its first cache line is the handshake.
JOB, PHASE, FRAME, BUSY, SCRATCH_BASE = range(5)
NEXT_JOB = 8  # on the second line of the leader's mailbox: the index of the phase's next unclaimed job
ARGUMENTS = 16  # from here on, the arguments of the call that is being made
MAILBOX_WORDS = 64
SHUTDOWN = -1  # in place of a job

# The words of a frame, which describes one launch of a plan: its own length, the address of its phases, and then a base
# address for each slot. A slot is a buffer's number; a call's argument is its slot's base address plus an offset.
FRAME_LENGTH, FRAME_SCHEDULE, FRAME_BASES = range(3)
# The words of a stored call: where the kernel's address is, its argument count, and a slot and an offset for each.
ENTRY, ARGUMENT_COUNT, FIRST_ARGUMENT = range(3)

SPINS_PER_YIELD = 256  # so that a thread which has work can have this core
MAX_IDLE_SPINS = 60_000  # before a worker sleeps: about a millisecond


@inline
def run_job(job: int, frame: int, mailbox_address: int) -> None:
    """Make a job's kernel calls, with their arguments resolved in this thread's mailbox."""
    call = words_at(job)
    bases = words_at(frame) + FRAME_BASES
    mailbox = words_at(mailbox_address)
    while call[ENTRY]:
        for index in range(call[ARGUMENT_COUNT]):
            slot = call[FIRST_ARGUMENT + 2 * index]
            base = mailbox[SCRATCH_BASE] if slot == SCRATCH else bases[slot]
            mailbox[ARGUMENTS + index] = base + call[FIRST_ARGUMENT + 1 + 2 * index]
        call_address(words_at(call[ENTRY])[0], mailbox_address + WORD_BYTES * ARGUMENTS)
        call += FIRST_ARGUMENT + 2 * call[ARGUMENT_COUNT]


@inline
def spin(spin_count: int, yield_function: int) -> None:
    pause()
    if spin_count % SPINS_PER_YIELD == SPINS_PER_YIELD - 1:
        call_address(yield_function, 0)


@inline
def run_jobs(job: int, phase: Words, frame: int, mailbox_address: int, mailboxes: int) -> None:
    """Run a thread's first job, and then claim the phase's extra jobs for as long as there are any."""
    while job:
        run_job(job, frame, mailbox_address)
        has_extra_jobs = phase[COUNT] > phase[THREADS]
        index = atomic_add(words_at(mailboxes) + NEXT_JOB, 1) if has_extra_jobs else phase[COUNT]
        job = phase[JOBS + index] if index < phase[COUNT] else 0


@inline
def run_phase(phase_address: int, frame: int, mailboxes: int, yield_function: int) -> None:
    """Post the workers' jobs, run the leader's, and wait for all of them."""
    phase = words_at(phase_address)
    words_at(mailboxes)[NEXT_JOB] = phase[THREADS]
    for worker in range(1, phase[THREADS]):
        mailbox = words_at(mailboxes) + worker * MAILBOX_WORDS
        mailbox[PHASE] = phase_address
        mailbox[FRAME] = frame
        mailbox[BUSY] = 1
        atomic_exchange(mailbox + JOB, phase[JOBS + worker])

    run_jobs(phase[JOBS], phase, frame, mailboxes, mailboxes)

    for worker in range(1, phase[THREADS]):
        mailbox = words_at(mailboxes) + worker * MAILBOX_WORDS
        if atomic_load(mailbox + JOB) and atomic_exchange(mailbox + JOB, 0):  # the worker has not started it
            run_job(phase[JOBS + worker], frame, mailboxes)
            continue
        spin_count = 0
        while atomic_load(mailbox + BUSY):
            spin(spin_count, yield_function)
            spin_count += 1


@Kernel
def leader_loop(frames: int, times: int, mailboxes: int, yield_function: int) -> None:
    """Run every phase of every frame, `times` times over."""
    float_mode = flush_denormals()
    for _ in range(times):
        frame = frames
        while words_at(frame)[FRAME_LENGTH]:
            phase = words_at(frame)[FRAME_SCHEDULE]
            while words_at(phase)[COUNT]:
                run_phase(phase, frame, mailboxes, yield_function)
                phase += WORD_BYTES * (JOBS + words_at(phase)[COUNT])
            frame += WORD_BYTES * words_at(frame)[FRAME_LENGTH]
    restore_float_mode(float_mode)


@Kernel
def worker_loop(mailbox_address: int, mailboxes: int, yield_function: int) -> None:
    """Run the jobs that arrive in a mailbox. Returns after a long idle time, or at shutdown."""
    flush_denormals()  # never restored, since a worker runs nothing but kernels
    mailbox = words_at(mailbox_address)
    spin_count = 0
    while spin_count < MAX_IDLE_SPINS and atomic_load(mailbox + JOB) != SHUTDOWN:
        job = atomic_exchange(mailbox + JOB, 0) if atomic_load(mailbox + JOB) > 0 else 0
        if job > 0:
            run_jobs(job, words_at(mailbox[PHASE]), mailbox[FRAME], mailbox_address, mailboxes)
            atomic_exchange(mailbox + BUSY, 0)
            spin_count = 0
        spin(spin_count, yield_function)
        spin_count += 1
