"""What `benchmarks/gpu.sh` runs must import on a GPU image that has only JAX's libraries."""

import subprocess
import sys
from pathlib import Path

SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["ai_edge_litert", "tflite_micro", "natsort", "platformdirs"]))
sys.path.append("benchmarks")
import gpu_inference, training
import tests.conformance.test_primitives, tests.conformance.test_vectors, tests.gpu.test_cpu_agreement
import heliajax.nn
"""


def test_gpu_checks_import_without_litert():
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
