"""Extracts the Python blocks and `heliajax` commands of a manual, and runs them in the current directory."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np

import heliajax as hj
from heliajax.graph import Graph, Node, Tensor
from tests.support import classifier

ROOT = Path(__file__).parents[2]


def find_code_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def find_commands(text):
    """Returns the `heliajax` commands without comments, except multi-host ones, which have their own test."""
    lines = "".join(find_code_blocks(text, "sh")).splitlines()
    commands = [line for line in lines if line.startswith("heliajax ") and "--coordinator" not in line]
    return [shlex.join(shlex.split(command, comments=True)) for command in commands]


def extract_manual(root=ROOT):
    """Returns the `"python"` blocks and the `"commands"` of a checkout's manual, each as lists by page name."""
    pages = [root / "README.md", root / "CONTRIBUTING.md", *sorted((root / "docs").glob("*.md"))]
    manual = {"python": {}, "commands": {}}
    for page in pages:
        text = page.read_text(encoding="utf-8")
        if blocks := find_code_blocks(text, "python"):
            manual["python"][page.name] = blocks
        if commands := find_commands(text):
            manual["commands"][page.name] = commands
    return manual


def run_python_blocks(page_name, blocks):
    """Runs the blocks of one page in order, in one namespace."""
    # PyTorch is not installed, so its blocks are marked `py` and do not run. This is the file that they export.
    shutil.copytree(ROOT / "tests" / "data" / "onnx" / "digits", ".", dirs_exist_ok=True)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(blocks, 1):
        exec(compile(block, f"{page_name}, block {number}", "exec"), namespace)


def write_float_model(model, path):
    """Writes the float source of the classifier `model`."""
    weights, bias = np.float32(classifier.WEIGHTS), np.float32(0.5 * classifier.BIAS)
    tensors = tuple(
        Tensor(tensor.name, tensor.shape, weights.dtype, data=data)
        for tensor, data in zip(model.graph.tensors, (None, weights, bias, None), strict=True)
    )
    hj.Model(Graph(tensors, (Node("fully_connected", (0, 1, 2), (3,)),), (0,), (3,))).save(path)


def write_command_inputs():
    """Writes the files that the commands name: a model, its float source, data, and a correct board's outputs."""
    model = classifier.build_classifier()
    x, _ = classifier.draw_samples()
    scores = classifier.compute_scores(x)
    model.save("net.tflite")
    write_float_model(model, "float.tflite")
    np.savez("test.npz", input_0=np.float32(x / 2), labels=scores.argmax(1))
    np.savez("dump.npz", input_0=x, output_0=scores)
    Path("dumps").mkdir()
    for stem, array in {"in": x, "conv": scores, "dumps/input_0": x, "dumps/output_0": scores}.items():
        array.tofile(f"{stem}.bin")
    np.savetxt("out.txt", scores, "%d")
    hj.export_vectors(model, "vectors")
    np.savetxt("pasted.txt", classifier.compute_scores(np.load("vectors/golden.npz")["input_0"]), "%d")


def write_serial_log():
    """Writes the log of a correct board for the inputs that are now in `vectors`."""
    rows = classifier.compute_scores(np.load("vectors/samples.npz")["input_0"][:, 0])
    Path("serial.log").write_text("boot\n" + "".join(f"output_0: {row.tolist()}\n" for row in rows))


def run_commands(commands):
    """Runs the commands of one page in order, and asserts that each exits with status 0."""
    write_command_inputs()
    for command in commands:
        # The manual's model is larger than the classifier, whose last tensor is number 3.
        _, *arguments = shlex.split(command.replace("tensor_22", "tensor_3"))
        if "serial.log" in arguments:
            write_serial_log()
        result = classifier.run_command(*arguments)
        assert result.exit_code == 0, f"{command}: {result.output}"
