import pytest

import millpond
from support import DART, DARTS


@pytest.fixture(scope="session")
def darts_run(tmp_path_factory):
    """The folder of a run that has learnt `Dart`, with evaluations. Do not change it."""
    folder = tmp_path_factory.mktemp("darts")
    overrides = {"evaluation.every_steps": 2048, "evaluation.episodes": 8}
    millpond.train(DARTS, out=folder, overrides=overrides, plugins=[DART], in_process=True)
    return folder
