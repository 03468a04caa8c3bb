"""Each lesson from top to bottom and then its answers, on a laptop's cluster and on a class's."""

import math
import re
from contextlib import ExitStack
from types import SimpleNamespace

import nbformat
import pytest

from tests.support import ROOT, Kernel, in_ci
from tests.support.served import Served

pytestmark = pytest.mark.lessons

DEMOS = ROOT / "demo_notebooks"
LESSONS = sorted((DEMOS / "lessons").glob("*.ipynb"))


class Student:
    """A kernel, whose runs get `workers` workers when they ask for two."""

    def __init__(self, kernel, target, workers):
        self.kernel, self.target, self.workers = kernel, target, workers
        self.value = kernel.value

    def run_all(self, name):
        """Returns what the lesson printed."""
        cells = nbformat.read(DEMOS / "lessons" / f"{name}.ipynb", as_version=4).cells
        first, *self.code = [cell.source for cell in cells if cell.cell_type == "code"]
        folded = re.findall(r"<details>.*?</details>", cells[-1].source, re.DOTALL)
        self.answers = [re.findall(r"```python\n(.*?)```", text, re.DOTALL) for text in folded]
        assert first.endswith("\n%cluster connect")
        self.kernel.run("%reset -f")
        return self.run(f"{first} {self.target}", *self.code)

    def run(self, *sources):
        replies = [self.kernel.run(source) for source in sources]
        for reply in replies:
            print(reply.stdout, reply.stderr, reply.result or "")
        said = re.findall(r"nbcluster:.*", "".join(reply.stderr for reply in replies))
        # That one depends on how busy the machine is.
        self.notices = [line for line in said if "of the training time" not in line]
        return "".join(reply.stdout for reply in replies)

    def answer(self, number):
        return self.run(*self.answers[number - 1])


@pytest.fixture(scope="module")
def laptop(shared_kernel, cluster):
    return Student(shared_kernel, cluster.client.scheduler.address, workers=2)


@pytest.fixture(scope="module")
def classroom(tmp_path_factory):
    with ExitStack() as stack:
        served = Served(stack, tmp_path_factory.mktemp("class"))
        scheduler = served.serve("--most-workers", "1")
        served.join()
        served.join()
        scheduler.says("there are 2")
        kernel = stack.enter_context(Kernel(tmp_path_factory.mktemp("ana")))
        yield Student(kernel, f"{served.file} --user ana", workers=1)


@pytest.fixture(scope="module", params=in_ci(["laptop", "classroom"], "laptop"))
def student(request):
    return request.getfixturevalue(request.param)


def test_data_parallelism(student):
    printed = student.run_all("1_data_parallelism")
    assert not student.notices
    ranks = range(student.workers)
    assert {int(rank) for rank in re.findall(r"I am rank (\d)", printed)} == set(ranks)
    shards = set(re.findall(r"has \[(.*)\]", printed))
    assert len(shards) == 2 * student.workers
    assert sorted(map(int, " ".join(shards).split())) == list(range(16))
    sums = set(re.findall(r"rank (\d) of \d puts in (\d+) and gets back (\d+)", printed))
    for total in ("28", "92"):
        parts = [int(part) for _, part, back in sums if back == total]
        assert (len(parts), sum(parts)) == (student.workers, int(total))
    assert "batch's gradient: False\nThe mean of both halves does: True" in printed
    assert student.value("largest_difference(alone, together)") < 1e-5
    assert student.value("largest_difference(alone, new_model())") > 0.1

    assert student.answer(1) == "Plain mean: False\nWeighted mean: True\n"
    student.answer(2)
    assert student.value("answer") == 100
    student.answer(3)
    assert student.value("doubled_history.history['loss'][-1] - history.history['loss'][-1]") > 0.1


def test_steering(student):
    printed = student.run_all("2_steering")
    assert not student.notices
    assert "Epochs: 20\nLearning rate at the end: 0.0001\n" in printed
    assert int(re.search(r"Validation accuracy: (\d+)%", printed)[1]) < 25
    loss = student.value("steered['loss']")
    assert len(loss) == 8
    assert loss[0] - loss[2] < 0.05 < 0.2 < loss[2] - loss[3]
    assert student.value("steered['val_accuracy'][-1]") > 0.7
    by_hand = student.value("nbcluster.current().runs()[-2].scalars['train/epoch_loss']")
    assert [value for _, value in by_hand[:3]] == pytest.approx(loss[:3])

    [start] = [source for source in student.code if "--name by-code" in source]
    student.run(start, *student.answers[0])
    wrecked = student.value("wrecked")
    assert wrecked[3] > 0.6
    assert max(wrecked[5:]) < 0.2
    assert student.run(start, *student.answers[1]).endswith("Epochs: 25\n")


def test_scaling(student):
    def fastest(printed):
        return [int(count) for count in re.findall(r"fastest on (\d+)", printed)]

    printed = student.run_all("3_scaling")
    assert student.value("round(weights['dense'] / weights['conv'])") == 15
    assert student.value("round(uses['conv'] / uses['dense'])") == 4
    assert fastest(printed) == [1, 8]
    assert len(re.findall(rf"ms on {student.workers}: \d+\.\d+ times the speed", printed)) == 2
    assert ("Both runs had one worker" in printed) == (student.workers == 1)

    curve = "run.scalars.get('train/epoch_loss', [])"
    epochs = student.value(f"{{run.name: len({curve}) for run in nbcluster.current().runs()}}")
    assert [epochs[name] for name in ("dense-1", "dense-2", "conv-1", "conv-2")] == [5] * 4

    assert fastest(student.answer(1)) == [4, 8]
    assert student.answer(2) == "256 False\n512 False\n1024 True\n"
    assert student.value("round(predicted_ms('dense', 2, batch_size=0))") == 37
    printed = student.answer(3)
    assert fastest(printed)[0] == 8
    assert f"ms a step on {student.workers}" in printed


def test_sweeps(student):
    def states():
        return student.value("[str(trial.run.state) for trial in sweep.trials]")

    printed = student.run_all("4_sweeps")
    assert not student.notices
    assert "360 to choose" in printed
    assert "The best trial had lr=0.01 and units=64." in printed
    assert student.value("accuracy") > 0.9
    losses = student.value("{(t.params['lr'], t.params['units']): t.value for t in sweep.trials}")
    for units in (2, 64):
        assert losses[1e-5, units] == pytest.approx(2.3, abs=0.2)
        assert losses[10, units] > 2.2
    assert losses[1e-2, 2] > 3 * losses[1e-2, 64]

    student.answer(1)
    assert student.value("sweep.best.value == max(trial.value for trial in sweep.trials) > 0.9")
    student.answer(2)
    assert states() == ["failed", "finished"]
    assert student.value("units") == 64
    student.answer(3)
    assert len(states()) == 6
    assert student.value("1e-4 <= lr <= 1e-1 and 8 <= units <= 128")


def test_recovery(student):
    workers = "__import__('nbcluster').current().client.run(__import__('os').getpid)"
    student.run("%load_ext nbcluster", f"%cluster connect {student.target}")
    before = student.value(workers)
    printed = student.run_all("5_recovery")
    [killed] = re.findall(r"Killed process (\d+)", printed)
    assert "crash has finished." in printed
    [notice] = student.notices
    assert "Rank 0 was lost" in notice
    _, first, second = student.value("run.logs()").split("Starting as process ")
    assert first.startswith(killed)
    assert not second.startswith(killed)
    assert re.findall(r"epoch (\d)", first) == ["1", "2", "3"]
    assert "epoch 1" not in second
    assert "epoch 6" in second
    assert student.value("difference") == 0
    assert "already gone" in student.run("kill_trainer(run)")

    assert student.answer(1) == "Rank 0 started 2 times\n"
    assert "fragile has failed." in student.answer(2)
    assert student.value("saved_loss") < 2
    mistake = student.kernel.attempt(*student.answers[2])
    assert "ZeroDivisionError" in mistake.traceback
    assert mistake.stdout == "Trying\n"
    assert student.value(workers) == before


def test_forks(student):
    wild, healthy, resumed = reports(printed := student.run_all("6_forks"))
    assert 2 <= wild.losses.index(min(wild.losses)) + 1 <= 6
    assert max(wild.losses) > 2 * wild.losses[0]
    assert math.isnan(wild.losses[-1])
    assert wild.accuracy == 10
    assert len(healthy.losses) == 16
    assert healthy.losses[2] < healthy.losses[3] == max(healthy.losses[3:]) < healthy.losses[0]
    assert healthy.losses[-1] < 0.1
    assert healthy.accuracy > 95
    parent, fork = student.value(
        "[nbcluster.load(each).scalars['train/epoch_loss'][:4] for each in ('wild', name)]"
    )
    assert parent[:3] == fork[:3]
    assert parent[3] != fork[3]
    assert re.search(r"wild-fork\S* has finished after 16 epochs, with (9[5-9]|100)%", printed)
    assert (resumed.losses[:16], len(resumed.losses)) == (healthy.losses, 20)
    assert "from its checkpoint after epoch 16" in " ".join(student.notices)
    assert student.value("float(model.optimizer.learning_rate)") == pytest.approx(0.03)


@pytest.mark.wide
def test_the_answers_on_forks(student):
    wild, *_ = reports(student.run_all("6_forks"))
    [late] = reports(student.answer(1))
    assert math.isnan(wild.losses[13])
    assert math.isnan(late.losses[-1])
    assert str(reports(student.answer(2))) == str([wild])
    [again] = reports(printed := student.answer(3))
    assert math.isnan(again.losses[-1])
    assert float(re.search(r"still ends at a loss of (\S+)", printed)[1]) < 0.1


def reports(printed):
    return [
        SimpleNamespace(losses=[float(loss) for loss in losses.split()], accuracy=int(accuracy))
        for losses, accuracy in re.findall(r"loss: (.*)\naccuracy: (\d+)%", printed)
    ]


@pytest.mark.parametrize("path", [DEMOS / "quickstart.ipynb", *LESSONS], ids=lambda path: path.stem)
def test_it_is_listed_stored_without_outputs_and_its_links_lead_somewhere(path):
    assert f"({path.relative_to(DEMOS)})" in (DEMOS / "README.md").read_text()
    cells = nbformat.read(path, as_version=4).cells
    assert not any(cell.get("outputs") for cell in cells)
    links = re.findall(r"\]\((?!https:)(.+?)\)", "\n".join(cell.source for cell in cells))
    assert links
    assert [link for link in links if not (path.parent / link).exists()] == []
