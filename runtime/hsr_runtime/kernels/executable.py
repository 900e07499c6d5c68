"""A program made ready to run: its layers joined into stages, and each value freed when spent."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from hsr_runtime.arrays import Floats
from hsr_runtime.errors import BackendError, ModelError
from hsr_runtime.kernels.actions import Action, Actions
from hsr_runtime.kernels.buffers import Buffers
from hsr_runtime.kernels.compiler import Registers, host_registers
from hsr_runtime.kernels.layer import NARROWEST
from hsr_runtime.kernels.margins import Margins, unneeded
from hsr_runtime.kernels.stages import Image, Run, Stage
from hsr_runtime.kernels.threads import ThreadTeam
from hsr_runtime.model.program import Program, Step

_MALFORMED = ValueError, LookupError, TypeError, AttributeError, ArithmeticError


@dataclass
class _Turn:
    action: Action
    steps: list[Step]
    spent: set[str] = field(default_factory=set)
    """The values that nothing later reads."""

    def takes(self, action: Action, step: Step) -> bool:
        """Join a layer to this stage, if both go pixel by pixel over one grid."""
        if not (isinstance(self.action, Stage) and isinstance(action, Stage)):
            return False
        if joins := self.action.by_pixel and action.by_pixel and self.steps[0].grid == step.grid:
            self.action.layers += action.layers
            self.steps.append(step)
        return joins


def _shuffle_while_unpacking(program: Program) -> None:
    """A convolution pads each subpixel's channels to a vector, which wastes most on the fewest."""
    for step in program.steps:
        if step.op != "Conv" or step.settings["shuffle"] == 1 or step.reads != step.inputs:
            continue
        readers = [other for other in program.steps if step.outputs[0] in other.reads]
        if [reader.op for reader in readers] == ["Unpack"]:
            settings = readers[0].settings
            if len(settings["axes"]) == 1 and settings["axes"][0] % NARROWEST:
                settings["shuffle"], step.settings["shuffle"] = step.settings["shuffle"], 1


def _turns(program: Program, actions: Actions) -> list[_Turn]:
    turns: list[_Turn] = []
    for step in program.steps:
        action = actions.of(step)
        if not (turns and turns[-1].takes(action, step)):
            turns.append(_Turn(action, [step]))
    later = set(program.outputs)
    for turn in reversed(turns):
        if isinstance(turn.action, Stage):
            turn.action.keep_local(later)
        turn.spent = {name for step in turn.steps for name in (*step.reads, *step.outputs)} - later
        later |= turn.spent
    return turns


class Executable:
    """May be called from several threads at once. Its results do not depend on `threads`."""

    def __init__(
        self,
        data: bytes,
        threads: int,
        team: ThreadTeam | None = None,
        buffers: Buffers | None = None,
        registers: Registers | None = None,
    ) -> None:
        team, buffers = team or ThreadTeam(threads), buffers or Buffers()
        self._new_run = partial(Run, team=team, threads=threads, buffers=buffers)
        try:
            program = Program.from_bytes(data)
            _shuffle_while_unpacking(program)
            actions = Actions(program.constants, threads, registers or host_registers())
            self._turns = _turns(program, actions)
            self._program = replace(program, constants={})
        except (*_MALFORMED, zipfile.BadZipFile) as error:
            raise ModelError(
                f"the bundle's CPU program is malformed ({error!r}): export it again"
            ) from error

    def __call__(
        self, inputs: Mapping[str, Floats], margins: Margins | None = None
    ) -> dict[str, Floats]:
        """The outputs' `margins` may be left holding anything."""
        try:
            run = self._new_run(dict(inputs), unneeded(self._program, margins or Margins()))
            for turn in self._turns:
                turn.action(run)
                for name in turn.spent:
                    if isinstance(value := run.values.pop(name, None), Image):
                        run.buffers.give_back(value.buffer)
            return {name: run.values[name] for name in self._program.outputs}
        except _MALFORMED as error:
            raise BackendError(f"the CPU program failed: {error}") from error
