"""The examples as their headers say to run them, on loopback."""

import os
import re
import subprocess
import sys

import pytest


@pytest.mark.sweep
@pytest.mark.parametrize("example", ["sharded_optimizer", "tensor_parallel"])
def test_the_loss_falls_under_torchrun(example):
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = sys.executable, "-m", "torch.distributed.run", *rendezvous, "--nproc-per-node=2", f"examples/{example}.py"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "HILO_STRICT": "1"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert process.returncode == 0, process.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", process.stdout)]
    assert len(losses) == 6 and losses[-1] < losses[0]
