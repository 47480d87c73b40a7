"""The sampling of sweeps, which decides what `.ci/run` tests."""

import pytest

pytest_plugins = ["pytester"]

TESTS = """
import pytest

@pytest.mark.sweep(2)
@pytest.mark.parametrize("case", "abcde")
def test_swept(case): pass

@pytest.mark.parametrize("case", "abc")
def test_plain(case): pass
"""


@pytest.fixture
def chosen(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(TESTS)

    def run(*arguments):
        passed, _, _ = pytester.inline_run("-p", "support.sweeps", *arguments).listoutcomes()
        return {report.head_line for report in passed}

    return run


def test_a_seed_repeats_its_sample_and_other_seeds_reach_every_case(chosen):
    everything, samples = chosen(), [chosen("--sample", str(seed)) for seed in range(10)]
    plain = {name for name in everything if "plain" in name}
    assert (len(everything), len(plain)) == (8, 3)
    assert all(plain < sample and len(sample) == 5 for sample in samples)
    assert set.union(*samples) == everything
    assert chosen("--sample", "3") == samples[3]


def test_a_case_that_is_asked_for_is_never_left_out(chosen):
    for seed in "012":
        assert chosen("--sample", seed, "-k", "swept[e]") == {"test_swept[e]"}
