# vlm-grpo for CUDA, with vLLM, DeepSpeed and Ray.
# NOT BUILT: this file has never been through Docker. Its Python packages resolve, and its files make the wheel.
#
#   docker build -t vlm-grpo .
#   docker run --gpus all --ipc host --stop-timeout 600 -v "$PWD":/workspace vlm-grpo env

# torch 2.14.0's wheel is for CUDA 13.0. vLLM compiles kernels at run time, so the image keeps the compiler.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1

# A layer of its own, which a change to the source does not rebuild.
RUN pip install vllm==0.35.0 torch==2.14.0 transformers==5.25.1

WORKDIR /opt/vlm-grpo
COPY pyproject.toml README.md LICENSE SKILL.md ./
COPY references references
COPY runtime runtime
COPY scripts scripts
COPY sub-skills sub-skills
RUN pip install '.[vllm,deepspeed,ray,linear-attention,tensorboard]' && pip check

ENV HF_HOME=/workspace/.cache/huggingface
WORKDIR /workspace
# As the main process it gets Docker's SIGTERM, and saves.
ENTRYPOINT ["vlm-grpo"]
CMD ["--help"]
