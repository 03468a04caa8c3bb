"""What a run is asked to do, and what it hands back."""

import re
from typing import Literal

from nbcluster.protocol.history import Origin
from nbcluster.protocol.message import Message

StrategyName = Literal["auto", "multiworker", "mirrored", "tpu", "none"]
FrameworkName = Literal["tensorflow", "jax", "torch", "none"]
# "tpu" is TensorFlow with none of our overrides, and "jax" has Keras too. A trainer of "none" can
# take on the notebook's Keras later. One of "plain", which `--framework none` asks for, cannot.
Framework = Literal["tensorflow", "jax", "keras-torch", "torch", "tpu", "none", "plain"]
FRAMEWORK_MODULES: dict[Framework, list[str]] = {
    "tensorflow": ["tensorflow", "keras"],
    "tpu": ["tensorflow", "keras"],
    "jax": ["jax", "keras"],
    "keras-torch": ["torch", "keras"],
    "torch": ["torch"],
    "none": [],
    "plain": [],
}
# By Keras's name for its back end.
KERAS_FRAMEWORKS: dict[str, Framework] = {
    "tensorflow": "tensorflow",
    "jax": "jax",
    "torch": "keras-torch",
}
# Those whose step we take apart, as --balance, --compress and --sync-every need.
TAKE_STEP_FLAGS = ("tensorflow", "keras-torch")


def framework_of_keras(backend: str) -> Framework:
    """Keras's other back ends cannot train."""
    return KERAS_FRAMEWORKS.get(backend, "tensorflow")


def keras_backend_of(framework: Framework) -> str | None:
    """None if its trainers load Keras only when a cell does."""
    return FRAMEWORK_MODULES[framework][0] if "keras" in FRAMEWORK_MODULES[framework] else None


# How far above the notebook's folder a relative path may reach.
MOST_LEVELS_UP = 4
# The name of a stored run's own folder, inside its log folder.
STORED_RUN = re.compile("nbcluster-[0-9a-f]{12}")


class Blob(Message, frozen=True):
    """Bytes that travel by content hash."""

    digest: str
    size: int


class Parcel(Message, frozen=True):
    """Pickled values: the pickle stream, and the large buffers that it points to."""

    stream: Blob
    buffers: list[Blob]

    @property
    def blobs(self) -> list[Blob]:
        return [self.stream, *self.buffers]


class File(Message, frozen=True):
    """A file by its path from the notebook's folder. A folder has no content."""

    path: str
    content: Blob | None
    executable: bool = False
    # On the way back: it was sent, and the cell deleted it.
    deleted: bool = False


def blobs_of(parcel: Parcel | None, files: list[File]) -> list[Blob]:
    contents = [file.content for file in files if file.content]
    return [*parcel.blobs, *contents] if parcel else contents


class Needs(Message, frozen=True):
    """The packages that a cell imports. Each worker finds what those require on its platform."""

    # The notebook's `Catalog`.
    catalog: Blob
    packages: list[str]
    # The content hash of each package that the notebook has had to send so far.
    contents: dict[str, str] = {}
    # Editable ones that go with the cell's files instead.
    with_files: list[str] = []


class Limits(Message, frozen=True):
    """The kernel's settings that the scheduler and trainers apply to its run."""

    return_bytes: int
    output_characters: int
    start_seconds: float
    stall_seconds: float = 30
    # For each answer to a prompt, and for a failed cell's frames.
    prompt_seconds: float = 600
    # For lost workers to be replaced.
    wait_seconds: float = 300
    # For reading an input again, up to where a checkpoint left it.
    replay_seconds: float = 120
    checkpoint_seconds: float = 60
    checkpoint_share: float = 0.02
    checkpoint_bytes: int = 2**33
    # Of sharded values that come back whole.
    model_bytes: int = 2**33


class Storage(Message, frozen=True):
    """Where and how a run is stored."""

    # The stored run's, which is that of the run that began it.
    id: str
    # Its own folder, inside the log folder: an absolute path, or a URL.
    folder: str
    keep_bytes: int
    # Otherwise the kernel writes it.
    by_scheduler: bool = False
    # Otherwise it is stored only once it has a curve or a checkpoint.
    at_once: bool = False


class RunSpec(Message, frozen=True):
    id: str
    name: str
    user: str
    kernel: str
    source: str
    filename: str
    inputs: Parcel
    files: list[File]
    # Entries for the trainer's sys.path, from the notebook's folder.
    import_paths: list[str]
    # Values left on the workers that the notebook still names, as (run, name).
    kept: list[tuple[str, str]]
    outputs: list[str]
    # The fewest and the most. None means this user's share of the cluster.
    workers: tuple[int, int] | None
    strategy: StrategyName
    seed: int
    limits: Limits
    framework: Framework = "tensorflow"
    max_restarts: int = 3
    # From the notebook's folder, for a kernel that attaches. None if it is elsewhere.
    logdir: str | None = None
    cpu_devices: int = 1
    # Whether the results will be merged into the very objects that were sent.
    in_place: bool = False
    # Whether a notebook's cell can put its prompts to the user.
    can_prompt: bool = False
    step: bool = False
    sync_every: int = 1
    compress: Literal["fp16"] | None = None
    # The id of the sweep that it is a trial of.
    sweep: str | None = None
    # Equal for a notebook's earlier and later kernels.
    notebook: str = ""
    sync_batchnorm: bool = False
    balance: bool = False
    # Its learning rate and momentum.
    outer_optimizer: tuple[float, float] | None = None
    # None if the workers are to use only what they have.
    needs: Needs | None = None
    storage: Storage | None = None
    origin: Origin | None = None
    # The notebook's seeded generators, pickled. A run that resumes it begins with the same.
    generators: bytes = b""
    # For a fork to send them again, once the scheduler has dropped `inputs` and `files`.
    input_names: list[str] = []
    uploads: list[str] = []
    # The notebook's.
    keras_backend: str = "tensorflow"

    @property
    def blobs(self) -> list[Blob]:
        return blobs_of(self.inputs, self.files) + ([self.needs.catalog] if self.needs else [])


class Failure(Message, frozen=True):
    """Why a run failed. With a traceback it is the cell's own exception."""

    kind: str
    message: str
    traceback: str = ""
    ranks: list[int] = []
    # The name or path that the cell did not find.
    missing: str | None = None
    advice: str = ""


class Outcome(Message, frozen=True):
    """How a cell ended. Values and files come from rank 0 alone."""

    values: Parcel | None = None
    files: list[File] = []
    failure: Failure | None = None
    stopped: bool = False

    @property
    def blobs(self) -> list[Blob]:
        return blobs_of(self.values, self.files)
