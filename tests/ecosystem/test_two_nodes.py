"""examples/distributed.py as two torchrun nodes, each in a network namespace of its own."""

import ast
import contextlib
import os
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from launching import EXAMPLES, environment

import safeloader

EPOCHS = 80
ADDRESSES = "192.0.2.1", "192.0.2.2"


def ip(line):
    subprocess.run(["ip", *line.split()], check=True, capture_output=True)


@pytest.fixture
def namespaces():
    """Two, with a virtual cable between them and no other network."""
    if not shutil.which("ip"):
        pytest.skip("it needs iproute2")
    names = [f"safeloader-{os.getpid()}-{node}" for node in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
            for name, address in zip(names, ADDRESSES, strict=True):
                ip(f"-n {name} address add {address}/24 dev cable")
                ip(f"-n {name} link set cable up")
                ip(f"-n {name} link set lo up")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made: {error.stderr.decode()}")
        yield names


class Node:
    """Its output goes through a small pipe, so it cannot run far ahead of what has been read."""

    def __init__(self, namespace, rank, folder):
        import fcntl

        self.log, self.steps = folder / f"node-{rank}.log", []
        command = [
            *("ip", "netns", "exec", namespace, sys.executable, "-m", "torch.distributed.run"),
            *("--nnodes=2", f"--node-rank={rank}", f"--master-addr={ADDRESSES[0]}"),
            *(EXAMPLES / "distributed.py", f"--epochs={EPOCHS}", "--checkpoint=run.pt"),
        ]
        env = {**os.environ, **environment(folder), "GLOO_SOCKET_IFNAME": "cable"}
        with self.log.open("w") as log:
            self.process = psutil.Popen(
                command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=log, bufsize=0
            )
        fcntl.fcntl(self.process.stdout, fcntl.F_SETPIPE_SZ, 4096)

    def read_step(self):
        line = self.process.stdout.readline().decode()
        if line:
            head, _, numbers = line.partition(" samples ")
            self.steps.append((ast.literal_eval(numbers), float(head.split()[-1])))
        return bool(line)

    def kill_worker(self):
        (trainer,) = self.process.children()
        (worker,) = [x for x in trainer.children() if "--multiprocessing-fork" in x.cmdline()]
        worker.kill()

    def kill(self):
        if self.process.poll() is None:
            for process in [self.process, *self.process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()


@contextlib.contextmanager
def running(namespaces, folder):
    with contextlib.ExitStack() as stack:
        nodes = []
        for rank, name in enumerate(namespaces):
            nodes.append(Node(name, rank, folder))
            stack.enter_context(nodes[-1].process.stdout)
            stack.callback(nodes[-1].kill)
        yield nodes


def read_steps(nodes, count):
    for _ in range(count):
        for node in nodes:
            assert node.read_step(), node.log.read_text()


def undisturbed_steps():
    """Each rank's (sample numbers, loss) at each step, worked out without any loader."""
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    model, steps = torch.nn.Linear(8, 1), ([], [])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in range(EPOCHS):
        order = torch.randperm(64, generator=torch.Generator().manual_seed(epoch))
        for both in order.split(16):
            optimizer.zero_grad()
            for rank in range(2):
                rows = inputs[both[rank::2]]
                loss = torch.nn.functional.mse_loss(model(rows), rows.sum(1, keepdim=True))
                (loss / 2).backward()
                steps[rank].append((both[rank::2].tolist(), pytest.approx(loss.item(), abs=1e-3)))
            optimizer.step()
    return steps


def test_it_survives_a_killed_worker_and_resumes_after_a_killed_node(namespaces, tmp_path):
    expected = undisturbed_steps()
    with running(namespaces, tmp_path) as nodes:
        read_steps(nodes, 2)
        nodes[1].kill_worker()
        read_steps(nodes, 100)  # more than the pipe held
        nodes[1].kill()
        while nodes[0].read_step():
            pass
        assert nodes[0].process.wait() != 0
    for node, steps in zip(nodes, expected, strict=True):
        assert node.steps == steps[: len(node.steps)]

    done = safeloader.load(tmp_path / "run.pt")["steps"]
    assert 100 < done == len(nodes[0].steps) < 4 * EPOCHS
    with running(namespaces, tmp_path) as nodes:
        read_steps(nodes, 4 * EPOCHS - done)
        for node, steps in zip(nodes, expected, strict=True):
            assert not node.read_step() and node.process.wait() == 0, node.log.read_text()
            assert node.steps == steps[done:]
