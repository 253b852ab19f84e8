"""What ssh runs on each node. See Note [Stopping a node].

It starts before the job's PYTHONPATH and LD_LIBRARY_PATH are set, so it imports no zeropp.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading


def _pass_on_signals(launcher: "subprocess.Popen[bytes]") -> None:
    while number := os.read(sys.stdin.fileno(), 1):
        launcher.send_signal(number[0])
    launcher.terminate()


def main() -> int:
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as unbuffered:
        line = unbuffered.readline()  # the signals follow it
    if not line.endswith(b"\n"):  # the job was stopped while ssh was connecting
        return 1
    order = json.loads(line)
    try:
        os.chdir(order["folder"])
    except OSError as error:
        sys.exit(
            f"zeropp launch: {socket.gethostname()} cannot enter {order['folder']} "
            f"({error.strerror}). Start the job from a folder that every node has."
        )
    variables = os.environ | order["variables"]
    launcher = subprocess.Popen(order["command"], env=variables, stdin=subprocess.DEVNULL)
    # If this node's scheduler signals us too, the connection must last while the ranks save.
    signal.signal(signal.SIGTERM, lambda *_: launcher.terminate())
    threading.Thread(target=_pass_on_signals, args=(launcher,), daemon=True).start()
    status = launcher.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
