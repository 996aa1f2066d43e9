from collections.abc import Iterator

import pytest

from warpmark.product import choice
from warpmark.product.schedule import Light, Tiles
from warpmark.runtime.device import forget_gpus

KINDS = {
    "in_place": lambda schedule: isinstance(schedule, Tiles) and not schedule.packs,
    "packed": lambda schedule: isinstance(schedule, Tiles) and schedule.packs,
    "light": lambda schedule: isinstance(schedule, Light),
}


@pytest.fixture(autouse=True)
def no_tuning(monkeypatch: pytest.MonkeyPatch) -> None:
    """Tuning compiles every candidate. test_tuning.py shows that it changes no bit."""
    monkeypatch.setenv("WARPMARK_AUTOTUNE", "0")


@pytest.fixture(params=list(KINDS))
def each_kind(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Has the planner take one kind of schedule wherever that fits, so that small problems reach every kernel."""
    fitting = choice.fitting_schedules

    def of_one_kind(*arguments):
        return list(filter(KINDS[request.param], fitting(*arguments))) or fitting(*arguments)

    monkeypatch.setattr(choice, "fitting_schedules", of_one_kind)
    forget_gpus()
    yield
    forget_gpus()
