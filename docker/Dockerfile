# The image of a launch's scheduler and workers. From the root of the checkout that the notebook's
# nbcluster was installed from:
#
#   docker build -f docker/Dockerfile --platform linux/amd64 --build-arg EXTRAS=gpu -t IMAGE .

# The notebook's own minor version.
ARG PYTHON=3.11
FROM python:${PYTHON}-slim

# nbcluster's extras, such as gpu, jax or gpu,torch; tpu is JAX with its TPU library. Where they name
# no framework, the image has TensorFlow.
ARG EXTRAS=""
# Large packages, and pins that match the notebook: "pandas scikit-learn==1.7.2".
ARG PACKAGES=""
# PyTorch's build, where it shares the image with TensorFlow's CUDA 12. A B200 needs cu129.
ARG TORCH_CUDA=cu126

# torch.compile builds its kernels as it runs.
RUN case ",$EXTRAS," in *,torch,*) \
        apt-get update && apt-get install -y --no-install-recommends g++ \
        && rm -r /var/lib/apt/lists/*;; \
    esac

COPY pyproject.toml README.md hatch_build.py /tmp/source/
COPY nbcluster /tmp/source/nbcluster
# Workers need no frontend. TensorFlow's CUDA libraries come as wheels; the driver is the host's.
COPY docker/install /tmp/source/
RUN sh /tmp/source/install /tmp/source \
    && rm -r /tmp/source \
    && useradd --create-home --uid 1000 worker

# Where GKE and Vertex AI mount the driver and nvidia-smi.
ENV PATH="${PATH}:/usr/local/nvidia/bin" \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1

USER 1000
WORKDIR /home/worker
# A launch gives its own command. This one says whether the image works.
CMD ["nbcluster", "doctor"]
