"""Run the tests on the oldest supported versions of our dependencies, and on the newest.

    python3 scripts/test_stacks.py [oldest|newest] [pytest's arguments]

With neither name, it runs both. Their environments are .cache/oldest and .cache/newest.
"""

import os
import sys

from run import ROOT, Environment

LIBRARIES = ("torch", "transformers", "accelerate", "peft")
OLDEST_TORCH = "torch==2.8.0"
# The SYCL runtime is the one that this torch's XPU build brings.
OLDEST_PINS = ("transformers==5.27.0", "intel-sycl-rt==2025.1.1", "intel-opencl-rt==2025.1.1")


def prepare_oldest(environment):
    environment.prepare(["ipex", "test"], OLDEST_TORCH, "cpu", [OLDEST_TORCH, *OLDEST_PINS])


def prepare_newest(environment):
    was_there = environment.python.exists()
    environment.prepare(["test"], "torch", "cpu")
    if was_there:
        # Or the upgrade below would trade the CPU build for pip's default one.
        environment.install_torch("torch", "cpu")
    if not environment.pip_install("--upgrade", *LIBRARIES):
        sys.exit("Could not upgrade to the newest versions: see pip's message above.")


STACKS = {"oldest": prepare_oldest, "newest": prepare_newest}


def passes(stack, arguments):
    print(f"== The {stack} stack", flush=True)
    environment = Environment(ROOT / ".cache" / stack)
    STACKS[stack](environment)
    report = "print(*(f'{name} {version(name)}' for name in argv[1:]), sep=', ')"
    imports = "from importlib.metadata import version; from sys import argv"
    environment.succeeds("-c", f"{imports}; {report}", *LIBRARIES)
    variables = os.environ | {"XPU_LLM_TEST_WITH_IPEX": "1" if stack == "oldest" else ""}
    return environment.succeeds("-m", "pytest", *arguments, env=variables)


def main(arguments):
    if arguments[:1] in (["-h"], ["--help"]):
        sys.exit(__doc__)
    stacks = list(STACKS)
    if arguments and arguments[0] in STACKS:
        stacks, arguments = arguments[:1], arguments[1:]
    if failed := [stack for stack in stacks if not passes(stack, arguments)]:
        sys.exit(f"Failed on the {' and the '.join(failed)} stack.")


if __name__ == "__main__":
    main(sys.argv[1:])
