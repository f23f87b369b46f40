"""`polarmesh`, with the second half of the ranks on another host, and four GPUs on each."""

import os

from monitor import nvml_stand_in

from polarmesh.cli import main
from polarmesh.launch import detect

if __name__ == "__main__":
    host = os.environ["POLARMESH_HOSTNAME"] = "b" if 2 * detect().rank >= detect().size else "a"
    nvml_stand_in.install(nvml_stand_in.gpus(4, host))
    main()
