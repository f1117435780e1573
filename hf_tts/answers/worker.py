"""The process in which expressions are compared: a line of JSON in, a line of JSON out.

`faulthandler`'s watchdog thread ends the process at the timeout. It works even inside one huge multiplication, and it
needs no signal handler in the caller's process.
"""

import faulthandler
import json
import logging
import sys

import psutil

from hf_tts.answers.symbolic import compare_expressions, evaluate_expression

MAX_MEMORY_GROWTH = 256 * 2**20  # bytes of address space, beyond what the imports take

_OPERATIONS = {"compare": compare_expressions, "evaluate": evaluate_expression}


def main() -> None:
    logging.disable()
    compare_expressions("(1+x)^2", r"\frac{\sqrt{4}}{2}+2x+x^2")  # builds the parser, outside any timeout
    process = psutil.Process()
    initial_memory = process.memory_info()
    if hasattr(psutil, "RLIMIT_AS"):
        process.rlimit(psutil.RLIMIT_AS, (initial_memory.vms + MAX_MEMORY_GROWTH,) * 2)
    print("ready", flush=True)
    for line in sys.stdin:
        operation, arguments, timeout = json.loads(line)
        faulthandler.dump_traceback_later(timeout, exit=True, file=sys.stdout)  # its first line starts with "Timeout"
        try:
            result = _OPERATIONS[operation](*arguments)  # type: ignore[operator]
        except MemoryError:
            print("MemoryError", flush=True)
            return
        except Exception:  # sympy raises nearly any exception on malformed mathematics
            result = None
        faulthandler.cancel_dump_traceback_later()
        # The parser's caches only grow, so the process is replaced before they reach the limit.
        needs_restart = process.memory_info().rss - initial_memory.rss > MAX_MEMORY_GROWTH // 2
        print(json.dumps([result, needs_restart]), flush=True)


if __name__ == "__main__":
    main()
