"""Packing as one CP-SAT constraint. Its learning pays where tight spots are many and far apart."""

import numpy as np
from ortools.sat.python import cp_model

from accc.runtime.formats import Array
from accc.scheduling.packing.skyline import Part

# A deterministic second of CP-SAT lasts about this many real ones on this program.
_CP_SAT_SECOND = 12


def solve_program(part: Part, seconds: float) -> Array | None:
    """Offsets, or None if none were found in about that time."""
    model, times, places, starts = cp_model.CpModel(), [], [], []
    columns = (x.tolist() for x in (part.first, part.end, part.size, part.alignment))
    for first, end, size, alignment in zip(*columns, strict=True):
        starts.append(model.new_int_var(0, (part.capacity - size) // alignment, "") * alignment)
        times.append(model.new_fixed_size_interval_var(first, end - first, ""))
        places.append(model.new_fixed_size_interval_var(starts[-1], size, ""))
    model.add_no_overlap_2d(times, places)
    solver, status = solved(model, seconds)
    return np.array([solver.value(x) for x in starts]) if status == cp_model.OPTIMAL else None


def solved(
    model: cp_model.CpModel, seconds: float
) -> tuple[cp_model.CpSolver, cp_model.CpSolverStatus]:
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1  # several workers race, and so differ from run to run
    solver.parameters.max_deterministic_time = seconds / _CP_SAT_SECOND
    return solver, solver.solve(model)
