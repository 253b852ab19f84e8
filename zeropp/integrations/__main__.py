"""`python -m zeropp.integrations COMMAND`: run another launcher with zeropp enabled."""

import os
import shutil
import sys

from zeropp.integrations import _SITE, _enable_in_children

if __name__ == "__main__":
    os.environ["PATH"] = os.pathsep.join([os.path.join(_SITE, "bin"), *os.get_exec_path()])
    os.environ["ZEROPP_PYTHON"] = sys.executable  # for the `deepspeed` command in that folder
    if len(sys.argv) < 2 or not shutil.which(sys.argv[1]):
        sys.exit("Name a command: python -m zeropp.integrations accelerate launch train.py")
    _enable_in_children()
    os.execvp(sys.argv[1], sys.argv[1:])
