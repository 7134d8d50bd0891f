import functools
from unittest import mock

import pytest


@pytest.fixture(scope="module")
def shared_ray():
    """One Ray for a module's runs, which join it. Its node is looked at once, to save time."""
    from etude.cluster import driver
    from etude.cluster.connection import connected

    real = driver.survey
    plain = functools.cache(lambda: real(driver.ClusterConfig()))

    def survey(config):
        return real(config) if config.node_groups or config.nodes > 1 else plain()

    with connected(None), mock.patch.object(driver, "survey", survey):
        yield
