"""Reading, on every rank, what rank 0 alone has written."""

import ast

import pytest

from nbcluster import RemoteError
from nbcluster.trainer.core.rank_writes import meet_after_writes

FRAMEWORKS = ["pass", pytest.param("import torch", marks=pytest.mark.torch)]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_after_a_statement_that_writes_on_rank_zero(cells, folder, framework):
    for name in ("stale.txt", "gone.txt"):
        (folder / name).write_text("old")
    run = cells.remote(f"""
        {framework}
        import nbcluster, os
        from pathlib import Path
        large = bytes(range(251)) * 70_000
        Path("mine.txt").write_text(str(nbcluster.rank()))
        if nbcluster.rank() == 0:
            os.makedirs("out/empty")
            Path("out/large").write_bytes(large)
            Path("out/nothing").touch()
            Path("stale.txt").write_text("new")
            os.remove("gone.txt")
        assert Path("out/large").read_bytes() == large
        del large
        texts = {{p.name: p.read_text() for p in sorted(Path().glob("*.txt"))}}
        print(sorted(os.listdir("out")), texts)
    """)
    for rank in (0, 1):
        texts = {"mine.txt": str(rank), "stale.txt": "new"}
        assert run.logs(rank) == f"['empty', 'large', 'nothing'] {texts}\n"


def test_after_a_fit_whose_callback_saves_on_the_chief(cells):
    """As KerasTuner's does. Event files too are written by rank 0 alone."""
    run = cells.remote("""
        import glob, keras, numpy as np
        class Save(keras.callbacks.Callback):
            def on_epoch_end(self, epoch, logs):
                if self.model.distribute_strategy.extended.should_checkpoint:
                    self.model.save_weights("best.weights.h5")
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        for board in ([keras.callbacks.TensorBoard("board")], []):
            model.fit(np.ones((4, 1)), np.ones(4), callbacks=[Save(), *board], verbose=0)
            trained = model.get_weights()[1]
            model.load_weights("best.weights.h5")
            print(model.get_weights()[1] == trained, len(glob.glob("board/train/events*")))
    """)
    assert run.logs(0) == run.logs(1) == "[ True] 1\n" * 2


@pytest.mark.torch
def test_pytorchs_event_files_wait_until_their_writer_is_closed(cells):
    run = cells.remote("""
        import glob, torch.distributed as dist
        from torch.utils.tensorboard import SummaryWriter
        with SummaryWriter("board") as writer:
            writer.add_scalar("loss", 1, 0)
            dist.barrier()
            print(len(glob.glob("board/*")))
        del writer
        dist.barrier()
        print(len(glob.glob("board/*")))
    """)
    assert (run.logs(0), run.logs(1)) == ("1\n1\n", "0\n1\n")


@pytest.mark.wide
def test_a_read_that_comes_too_early_is_explained(cells):
    with pytest.raises(RemoteError, match="Rank 0 alone wrote it"):
        cells.remote("""
            import nbcluster
            for name in ["early.txt"]:
                if nbcluster.rank() == 0:
                    open(name, "w").close()
                list(nbcluster.epochs(1))
                open(name).close()
        """)


@pytest.mark.parametrize(
    ("source", "meetings"),
    [
        ("if rank == 0: model.save(path)\nload(path)", 1),
        ("for x in y:\n  if is_chief: table.to_csv(x)\nload(path)", 1),
        ("if rank == 0: model.save(path)", 0),
        ("if rank == 0: print(1)\nif ready: save()\nload(path)", 0),
        ("if rank: dist.barrier()\nif rank == 0: download()\nif rank == 0: dist.barrier()", 0),
    ],
)
def test_ranks_meet_only_where_it_helps_and_is_safe(source, meetings):
    body = ast.parse(source).body
    assert len(meet_after_writes(body, "share")) == len(body) + meetings
