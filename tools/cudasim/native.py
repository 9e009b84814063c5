"""The two compiled libraries, with the types of their functions."""

import ctypes
import os
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_long, c_size_t, c_void_p
from functools import cache
from typing import Any


class Access(ctypes.Structure):
    """As in runtime/work.h."""

    _fields_ = (("address", c_void_p), ("nbytes", c_size_t), ("writes", c_bool))


Compute = ctypes.CFUNCTYPE(None, c_long)

# The result's type comes first.
_RUNTIME = {
    "sim_backing": (c_void_p, c_void_p),
    "sim_busy_seconds": (c_double, c_void_p),
    "sim_elapsed_seconds": (c_double,),
    "sim_fault": (None, c_char_p),
    "sim_largest_value": (c_size_t,),
    "sim_mute": (c_bool, c_bool),
    "sim_occupy": (c_bool, c_int, c_size_t),
    "sim_peak_pinned_bytes": (c_size_t,),
    "sim_pinned_bytes": (c_size_t,),
    "sim_reset_clock": (None,),
    "sim_reset_peak_pinned_bytes": (None,),
    "sim_set_card_bytes": (c_size_t, c_size_t),
    "sim_set_largest_value": (c_size_t, c_size_t),
    "sim_take_counts": (c_char_p,),
    "sim_vacate": (None, c_int, c_size_t),
}
_ATEN = {
    "sim_launch": (None, c_void_p, c_char_p, POINTER(Access), c_int, c_double, Compute, c_long),
    "sim_refresh_properties": (None,),
    "sim_wrap_device_kernel": (None, c_char_p, c_char_p, c_char_p, c_int),
    "sim_wrap_host_kernel": (None, c_char_p, c_char_p),
}


@cache
def active() -> bool:
    """Whether this process runs on the simulator."""
    return hasattr(ctypes.CDLL(None), "sim_take_counts")


def _load(file: str, signatures: dict[str, Any]) -> ctypes.CDLL:
    if not active():
        raise RuntimeError("cudasim: this process is not simulated; start it with tools/cudasim/run")
    library = ctypes.CDLL(os.path.join(os.environ["CUDASIM_BUILD"], file))
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@cache
def runtime() -> ctypes.CDLL:
    return _load("libcuda.so.1", _RUNTIME)


@cache
def aten() -> ctypes.CDLL:
    return _load("libaten.so", _ATEN)
