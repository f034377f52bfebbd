"""A small vLLM engine, which keeps to this machine."""

import os

from conftest import LOOPBACK

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_CPU_KVCACHE_SPACE="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    GLOO_SOCKET_IFNAME=LOOPBACK,
)
ARGUMENTS = {"enforce_eager": True, "gpu_memory_utilization": 0.2, "max_model_len": 1024}
SHAPE = {"head_dim": 32}  # the smallest that its attention takes
