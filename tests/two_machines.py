"""Runs the manual's commands for two machines, in two network namespaces joined by a veth pair.

Both are new and nameless, so the host's network is untouched, and they go with their processes.
It needs Linux, `unshare`, `nsenter`, `ip`, `tc` and `nft`, and either root or user namespaces.
"""

import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

BIN, EXAMPLES = Path(sys.executable).parent, Path(__file__).parent.parent / "examples"
HOSTS = ["10.0.0.1", "10.0.0.2"]


def main(stack):
    def start(*command, **environment):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(map(str, command), env=os.environ | environment, **pipes)
        stack.enter_context(process)
        stack.callback(process.terminate)
        return process

    def finish(process, code=0):
        out, err = process.communicate(timeout=300)
        assert process.returncode == code, err
        return err if code else out

    def check_accuracy(name, process):
        score = float(finish(process).split()[-1])
        print(f"{name}: held-out accuracy {score:.4f}")
        assert score >= 0.95

    other = start("unshare", "--net", "sh", "-c", "echo; exec sleep infinity")
    other.stdout.readline()
    on = [[], ["nsenter", f"--net=/proc/{other.pid}/ns/net"]]
    finish(start(*f"ip link add eth0 type veth peer name eth0 netns {other.pid}".split()))
    for machine, host in zip(on, HOSTS, strict=True):
        for command in (f"address add {host}/24 dev eth0", "link set eth0 up", "link set lo up"):
            finish(start(*machine, "ip", *command.split()))

    token = {"ASYNCTRAIN_TOKEN": secrets.token_hex(16), "OMP_NUM_THREADS": "1"}
    serve = ["serve", "--host", "0.0.0.0", "--port", 7000, "--staleness", 2]
    start(BIN / "asynctrain", *serve, **token).stdout.readline()
    work = [sys.executable, EXAMPLES / "digits_worker.py", f"{HOSTS[0]}:7000"]
    assert "the token is wrong" in finish(
        start(*on[1], *work, ASYNCTRAIN_TOKEN=secrets.token_hex(16)), code=1
    )
    for host, worker in zip(HOSTS, [start(*each, *work, **token) for each in on], strict=True):
        check_accuracy(f"the worker on {host}", worker)

    # The other machine now reaches the server only by a forwarded port, through NAT, over a link of
    # 20 Mbit/s that loses one packet in a hundred. Nothing can connect to it.
    rules = {
        "nat hook prerouting priority -100": "tcp dport 7443 redirect to 7000",
        "nat hook input priority 100": "iifname eth0 snat to 10.0.0.99",
        "filter hook prerouting priority -200": "iifname eth0 tcp dport != 7443 drop",
        "filter hook input priority 0": "iifname eth0 numgen random mod 100 0 drop",
    }
    finish(start("nft", "add table ip link"))
    for number, (kind, rule) in enumerate(rules.items()):
        finish(start("nft", f"add chain ip link c{number} {{ type {kind}; }}"))
        finish(start("nft", f"add rule ip link c{number} {rule}"))
    slow = ["tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", "20mbit", "burst", "16kb"]
    finish(start(*slow, "latency", "50ms"))
    behind_nat = start(*on[1], *work[:-1], f"{HOSTS[0]}:7443", **token)
    check_accuracy("the worker behind NAT", behind_nat)
    finish(start("nft", "delete table ip link"))
    finish(start("tc", "qdisc", "delete", "dev", "eth0", "root"))

    job = [BIN / "torchrun", "--nnodes", 2, "--master-addr", HOSTS[0], "--node-rank"]
    script = [EXAMPLES / "digits_job.py", stack.enter_context(tempfile.TemporaryDirectory())]
    nodes = [start(*on[rank], *job, rank, *script, GLOO_SOCKET_IFNAME="eth0") for rank in (0, 1)]
    check_accuracy("the job", nodes[0])
    finish(nodes[1])


if __name__ == "__main__":
    inside = "from contextlib import ExitStack; import two_machines\n"
    inside += "with ExitStack() as stack: two_machines.main(stack)"
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
    if subprocess.run([*unshare, "true"]).returncode:
        sys.exit("This machine does not allow new network namespaces.")
    sys.exit(subprocess.run([*unshare, sys.executable, "-c", inside], cwd=sys.path[0]).returncode)
