"""Recipes, variants and half-done runs mean what they meant when they were released."""

import json
import shutil

import pytest

from released import observe

pytestmark = pytest.mark.slow

FORMER_DEFAULTS = {
    "default reviews": "labelled reviews",
    "default reviews no-labels": "unlabelled reviews no-labels",
}
"""Where the default has changed, the earlier one is still there by name."""


def pinned(name):
    return json.loads((observe.HERE / f"{name}.json").read_text())


def assert_holds(observed, expected):
    """A setting that was added since is no change."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(observed[key], value)
    elif isinstance(expected, list):
        for pair in zip(observed, expected, strict=True):
            assert_holds(*pair)
    else:
        assert observed == expected


def assert_same_steps(observed, expected):
    assert observed["log"] == [pytest.approx(line, rel=2e-3, abs=2e-5) for line in expected["log"]]
    taken = len(observed["gradients"])
    assert observed["gradients"] == [
        pytest.approx(sketch, abs=2e-3) for sketch in expected["gradients"][-taken:]
    ]
    assert observed["weights"] == pytest.approx(expected["weights"], abs=1e-3)


@pytest.fixture
def folder(tmp_path):
    observe.furnish(tmp_path)
    return tmp_path


@pytest.mark.parametrize("run", observe.RUNS)
def test_a_recipe_has_its_settings_losses_and_gradients(folder, run):
    named = FORMER_DEFAULTS.get(run, run)
    assert_holds(observe.settings(folder, named), pinned("settings")[run])
    assert_same_steps(observe.steps(folder, named), pinned("steps")[run])


@pytest.mark.parametrize("noise", observe.NOISES)
def test_a_question_has_its_variants(folder, noise):
    assert observe.prompts(folder, noise) == pinned("prompts")[noise]


@pytest.mark.parametrize(
    ("stored", "run"),
    [
        *((run, run) for run in observe.STOPPED),
        ("unlabelled reviews", "default reviews no-labels"),
        ("labelled reviews", "default reviews"),
    ],
)
def test_a_run_stopped_within_an_iteration_ends_as_an_unbroken_one(folder, stored, run):
    source = observe.HERE / "stopped" / stored.replace(" ", "-")
    manifest = shutil.copytree(source, folder / run.replace(" ", "-")) / "run.json"
    manifest.write_text(manifest.read_text().replace("$HERE", str(folder)))
    resumed = observe.steps(folder, run)
    assert len(resumed["gradients"]) == 3
    assert_same_steps(resumed, pinned("steps")[run])
