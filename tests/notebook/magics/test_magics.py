"""The magics in a real kernel, and in terminal IPython."""

import subprocess
import sys

import pytest

TRAIN = """
%%cluster -n 2
import keras, numpy as np
x = np.ones((8, 1), "float32")
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
say = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epoch or print("training"))
history = model.fit(x, x, epochs={epochs}, verbose=0, callbacks=[say])
"""


def test_names_output_and_the_last_expression_come_back(kernel):
    kernel.run("base = 40")
    reply = kernel.run("""
        %%cluster -n 2
        import nbcluster, sys
        print("rank", nbcluster.rank())
        print("careful", file=sys.stderr)
        answer = base + nbcluster.world_size()
        [answer]
    """)
    assert (reply.stdout, reply.stderr, reply.result) == ("rank 0\n", "careful\n", "[42]")
    assert kernel.value("(answer, _)") == (42, [42])
    assert kernel.run("%cluster logs --rank 1").stdout == "rank 1\ncareful\n"
    assert kernel.run("%%cluster -n 2\nanswer;").result is None


def test_ipython_syntax_and_rich_output(kernel):
    (kernel.folder / "notes.txt").write_text("from a file\n")
    kernel.run("word = 'hello'")
    reply = kernel.run("""
        %%cluster -n 2
        %matplotlib inline
        import keras, matplotlib.pyplot as plt
        from IPython.display import HTML
        %time loud = word.upper()
        !echo {word}; cat notes.txt
        lines = !echo captured
        display(HTML("<b>bold</b>"))
        keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, name="head")]).summary()
        plt.plot([1, 2]);
    """)
    for text in ("Wall time", "hello", "from a file"):
        assert text in reply.stdout
    assert kernel.value("(loud, list(lines))") == ("HELLO", ["captured"])
    assert any(data.get("text/html") == "<b>bold</b>" for data in reply.displays)
    assert any("Dense" in data.get("text/html", "") for data in reply.displays)
    assert sum("Figure" in d["text/plain"] and "image/png" in d for d in reply.displays) == 1


def test_an_error_shows_one_traceback_with_the_editors_line(kernel):
    reply = kernel.attempt("%%cluster -n 2\na = 1\nb = a / 0")
    assert reply.error_name == "RemoteError"
    assert reply.traceback.count("Traceback") == 1
    for text in ("ranks 0, 1", "line 3", "b = a / 0", "ZeroDivisionError"):
        assert text in reply.traceback
    syntax = kernel.attempt("%%cluster -n 2\na = 1\nb = (")
    assert "line 3\n    b = (" in syntax.traceback
    assert "SyntaxError" in syntax.traceback
    assert "nbcluster/" not in syntax.traceback
    assert kernel.value("'a' in globals()") is False


def test_log_levels_and_warning_filters_apply(kernel):
    kernel.run("""
        import logging, warnings
        logging.basicConfig()
        log = logging.getLogger("train")
        log.setLevel("INFO")
        warnings.filterwarnings("ignore", "hush")
    """)
    said = kernel.run("%%cluster -n 2\nlog.info('fold 0'); warnings.warn('hush')").stderr
    assert said == "INFO:train:fold 0\n"


def test_a_flood_of_output_is_throttled_but_kept(kernel):
    reply = kernel.run("%%cluster -n 2\nfor i in range(400_000): print(i)")
    assert len(reply.stdout) < 1_500_000
    assert reply.messages < 500
    assert reply.stdout.endswith("399999\n")
    assert "%cluster logs" in reply.stderr
    kernel.run("import nbcluster")
    assert kernel.value("nbcluster.current().runs()[-1].logs().count('\\n')") == 400_000


def test_an_interrupt_stops_training_and_returns_the_model(kernel):
    reply = kernel.read(kernel.start(TRAIN.format(epochs=10**7)), lambda r: "training" in r.stdout)
    kernel.manager.interrupt_kernel()
    assert kernel.read(reply).error_name == "KeyboardInterrupt"
    assert kernel.value("int(model.optimizer.iterations.numpy()) == len(history.epoch) > 0")


@pytest.mark.parametrize("wrapper", ["", "%%time\n"], ids=["awaiting", "blocking"])
def test_a_second_interrupt_kills_the_run(kernel, wrapper):
    source = f"{wrapper}%%cluster -n 1\nimport time\nlost = 1\nprint('asleep')\ntime.sleep(1000)"
    reply = kernel.read(kernel.start(source), lambda reply: "asleep" in reply.stdout)
    kernel.manager.interrupt_kernel()
    kernel.read(reply, lambda reply: "Interrupt again" in reply.stderr)
    kernel.manager.interrupt_kernel()
    assert "The run was killed" in kernel.read(reply).traceback
    assert kernel.value("'lost' in globals()") is False
    assert kernel.run("%%cluster -n 1\n1 + 1").result == "2"


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("%%cluster --user ana\n1", "Give your name once, with `%cluster connect"),
        ("%%cluster --wrokers 2\n1", "Did you mean --workers?\nusage: %%cluster ["),
        ("%%cluster -n two\n1", "such as 2:4, not 'two'"),
        ("%%cluster -n 0\n1", "from 1 up, not 0"),
        ("%%cluster -n 9\n1", "Use `-n 3`"),
        ("%%cluster --strategy mirored\n1", "Did you mean mirrored?"),
        ("%%cluster --name ../up\n1", "no slash"),
        ("%%cluster -i nothing\n1", "no variable `nothing`"),
        ("%%cluster connect\n1", "with one %"),
        ("%cluster conect", "Did you mean connect?"),
        ("%cluster logs no-such-run", " no run"),
    ],
)
def test_a_mistake_gets_its_fix(kernel, source, advice):
    reply = kernel.attempt(source)
    assert advice in reply.stderr + reply.traceback
    assert "Traceback" not in reply.traceback


def test_flags_as_people_type_them(kernel):
    kernel.run("count = 2")
    kernel.run("%%cluster  -n {count} \u2013name \u201c<b> é\u201d --seed=3  # a comment\npass")
    table = kernel.run("%cluster runs").displays[0]
    assert "<b> é" in table["text/plain"].splitlines()[-1]
    assert "&lt;b&gt; é" in table["text/html"]
    assert "3 workers" in kernel.run("%cluster").displays[0]["text/plain"]


def test_pull_fetches_a_value_left_on_the_workers(kernel):
    kernel.run("import dask; limit = dask.config.set({'nbcluster.ship.return-limit': '1 kB'})")
    reply = kernel.run("%%cluster -n 2\nlarge = list(range(10_000))")
    kernel.run("limit.__exit__(None, None, None)")
    assert len(reply.stderr.splitlines()) == 1
    assert "%cluster pull large" in reply.stderr
    kernel.run("%cluster pull large")
    assert kernel.value("sum(large)") == sum(range(10_000))


def test_terminal_ipython_shows_a_progress_line(cluster, folder):
    cells = [
        "%load_ext nbcluster",
        f"%cluster connect {cluster.client.scheduler.address}",
        TRAIN.format(epochs=3).lstrip(),
        "print('epochs:', len(history.epoch))",
    ]
    script = f"for cell in {cells!r}: get_ipython().run_cell(cell).raise_error()"
    command = [
        sys.executable,
        "-m",
        "IPython",
        "--no-banner",
        "--HistoryManager.enabled=False",
        "-c",
        script,
    ]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "finished, epoch 3/3, loss" in printed
    assert "samples/s (compute" in printed
    assert "epochs: 3" in printed


def test_the_magic_may_follow_comments_but_not_code(kernel):
    reply = kernel.attempt(
        "# Train\n\n%%cluster -n 2\nimport nbcluster\n[][nbcluster.world_size()]"
    )
    assert reply.error_name == "RemoteError"
    assert "line 5" in reply.traceback
    assert "must be the first line" in kernel.attempt("x = 1\n%%cluster\ny = x").stderr
    assert "Run this cell on the workers" in kernel.value(
        "get_ipython().object_inspect('%%cluster')['docstring']"
    )


def test_a_word_after_a_file_is_taken_for_a_name_unless_the_two_name_a_file(kernel, tmp_path):
    (tmp_path / "room").write_text("{}")
    assert "write --user Ana" in kernel.attempt(f"%cluster connect {tmp_path}/room Ana").stderr
    (tmp_path / "room 2").write_text("[]")
    reply = kernel.attempt(f"%cluster connect {tmp_path}/room 2")
    assert "room 2 is neither a cluster file" in reply.traceback
