#!/usr/bin/env bash
# Checks exactness on a GPU, then times inference and training. Arguments are .tflite files to time.
#
# It runs the source tree, so heliajax need not be installed. It needs JAX for CUDA, Flax, Optax, lazy-loader, pytest and
# pytest-xdist. With ai-edge-litert and tflite-micro it also checks the model corpus against TFLite Micro.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
# Naming the platforms makes a missing GPU an error. The test workers share its memory.
export JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false
python -c "import jax; print('JAX', jax.__version__, jax.devices())"

tests=(tests/gpu tests/conformance)
if python -c "import ai_edge_litert, tflite_micro" 2>/dev/null; then
  tests+=(tests/runtime/test_corpus.py tests/nn/test_architectures.py)
else
  echo "ai-edge-litert or tflite-micro is missing: checking against the reference vectors and the CPU only."
fi
(cd "$root" && python -m pytest -q -n auto --maxprocesses 16 "${tests[@]}")

python "$root/benchmarks/gpu_inference.py" "$@"
python "$root/benchmarks/training.py" --batch-size 256 kws resnet8
