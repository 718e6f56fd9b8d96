"""A timer in the kernel that kills this process unless it is put back in time. It runs while the process is stopped.

Under ULFM, `mpirun` waits for every rank and cannot be told to abort, so a stopped rank would keep the job alive.
"""

import ctypes
import math
import signal

_MONOTONIC = 1


class KillTimer:
    def __init__(self) -> None:
        self._library, self._timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        event = (ctypes.c_int * 16)(0, 0, signal.SIGKILL)  # Linux's sigevent: a pointer, the signal, then defaults
        if self._library.timer_create(_MONOTONIC, event, ctypes.byref(self._timer)):
            raise OSError("the kernel has no timer to spare")

    def set(self, seconds: float) -> None:
        """0 puts it out."""
        self._library.timer_settime(self._timer, 0, (ctypes.c_long * 4)(0, 0, math.ceil(seconds), 0), None)
