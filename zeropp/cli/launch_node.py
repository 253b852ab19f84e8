"""What ssh runs on each node. See Note [Stopping a node].

It starts before the job's PYTHONPATH and LD_LIBRARY_PATH are set, so it imports no zeropp.
"""

import json
import os
import socket
import subprocess
import sys
import threading

GRACE_SECONDS = 35  # torchrun gives its ranks 30 between SIGTERM and SIGKILL


def _stop_when_input_ends(launcher: "subprocess.Popen[bytes]") -> None:
    os.read(sys.stdin.fileno(), 1)
    launcher.terminate()
    try:
        launcher.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        launcher.kill()


def main() -> int:
    line = sys.stdin.readline()
    if not line.endswith("\n"):  # the job was stopped while ssh was connecting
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
    threading.Thread(target=_stop_when_input_ends, args=(launcher,), daemon=True).start()
    status = launcher.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
