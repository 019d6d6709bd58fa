"""The core's paths against numpy. test_builds.py runs this file again under the sanitizers and in emulation."""

import itertools
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from coldrank.engines.native.program import Kernel, Sharing
from coldrank.native.library import paths
from native import plans

ALONE = Sharing()
every_path = pytest.mark.parametrize("path", paths())


def run(case, path, sharing=ALONE):
    return Kernel(case.program(), path).run(case.inputs, case.rows, sharing)


def test_the_core_is_built():
    assert "portable-fp32" in paths()


@every_path
def test_a_path_computes_what_numpy_does(path):
    for case in plans.cases():
        case.check(run(case, path), path)


@every_path
def test_a_score_depends_on_neither_the_other_candidates_nor_the_threads(path):
    case = plans.network(700)
    kernel = Kernel(case.program(), path)
    whole = kernel.run(case.inputs, case.rows, ALONE)
    sharings = [Sharing(threads, 1, sub_batch) for threads in (1, 2, 5) for sub_batch in (1, 23, 25, 500)]
    with ThreadPoolExecutor(3) as callers:
        for result in callers.map(lambda sharing: kernel.run(case.inputs, case.rows, sharing), sharings):
            np.testing.assert_array_equal(result, whole)
    for some in (case.random.permutation(700)[:101], [699]):
        inputs = {name: array[some] if name.startswith("pair") else array for name, array in case.inputs.items()}
        np.testing.assert_array_equal(kernel.run(inputs, case.rows[some], ALONE), whole[some])


@every_path
def test_a_value_that_is_not_a_number_spoils_its_own_score_and_no_other(path):
    case = plans.network(30)
    next(array for name, array in case.inputs.items() if name.startswith("pair"))[7, 1] = np.nan
    assert np.isnan(run(case, path)[:, 0]).nonzero()[0].tolist() == [7]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_scores_on_threads_of_its_own():
    case, path, sharing = plans.network(700), paths()[0], Sharing(2, 1, 24)
    run(case, path, sharing)
    child = multiprocessing.get_context("fork").Process(target=lambda: case.check(run(case, path, sharing), path))
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_inputs_that_do_not_fit_are_refused():
    case = plans.network(30)
    kernel = Kernel(case.program(), paths()[0])
    for row in (-1, plans.ITEMS, 2**31 - 1):
        with pytest.raises(ValueError, match="outside the item tensors"):
            kernel.run(case.inputs, np.append(case.rows[1:], row), ALONE)
    for name, array in case.inputs.items():
        for damaged in (array[:-1], array[:, :-1], array[:0]):
            with pytest.raises(ValueError, match=r"rows|outside"):
                kernel.run(case.inputs | {name: damaged}, case.rows, ALONE)
    with pytest.raises(ValueError, match="cannot run that path"):
        Kernel(case.program(), "abacus-int1")


def test_any_codes_and_slots_stay_inside_the_table():
    case = plans.network(100)
    for array in (*case.inputs.values(), *case.constants.values()):
        if array.dtype == np.int32:
            array[...] = case.random.choice([-(2**31), 2**31 - 1, -1, 0, 2**30, 12345], array.shape)
    assert np.isfinite(run(case, paths()[0])).all()


@pytest.mark.parametrize("path", [paths()[0], "portable-fp32"] if paths() else [])
def test_a_program_with_any_one_number_changed_is_refused_or_runs(path):
    case, outcomes = plans.network(25, tokens=2, size=16, widths=(64, 33)), []
    program = case.program()

    def attempt():
        try:
            outcomes.append(Kernel(program, path).run(case.inputs, case.rows, ALONE).shape[0])
        except ValueError:
            outcomes.append("refused")

    for at, sound in enumerate(list(program.instructions)):
        numbers = [sound.operation, sound.width, *sound.arguments]
        for place in range(len(numbers)):
            for wrong in {-(2**31), -1, 0, 1, 2, at, numbers[place] - 1, numbers[place] + 1, 2**16, 2**31 - 1}:
                changed = [*numbers[:place], wrong, *numbers[place + 1 :]]
                program.instructions[at] = type(sound)(*changed[:2], changed[2:])
                attempt()
        for arguments in (sound.arguments[:-1], [*sound.arguments, 0]):
            program.instructions[at] = sound._replace(arguments=arguments)
            attempt()
        program.instructions[at] = sound
    for (at, sound), rows in itertools.product(enumerate(list(program.tensors)), (0, 1, -1)):
        if sound.data is not None:
            program.tensors[at] = sound._replace(data=sound.data[:rows].copy())
            attempt()
            program.tensors[at] = sound
    assert set(outcomes) == {25, "refused"}
    assert outcomes.count("refused") > len(outcomes) / 2
