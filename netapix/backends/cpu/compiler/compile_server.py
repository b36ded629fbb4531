"""The program of a process in `compile_pool`: for each line of input, it compiles a kernel and prints the code."""

import importlib
import json
import sys

from netapix.backends.cpu.compiler import codegen
from netapix.backends.cpu.compiler.kernel import Variant


def main() -> None:
    for line in sys.stdin:
        module, name, constants = json.loads(line)
        kernel = getattr(importlib.import_module(module), name)
        code = Variant(kernel, tuple(constants)).compile()
        print(f"\n{__spec__.name} {codegen.version()} {code.hex()}", flush=True)


if __name__ == "__main__":
    main()
