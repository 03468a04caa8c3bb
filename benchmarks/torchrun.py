"""The same script under torchrun and in a cell: a step's time, and how soon a warm cell trains.

`--pretrained NAME` adds what an adapter's run moves, with a model from the Hugging Face hub.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, chdir
from pathlib import Path

from benchmarks.harness import ONE_CORE_EACH, free_port, pinned_cluster, python
from nbcluster.protocol.events import Checkpointed
from tests.support import Cells, events_of

SETUP = """
import time, torch, transformers, lightning
from accelerate import Accelerator
from torch.utils.data import DataLoader

def build():
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(
        vocab_size=2048, n_positions=64, n_embd=128, n_layer=4, n_head=4, bos_token_id=0,
        eos_token_id=0,
    ))

def rows(steps):
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(2048, (steps * 16, 64))]

class Clock(transformers.TrainerCallback):
    def __init__(self, times):
        self.times = times
    def on_step_begin(self, *args, **kwargs):
        self.times.append(time.time())

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.times = build(), []
    def training_step(self, batch, index):
        self.times.append(time.time())
        self.log("loss", loss := self.net(**batch).loss)
        return loss
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
"""
SCRIPTS = {
    "Trainer": """
args = transformers.TrainingArguments(
    "out", num_train_epochs=1, per_device_train_batch_size=8, save_strategy="no", use_cpu=True
)
clock = Clock(times := [])
transformers.Trainer(build(), args, train_dataset=rows(steps), callbacks=[clock]).train();
""",
    "Lightning": """
module = Module()
trainer = lightning.Trainer(
    max_epochs=1, strategy="ddp", devices=1, num_nodes=2, enable_checkpointing=False
)
trainer.fit(module, DataLoader(rows(steps), 8))
times = module.times
""",
    "Accelerate": """
accelerator, model, times = Accelerator(cpu=True), build(), []
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), DataLoader(rows(steps), 8)
)
for batch in loader:
    times.append(time.time())
    accelerator.backward(model(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()
""",
}
ADAPTER = """
tuned = peft.get_peft_model({model}, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
args = transformers.TrainingArguments("out", max_steps=2, save_strategy="no", use_cpu=True)
data = [{{"input_ids": ids, "labels": ids}} for ids in torch.randint(2048, (32, 4))]
transformers.Trainer(tuned, args, train_dataset=data, callbacks=[Clock(times := [])]).train();
"""
WARM_UP = 3


def serve():
    """One rank under torchrun, which runs each script that it is named."""
    names = {"__name__": "__main__"}
    exec(SETUP, names)
    for line in sys.stdin:
        case, names["steps"] = json.loads(line)
        exec(SCRIPTS[case], names)
        print("\ntimes", json.dumps(names["times"]), flush=True)


def torchrun(stack):
    port, root = free_port(), str(Path(__file__).parents[1])
    nodes = [
        stack.enter_context(
            python(
                [
                    *("torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"),
                    *("--master-addr=127.0.0.1", f"--master-port={port}"),
                    *("-m", "benchmarks.torchrun", "--serve"),
                ],
                seat.cores,
                {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": root},
            )
        )
        for rank, seat in enumerate(ONE_CORE_EACH)
    ]

    def run(case, steps):
        for node in nodes:
            print(json.dumps([case, steps]), file=node.stdin, flush=True)
        lines = [next(line for line in node.stdout if line.startswith("times")) for node in nodes]
        return json.loads(lines[0].removeprefix("times"))

    return run


def in_a_cell(cells, source):
    """When each step began, from when the cell was run."""
    began = time.time()
    run = cells.remote(source)
    return run, [moment - began for moment in cells["times"]]


def step_times(cells, stock, options):
    def milliseconds(times):
        return 1000 * (times[-1] - times[WARM_UP]) / (len(times) - 1 - WARM_UP)

    print(
        "| | torchrun, ms | Cell, ms | Ratio (range) | To the first step, s |\n" + "|---" * 5 + "|"
    )
    for case in options.cases:
        cells["steps"] = 1
        stock(case, 1), in_a_cell(cells, SCRIPTS[case])
        cells["steps"], rounds = options.steps, []
        for _ in range(options.rounds):
            theirs, ours = stock(case, options.steps), in_a_cell(cells, SCRIPTS[case])[1]
            pair = milliseconds(theirs), milliseconds(ours)
            rounds.append((*pair, pair[1] / pair[0], ours[0]))
        theirs, ours, ratio, start = map(statistics.median, zip(*rounds, strict=True))
        spread = f"{min(r[2] for r in rounds):.2f} to {max(r[2] for r in rounds):.2f}"
        print(
            f"| {case} | {theirs:.0f} | {ours:.0f} | {ratio:.3f} ({spread}) | {start:.2f} |",
            flush=True,
        )


def traffic(cells, name):
    """What reaches the scheduler's store, and what the notebook fetches from it."""
    cells.local("import peft")
    connection, fetched = cells.cluster._session.connection, []
    download = connection.download

    def counted(blobs, write):
        fetched.extend(blobs := list(blobs))
        download(blobs, write)

    def held():
        root = Path(cells.cluster.client.run_on_scheduler(_blob_folder))
        return {path.name: path.stat().st_size for path in root.iterdir() if path.is_file()}

    connection.download = counted
    load = f"transformers.AutoModelForCausalLM.from_pretrained({name!r}, dtype={{!r}})"
    print(
        "\n| MB | New on the scheduler | Fetched | Stored | To the first step, s |\n"
        + "|---" * 5
        + "|"
    )
    for place, model in (("the cell", load.format("bfloat16")), ("the notebook", "base")):
        for turn in ("first", "second"):
            if model == "base":
                cells.local(f"base = {load.format('float32')}")
            before, fetched[:] = held(), []
            run, times = in_a_cell(cells, ADAPTER.format(model=model))
            assert events_of(run, Checkpointed)
            sizes = (
                sum(size for key, size in held().items() if key not in before),
                sum(blob.size for blob in set(fetched)),
                sum(path.stat().st_size for path in run.logdir.rglob("*")),
            )
            row = " | ".join(f"{size / 1e6:.1f}" for size in sizes)
            print(f"| Loaded in {place}, {turn} run | {row} | {times[0]:.2f} |", flush=True)


def _blob_folder(dask_scheduler):
    plugin = next(each for each in dask_scheduler.plugins.values() if hasattr(each, "_blobs"))
    return str(plugin._blobs._blobs.folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", default=list(SCRIPTS), choices=SCRIPTS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--pretrained")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve()
    with ExitStack() as stack:
        stack.enter_context(chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        stock = torchrun(stack) if options.cases else None
        cells = Cells(pinned_cluster(stack)[0])
        cells.local(SETUP)
        if stock:
            step_times(cells, stock, options)
        if options.pretrained:
            traffic(cells, options.pretrained)
    return None


if __name__ == "__main__":
    main()
