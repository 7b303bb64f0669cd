"""The benchmarks' own measurements, on which the published figures depend."""

import jax
import jax.numpy as jnp
import numpy as np

import optax_adaptive as oa
from benchmarks import publishing
from benchmarks.counting import record_evaluations
from benchmarks.curves import get_rate, sweep_rates
from benchmarks.harness import format_report


def test_counts_gradients_and_batched_hessian_vector_products():
    records = []
    grad_fn = jax.grad(record_evaluations(lambda x: jnp.sum(x**4), records))
    hessian = jax.jit(jax.jacrev(grad_fn))(jnp.ones(3))
    np.testing.assert_allclose(hessian, 12 * np.eye(3))
    jax.effects_barrier()
    assert sorted(records) == [3, np.inf, np.inf, np.inf]


def test_counts_the_probes_of_minimize_as_well_as_its_steps():
    records = []
    loss = record_evaluations(lambda x: jnp.sum(jnp.cosh(x - 1)), records)
    result = oa.minimize(loss, jnp.zeros(3))
    assert result.converged
    jax.effects_barrier()
    assert len(records) >= result.steps + 3  # The curvature takes 3 evaluations.


def test_sweep_finds_an_optimum_far_from_its_first_rate():
    index, _ = sweep_rates(lambda rate: np.array([1 + np.log(rate / 1e4) ** 2]))
    assert get_rate(index) == 1e4


def test_publishing_replaces_only_the_marked_block(tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "DOCS_DIRECTORY", tmp_path)
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- fits -->\nstale\n<!-- /fits -->\nafter\n")
    publishing.publish_report("fits", format_report(["summary\n"], ["details\n"]))
    text = page.read_text()
    assert text.startswith("before\n<!-- fits -->\n\nsummary\n")
    assert text.endswith("<!-- /fits -->\nafter\n")
    assert "stale" not in text
    assert "details" not in text
    assert (tmp_path / "results" / "fits.md").read_text().endswith("details\n")
