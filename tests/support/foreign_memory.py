"""Runs the op cases on copies of their tensors, each in an allocation of its exact size."""

from abc import ABC, abstractmethod

import torch

from support.op_cases import CASES, Machine
from xpu_llm.backends import boundary


class ForeignMemory(ABC):
    missing_bytes = 0
    """Makes each allocation too short, to show that a sanitizer notices."""

    @abstractmethod
    def copy_in(self, source, size):
        """Returns the address of a new copy."""

    @abstractmethod
    def move_out(self, address, target, size): ...

    def run_cases(self, make_plan, cases=CASES):
        copies = []

        def address_of_copy(tensor):
            extents = zip(tensor.shape, tensor.stride(), strict=True)
            size = tensor.itemsize * (1 + sum((count - 1) * step for count, step in extents))
            size -= self.missing_bytes
            copies.append((self.copy_in(tensor.data_ptr(), size), tensor, size))
            return copies[-1][0]

        def plan_that_copies_back(ops):
            plan = make_plan(ops)
            run = plan.run

            def run_and_copy_back(step):
                run(step)
                while copies:
                    address, tensor, size = copies.pop()
                    self.move_out(address, tensor.data_ptr(), size)

            plan.run = run_and_copy_back
            return plan

        boundary.checks.address_of = address_of_copy
        for name, case in cases.items():
            torch.manual_seed(0)
            try:
                case(Machine(plan_that_copies_back, lambda tokens: True))
            except Exception as error:
                raise AssertionError(f"{name} failed") from error
        return len(cases)
