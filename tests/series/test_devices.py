"""A series of tensors on a GPU, or on its stand-in."""

import numpy as np

import streamblob as sb
from tests.devices.conftest import *  # noqa: F403
from tests.devices.rig import assert_all_hold
from tests.series.test_deltas import blank, weights
from tests.support import assert_same, random_tensors


def test_steps_are_saved_from_a_gpu_and_loaded_into_it(gpu_rig, tmp_path):
    steps = {step: random_tensors(seed=step) for step in (1, 2, 3)}
    with sb.sync.series(tmp_path) as run:
        for step, tensors in steps.items():
            run.save(step, {**gpu_rig.put_all(tensors), "on the host": np.arange(step)})
        targets = gpu_rig.put_all(steps[1])
        assert run.load_into(targets, unexpected="ignore").step == 3
    assert_all_hold(targets, steps[3])
    for step, tensors in steps.items():
        assert_same(run.load(step), {**tensors, "on the host": np.arange(step)})
        with sb.sync.open(run.path(step)) as checkpoint:
            assert {info.device for info in checkpoint.tensors.values()} == {gpu_rig.device, "cpu"}


def test_a_gpu_follows_the_deltas_of_another(gpu_rig, tmp_path):
    follower, targets = sb.sync.series(tmp_path), gpu_rig.put_all(blank())
    with sb.sync.series(tmp_path, full_every=3) as run:
        for step in (1, 2, 3):
            run.save(step, gpu_rig.put_all(weights(step)))
            run.wait()
            assert ("frozen" in follower.update(targets).updated) == (step == 1)
            assert_all_hold(targets, weights(step))
