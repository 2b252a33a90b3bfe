"""A crew's threads have always finished when its caller goes on."""

import numpy as np
import pytest

from warptape.kernels import crew
from warptape.kernels.native.addresses import address_of
from warptape.kernels.native.stages import stage_of
from warptape.stream.results import _copy_each


def test_ctrl_c_just_as_the_threads_are_woken_still_waits_for_them(monkeypatch):
    source, target = np.ones(64 << 20, np.uint8), np.zeros(64 << 20, np.uint8)
    orders = np.array([address_of(target), address_of(source), len(source)])
    stages, threads, start = [stage_of(_copy_each, address_of(orders))], crew.Crew(1), crew._start_seats

    def interrupted(*arguments):
        start(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(crew, "_start_seats", interrupted)
        threads.run(stages, 1, lambda: None)
    assert target[-1] and target.all()
