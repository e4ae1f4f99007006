"""Records commands and submits them. Each runs after all before it, as on a CUDA stream."""

import time
from ctypes import byref, c_uint64, c_void_p, pointer

from rlx_splat.kernels.vulkan import api
from rlx_splat.kernels.vulkan.adapter import open_device

DEPTH = 64  # submissions that may be under way
_RESETTABLE, _USED_ONCE, _TIMELINE = 2, 1, 1
_SHADER, _TRANSFER, _HOST = 0x800, 0x1000, 0x4000  # stages
_READS, _WRITES, _HOST_READS = 0x20 | 0x800, 0x40 | 0x1000, 0x2000
_SPIN_SECONDS = 0.02  # a thread that sleeps wakes late
_NAP_NANOSECONDS = c_uint64(50_000_000)  # between naps, Python can see a Ctrl-C


class Queue:
    """A device and its queue. Submissions are numbered from 1."""

    def __init__(self) -> None:
        self.adapter, self.calls, family = open_device()
        calls, self._handle = self.calls, c_void_p()
        calls.GetDeviceQueue(calls.device, family, 0, byref(self._handle))
        pool = calls.create("CreateCommandPool", api.PoolInfo(flags=_RESETTABLE, family=family))
        buffers, info = (c_void_p * DEPTH)(), api.CommandsInfo(pool=pool, count=DEPTH)
        api.check(calls.AllocateCommandBuffers(calls.device, byref(info), buffers))
        self._buffers = list(map(c_void_p, buffers))
        counter = api.SemaphoreInfo(api.SemaphoreKind(kind=_TIMELINE))
        self._counter = calls.create("CreateSemaphore", counter)
        self._signal = c_uint64()
        values = api.SubmitValues(signals_count=1, signals=pointer(self._signal))
        signals = api.listed("signals", [self._counter])
        self._submissions = [
            byref(api.SubmitInfo(values, **signals, **api.listed("commands", [buffer])))
            for buffer in self._buffers
        ]
        self._begin = byref(api.BeginInfo(flags=_USED_ONCE))
        self._to_device = self._barrier(_SHADER | _TRANSFER, _READS | _WRITES)
        self._to_host = self._barrier(_HOST, _HOST_READS)
        self._open: c_void_p | None = None
        self._begun = self._submitted = 0
        self._finished = c_uint64()

    @staticmethod
    def _barrier(stages: int, accesses: int) -> tuple[object, ...]:
        barrier = api.Barrier(before=_WRITES, after=accesses)
        return _SHADER | _TRANSFER, stages, 0, 1, byref(barrier), 0, None, 0, None

    def begin(self) -> int:
        """Start to record, if not yet. Gives a turn below DEPTH that no work under way shares."""
        if self._open is None:
            self._begun += 1
            self._wait(min(self._begun - DEPTH, self._submitted))
            commands = self._buffers[self._begun % DEPTH]
            api.check(self.calls.BeginCommandBuffer(commands, self._begin))
            self._open = commands
        return self._begun % DEPTH

    def next_command(self) -> c_void_p:
        """The command buffer, ready for one more dispatch or copy."""
        commands = self._buffers[self.begin()]
        self.calls.CmdPipelineBarrier(commands, *self._to_device)
        return commands

    def submit(self) -> None:
        commands, self._open = self._open, None
        if commands is not None:
            self.calls.CmdPipelineBarrier(commands, *self._to_host)
            api.check(self.calls.EndCommandBuffer(commands))
            self._signal.value = self._begun
            submission = self._submissions[self._begun % DEPTH]
            api.check(self.calls.QueueSubmit(self._handle, 1, submission, None))
            self._submitted = self._begun

    def _has_finished(self, submission: int) -> bool:
        if self._finished.value < submission:
            read = self.calls.GetSemaphoreCounterValue
            api.check(read(self.calls.device, self._counter, byref(self._finished)))
        return self._finished.value >= submission

    def _wait(self, submission: int) -> None:
        start = time.perf_counter()
        while not self._has_finished(submission):
            if self.adapter.software or time.perf_counter() - start > _SPIN_SECONDS:
                wanted = pointer(c_uint64(submission))
                info = api.WaitInfo(**api.listed("semaphores", [self._counter]), values=wanted)
                api.check(
                    self.calls.WaitSemaphores(self.calls.device, byref(info), _NAP_NANOSECONDS)
                )

    def synchronize(self) -> None:
        self.submit()
        self._wait(self._submitted)

    def busy(self) -> bool:
        """Whether submitted work remains. A software driver is waited for: it needs the core."""
        if self.adapter.software:
            self.synchronize()
        return not self._has_finished(self._submitted)
