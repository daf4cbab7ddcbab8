"""What the tests leave out of the manual's code, and why. They run all the rest."""

GPU = "needs an Intel GPU"
INSTALLS = "installs packages"
BENCHMARK = "is a long benchmark"
IN_CI = "is covered by .ci/run or .ci/long"

# By page, and by how the command or the block starts.
NOT_RUN = {
    "README.md": {
        "pip install": INSTALLS,
        "python3 scripts/run.py examples/generate.py": IN_CI,
        "python3 scripts/run.py -m pytest": IN_CI,
    },
    "docs/batching.md": {"python3 scripts/run.py benchmarks/": BENCHMARK},
    "docs/contributing.md": {
        "python3 scripts/run.py -m ": IN_CI,
        "python3 scripts/run.py scripts/write": "is covered by tests/backends/test_boundary.py",
        "python3 scripts/run.py scripts/": IN_CI,
        "python3 scripts/run.py tests/check_parallel_families.py": IN_CI,
        "micromamba create": INSTALLS,
    },
    "docs/development/packaging.md": {
        "pip install": INSTALLS,
        "python -m build": "is covered by scripts/check_packages.py",
    },
    "docs/installing.md": {"pip install": INSTALLS},
    "docs/intel-gpu.md": {
        "sudo usermod": GPU,
        "from xpu_llm import": GPU,
    },
    "docs/parallelism.md": {
        "from transformers import": "is the script that the page's torchrun command runs",
        "torchrun --nnodes 2": "needs two machines",
    },
    "docs/development/benchmarks.md": {
        "python3 scripts/run.py benchmarks/": BENCHMARK,
        "python3 scripts/run.py examples/qlora.py": IN_CI,
    },
    "docs/quantization.md": {"python3 scripts/run.py benchmarks/": BENCHMARK},
    "docs/serving.md": {
        "pip install": INSTALLS,
        '{"providers"': "is covered by tests/check_clients.py",
    },
}


def reason_for(snippet):
    marks = NOT_RUN.get(snippet.page, {})
    return next((why for start, why in marks.items() if snippet.code.startswith(start)), None)
