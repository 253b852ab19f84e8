"""The functions of the preloaded library that Python calls. Their source is in runtime/."""

from ctypes import CDLL, c_bool, c_char_p, c_long, c_size_t, c_void_p

library = CDLL("libcuda.so.1")
library.stand_in_access.argtypes = [c_void_p, c_size_t, c_void_p, c_bool, c_bool, c_char_p]
library.stand_in_count.argtypes = [c_char_p, c_long]
library.stand_in_counter.restype = c_long
library.stand_in_promise_results.argtypes = [c_bool]
library.stand_in_run_ahead.argtypes = [c_bool]
