"""Which GPUs and TPUs each node has, and whether its frameworks load and can use them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from nbcluster.client.doctor import nccl, probes
from nbcluster.client.doctor.asking import Asker, NoAnswer, Node, answers
from nbcluster.client.doctor.basics import Inventory, unanswered
from nbcluster.client.doctor.report import Finding
from nbcluster.client.tables import counted
from nbcluster.cluster.scheduler.placement import identity, share_out
from nbcluster.cluster.versions import TITLES, Fault, Versions
from nbcluster.cluster.worker import devices
from nbcluster.nvidia import NONE_ON_PURPOSE

LOAD_SECONDS = 120.0
_GPU_FIXES = {
    "tensorflow": "Run `pip install 'tensorflow[and-cuda]'` there",
    "jax": "Run `pip install 'jax[cuda12]'` there",
    "torch": "Install a build of PyTorch for CUDA there",
}


def examine(
    asker: Asker, found: Inventory, patience: float
) -> tuple[list[Finding], dict[Node, str]]:
    """The findings, and a few words on each node's devices."""
    nodes = [node for node in found.facts if node.role != "scheduler" and node not in found.silent]
    questions = {}
    for node in nodes:
        questions[node, "gpus"] = asker.run(node, devices.visible_gpus)
        questions[node, "mixed"] = asker.run(node, probes.mixed_cuda)
        questions[node, "tpu"] = asker.run(node, devices.has_tpu)
        questions[node, "hosts"] = asker.run(node, devices.tpu_hosts)
        questions[node, "cards"] = asker.run(node, probes.nvidia_cards, str(devices.PCI_DEVICES))
    hardware: dict[Node, dict[str, Any]] = defaultdict(dict)
    lost = {}
    for (node, topic), answer in answers(questions, patience + devices.SMI_SECONDS).items():
        hardware[node][topic] = answer
        if isinstance(answer, NoAnswer):
            lost[node] = unanswered(answer)
    hardware = {node: has for node, has in hardware.items() if node not in lost}

    findings, words = list(lost.items()), {}
    trials = _try_frameworks(asker, found, hardware, patience)
    for node, has in hardware.items():
        faults = list(_hardware_faults(found, node, has)) if found.trains(node) else []
        faults += _trial_faults(trials[node], has["gpus"], found.trains(node))
        findings += [(node, fault) for fault in faults]
        words[node] = _describe(has, trials[node])
    ready = {
        node: gpus
        for node, gpus in _shares(found, hardware).items()
        if gpus and any(t.get("computed") and t["found"] for t in trials[node].values())
    }
    if (ranks := sum(map(len, ready.values()))) > 1:
        findings += (failures := nccl.examine(asker, ready, patience))
        for node in () if failures else ready:
            words[node] += f", NCCL summed over {ranks}"
    return [*findings, *_share_findings(found, hardware), *_slice_findings(found, hardware)], words


def _try_frameworks(
    asker: Asker, found: Inventory, hardware: dict[Node, dict[str, Any]], patience: float
) -> dict[Node, dict[str, Any]]:
    # A load takes seconds and a gigabyte, so nodes that would get the same result share one.
    alike = defaultdict(list)
    for node, has in hardware.items():
        # A TPU serves one process at a time, which may be a run's.
        if has["tpu"]:
            continue
        names = _worth_trying(found.framework, found.versions[node])
        for name in names if has["gpus"] else names[:1]:
            facts = found.facts[node]
            alike[name, facts["host"], *facts["environment"], *has["gpus"]].append(node)
    trials: dict[Node, dict[str, Any]] = defaultdict(dict)
    # In turn, so that one framework's trial does not make the GPUs look busy to the other's.
    for name in _GPU_FIXES:
        questions = {
            key: asker.run(
                nodes[0], probes.try_framework, name, hardware[nodes[0]]["gpus"], LOAD_SECONDS
            )
            for key, nodes in alike.items()
            if key[0] == name
        }
        for key, trial in answers(questions, LOAD_SECONDS + devices.SMI_SECONDS + patience).items():
            for node in alike[key]:
                trials[node][name] = (
                    {"error": trial.reason} if isinstance(trial, NoAnswer) else trial
                )
    return trials


def _worth_trying(wanted: str, installed: Versions) -> list[str]:
    """The notebook's first. JAX often comes with other packages, so it counts only if it is that,
    or is all there is."""
    names = [name for name in _GPU_FIXES if name in installed]
    if wanted == "jax":
        return [name for name in names if name == "jax"]
    others = [name for name in names if name != "jax"] or names
    return sorted(others, key=lambda name: name != wanted)


def _trial_faults(trials: dict[str, Any], visible: list[str], trains: bool) -> Iterator[Fault]:
    # Of several MIG instances, one process sees only one.
    gpus = len(share_out({"": ("", visible)})[""]) if trains else 0
    working = [name for name, trial in trials.items() if trial.get("found", -1) >= gpus]
    # Whoever trains with one framework need not mend the other.
    is_fatal = trains and not working
    for name, trial in trials.items():
        title = TITLES[name]
        if "error" in trial:
            yield Fault(
                is_fatal,
                f"{title} does not work there: {trial['error'].rstrip('.')}.",
                f'Run `python -c "import {name}"` there to see more, and reinstall {title}.',
            )
        elif name not in working:
            yield Fault(
                is_fatal,
                f"{title} can use {trial['found']} of its {counted(gpus, 'GPU')}.",
                f"{_GPU_FIXES[name]}, and check the driver with `nvidia-smi`. To train on the "
                "CPU, start it with CUDA_VISIBLE_DEVICES=-1.",
            )


def _hardware_faults(found: Inventory, node: Node, has: dict[str, Any]) -> Iterator[Fault]:
    variable, gpus = found.facts[node]["cuda_variable"], len(has["gpus"])
    if variable is None and has["cards"] and not gpus:
        yield Fault(
            False,
            "Its machine has an NVIDIA card, but `nvidia-smi` shows no GPU, so it uses the CPU.",
            "Install NVIDIA's driver there. A container or a Slurm job must also ask for GPUs.",
        )
    named = [entry for entry in (variable or "").split(",") if entry.strip() not in NONE_ON_PURPOSE]
    if len(named) > gpus:
        yield Fault(
            False,
            f"CUDA_VISIBLE_DEVICES={variable} gives it {counted(gpus, 'GPU')}: CUDA stops at the "
            "first entry that names no GPU, and shows none if one is named twice.",
            "List indices or UUIDs from `nvidia-smi -L`, with commas between, and restart it.",
        )
    if has["gpus"] and has["mixed"]:
        yield Fault(
            False,
            f"It has {' and '.join(has['mixed'])}, which write the same files, so the framework "
            "that needs the other CUDA version may fail.",
            "Use one environment for each framework, or a build of PyTorch for TensorFlow's CUDA.",
        )
    if has["tpu"] and not found.versions[node].keys() & {"libtpu", "tensorflow-tpu"}:
        yield Fault(
            False,
            "It has a TPU, but no framework that can use one.",
            "Run `pip install 'jax[tpu]'` there and restart it. For Keras, set KERAS_BACKEND=jax "
            "in the notebook.",
        )


def _shares(found: Inventory, hardware: dict[Node, dict[str, Any]]) -> dict[Node, list[str]]:
    workers = [node for node in hardware if node.is_worker]
    shares = share_out(
        {node.address: (found.facts[node]["host"], hardware[node]["gpus"]) for node in workers}
    )
    return {node: shares[node.address] for node in workers}


def _share_findings(found: Inventory, hardware: dict[Node, dict[str, Any]]) -> Iterator[Finding]:
    workers = list(shares := _shares(found, hardware))
    used = {identity(found.facts[node]["host"], gpu) for node in workers for gpu in shares[node]}
    crowded_out = [node for node in workers if hardware[node]["gpus"] and not shares[node]]
    counts = Counter(len(shares[node]) for node in workers if node not in crowded_out)
    usual = max(counts, key=lambda count: (counts[count], count), default=0)
    for node in workers:
        count, host = len(shares[node]), found.facts[node]["host"]
        if idle := sum(identity(host, gpu) not in used for gpu in hardware[node]["gpus"]):
            problem = f"No worker gets {idle} of the GPUs that it sees."
            yield node, Fault(False, problem, "Start one worker for each GPU, or MIG instance.")
        if node in crowded_out:
            problem = "It gets no GPU: all that it sees belong to other workers."
            yield node, Fault(False, problem, "Start at most one worker for each GPU.")
        elif count != usual:
            problem = (
                f"It gets {counted(count, 'GPU')} where other workers get {usual}, and the ranks "
                "of a TensorFlow or JAX run need the same devices."
            )
            yield node, Fault(False, problem, "Even them out with CUDA_VISIBLE_DEVICES.")


def _slice_findings(found: Inventory, hardware: dict[Node, dict[str, Any]]) -> Iterator[Finding]:
    workers = [node for node in hardware if node.is_worker]
    sizes = {node: size for node in workers if (size := hardware[node]["hosts"]) is not None}
    hosts = Counter(found.facts[node]["ip"] for node in sizes)
    for node, size in sizes.items():
        if hosts[found.facts[node]["ip"]] > 1:
            problem = "It shares its TPU, which serves one process, with another worker."
            yield node, Fault(True, problem, "Start one worker on each TPU host.")
        elif size > 1 and not size == len(hosts) == len(workers):
            problem = (
                f"Its TPU slice has {size} hosts, but the cluster has "
                f"{counted(len(workers), 'worker')}, {len(hosts)} of them on a TPU."
            )
            yield node, Fault(True, problem, "Start one worker on each of them, and no others.")


def _describe(has: dict[str, Any], trials: dict[str, Any]) -> str:
    if (has["hosts"] or 0) > 1:
        return f"TPU, in a slice of {has['hosts']} hosts"
    if not has["gpus"]:
        return "TPU" if has["tpu"] else "CPU"
    uses = [
        f"{TITLES[name]} {'ran on' if trial['computed'] else 'sees'} {trial['found']}"
        for name, trial in trials.items()
        if "found" in trial
    ]
    return ", ".join([counted(len(has["gpus"]), "GPU"), *uses])
